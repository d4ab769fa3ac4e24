"""The table of polynomials with which MT19937 jumps ahead (Haramoto et al., 2008).

The words satisfy a linear recurrence over GF(2), whose characteristic polynomial does not depend on the seed. So the
word J places ahead is the xor of those `x[k]` for which t^J, modulo that polynomial, has the term t^k.

A polynomial is an integer with a bit for each term.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from ..abi.twister import DEGREE, JUMP, JUMPS, MIDDLE, STATE, TWIST
from .text import Function

_BYTES = 4 * STATE
_TRANSFORM = 40_960
"""A length for the FFT that holds a product."""


@cache
def _lower_terms() -> list[int]:
    """Those of the characteristic polynomial but the first, from Matsumoto and Nishimura's closed form."""
    value = 1
    for bit in range(32):
        shift = int(bit < 31)
        value = value << STATE - shift ^ value << MIDDLE - shift ^ TWIST >> bit & 1
    return [k for k in range(DEGREE) if value >> k & 1]


def _reduced(value: int) -> int:
    """The top terms go a few hundred at a time, as the second highest of the modulus lies that far below the first."""
    terms = _lower_terms()
    while (excess := value.bit_length() - DEGREE) > 0:
        shift, lower = max(excess - (DEGREE - terms[-1]), 0), 0
        top = value >> DEGREE + shift
        for term in terms:
            lower ^= top << term
        value ^= (top << DEGREE | lower) << shift
    return value


def _product(a: int, b: int) -> int:
    terms = (np.frombuffer(each.to_bytes(_BYTES, "little"), np.uint8) for each in (a, b))
    first, second = (np.fft.rfft(np.unpackbits(each, bitorder="little"), _TRANSFORM) for each in terms)
    sums = np.rint(np.fft.irfft(first * second, _TRANSFORM)).astype(np.int64)
    return _reduced(int.from_bytes(np.packbits(sums & 1, bitorder="little").tobytes(), "little"))


@cache
def table() -> bytes:
    """Row `s` is t^((s + 1) JUMP - 1). It applies from `x[1]` on, since only one bit of `x[0]` belongs to the state."""
    rows = [_reduced(1 << JUMP - 1)]
    step = _reduced(rows[0] << 1)
    while len(rows) < JUMPS:
        rows.append(_product(rows[-1], step))
    return b"".join(each.to_bytes(_BYTES, "little") for each in rows)


@cache
def _definition() -> str:
    escaped = table().hex("\\")
    return f'@jumps = internal addrspace(1) constant [{len(table())} x i8] c"\\{escaped}", align 4'


def load_word(function: Function, position: str) -> str:
    """The table is part of the code, so no call has to copy it to a device."""
    function.module.add(_definition())
    inside = function.let(f"urem i64 {position}, {JUMPS * STATE}")
    address = function.let(f"getelementptr i32, ptr addrspace(1) @jumps, i64 {inside}")
    return function.let(f"load i32, ptr addrspace(1) {address}")
