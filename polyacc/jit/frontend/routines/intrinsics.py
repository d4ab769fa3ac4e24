"""Arithmetic that Python cannot spell, or only as a loop. It has the same bits in host code and on every target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_I32, _I64, _LOW = ir.IntType(32), ir.IntType(64), (1 << 32) - 1
_ROUNDS = 10
_CONSTANTS = {
    32: ((0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)),
    64: ((0xD2E7470EE14C6C93, 0xCA5A826395121157), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)),
}
"""Philox's multipliers and the steps of its keys, by the width of a word (Salmon et al., SC 2011)."""
_Typing = tuple[Any, Callable[..., Any]]


def _halves(builder: Any, word: Any) -> tuple[Any, Any]:
    return builder.lshr(word, _I64(32)), builder.and_(word, _I64(_LOW))


def _product(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The high and the low word, from products of halves, which vectors and GPUs have."""
    (a1, a0), (b1, b0) = _halves(builder, a), _halves(builder, b)
    first = builder.add(builder.mul(a1, b0), _halves(builder, builder.mul(a0, b0))[0])
    carry, rest = _halves(builder, first)
    second = builder.add(builder.mul(a0, b1), rest)
    return builder.add(builder.add(builder.mul(a1, b1), carry), _halves(builder, second)[0]), builder.mul(a, b)


@intrinsic
def wide_product(typing: Any, a: Any, b: Any) -> _Typing:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, _product(builder, *args))

    return types.UniTuple(types.uint64, 2)(types.uint64, types.uint64), generate


def _philox(builder: Any, counter: list[Any], key: list[Any]) -> list[Any]:
    type = key[0].type

    def multiply(word: Any, factor: int) -> Sequence[Any]:
        if type == _I64:
            return _product(builder, word, _I64(factor))
        return _words(builder, builder.mul(builder.zext(word, _I64), _I64(factor)))[::-1]

    factors, steps = _CONSTANTS[type.width]
    for number in range(_ROUNDS):
        keys = [builder.add(each, type(number * step % 2**type.width)) for each, step in zip(key, steps, strict=True)]
        (high0, low0), (high1, low1) = map(multiply, counter[::2], factors)
        first, second = map(builder.xor, (high1, high0), map(builder.xor, counter[1::2], keys))
        counter = [first, low1, second, low0]
    return counter


def _words(builder: Any, pair: Any) -> list[Any]:
    return [builder.trunc(pair, _I32), builder.trunc(builder.lshr(pair, _I64(32)), _I32)]


@intrinsic
def philox_4x32(typing: Any, key: Any, low: Any, high: Any) -> _Typing:
    """Philox4x32-10. Each argument and each result holds two of its words, the first in the low half."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = [word for each in args for word in _words(builder, each)]
        block = [builder.zext(each, _I64) for each in _philox(builder, words[2:], words[:2])]
        pairs = [builder.or_(block[k], builder.shl(block[k + 1], _I64(32))) for k in (0, 2)]
        return context.make_tuple(builder, signature.return_type, pairs)

    return types.UniTuple(types.uint64, 2)(*[types.int64] * 3), generate


@intrinsic
def philox_4x64(typing: Any, key: Any, counter: Any) -> _Typing:
    """Philox4x64-10, which is NumPy's."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        keys, words = (cgutils.unpack_tuple(builder, each) for each in args)
        return context.make_tuple(builder, signature.return_type, _philox(builder, words, keys))

    return counter(key, counter), generate


@intrinsic
def polynomial(typing: Any, x: Any, coefficients: Any) -> _Typing:
    """From the constant term up, in fused multiply-adds. The even and the odd terms make a chain each."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        square, terms, chains = builder.fmul(args[0], args[0]), cgutils.unpack_tuple(builder, args[1]), []
        for *lower, value in (terms[::2], terms[1::2]):
            for term in reversed(lower):
                value = builder.fma(value, square, term)
            chains.append(value)
        return builder.fma(chains[1], args[0], chains[0])

    return types.float64(types.float64, coefficients), generate


@intrinsic
def jump_word(typing: Any, position: Any) -> _Typing:
    """A word of the table in `codegen/jumps.py`. Only kernels have it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        type = ir.FunctionType(_I32, [_I64])
        return builder.call(cgutils.get_or_insert_function(builder.module, type, "polyacc.jump_word"), args)

    return types.uint32(types.int64), generate
