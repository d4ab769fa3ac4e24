"""Sums of products, and powers of complex numbers."""

from __future__ import annotations

import math
from typing import Any

from .routine import Routine

Array = Any
Number = Any


@Routine
def convolve(signal: Array, kernel: Array, first: int, zero: Number, out: Array) -> None:
    """The part of the full convolution that begins at `first`, summed in the type of `zero`."""
    for i in range(len(out)):
        total = zero
        for j in range(max(0, i + first - len(signal) + 1), min(len(kernel), i + first + 1)):
            total += signal[i + first - j] * kernel[j]
        out[i] = total


def _power(base: complex, exponent: complex, divides: bool) -> complex:
    if exponent == 0:
        return complex(1.0, 0.0)
    if base == 0:
        undefined = exponent.imag != 0 or exponent.real < 0
        return complex(math.nan, math.nan) if undefined else complex(0.0, 0.0)
    radius, angle = math.hypot(base.real, base.imag), math.atan2(base.imag, base.real)
    length, phase = radius**exponent.real, angle * exponent.real
    if exponent.imag != 0:
        turned = angle * exponent.imag
        length = length / math.exp(turned) if divides else length * math.exp(-turned)
        phase += exponent.imag * math.log(radius)
    return complex(length * math.cos(phase), length * math.sin(phase))


complex_power = Routine(_power)
"""In polar form, as the Python that numba calls has it."""

POWER_DIVIDES = all(_power(z, z, True) == z**z for z in (complex(1.1, k / 7) for k in range(1, 20)))
"""Whether this release of Python divides by `exp(t)`. Later ones multiply by `exp(-t)`, which rounds differently."""
