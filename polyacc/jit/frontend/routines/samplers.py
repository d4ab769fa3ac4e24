"""Distributions over a counter-based generator, for the draws of a `prange`.

Each is a pure function of the loop's `key`, the `iteration`, and the number of the `draw` within that. A sampler that
rejects counts its attempts in the top bits of that number, so every draw moves it by one.

Host code and kernels compile the same text. It calls no math library, whose last bits would differ between them.
"""

from __future__ import annotations

import math
import random
from typing import Any

import numba
import numpy as np

from .intrinsics import philox_4x32, polynomial, wide_product

_pure: Any = numba.njit(fastmath=False, error_model="numpy", boundscheck=False, forceinline=True)

_ATTEMPT = 1 << 48
_FRACTION_BITS = 52
_ONE, _ROOT_OF_HALF = (int(np.float64(each).view(np.int64)) for each in (1.0, math.sqrt(0.5)))
_LN2, _LN2_HIGH, _LN2_LOW = 0.6931471805599453, 0.6931471803691238, 1.9082149292705877e-10
_HALF_LN_2PI = 0.9189385332046728
_ATANH = tuple(2 / (2 * n + 1) for n in range(11))
_EXP = tuple(1 / math.factorial(n) for n in range(14))
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(11))
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680
_FIRST_ERRORS = tuple(
    round(math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + k + 1 - _HALF_LN_2PI, 12) for k in range(6)
)
_LEAST_MEAN = 10.0
"""Hörmann's samplers hold from this mean on. Below it, inversion takes few steps."""
_HUGE_MEAN = 2.0**62


@_pure
def _log(x: float) -> Any:
    """Of a positive, normal number: log(2^k m) = k ln 2 + 2 atanh((m - 1) / (m + 1))."""
    moved = np.float64(x).view(np.int64) + (_ONE - _ROOT_OF_HALF)
    m = np.int64((moved & ((1 << _FRACTION_BITS) - 1)) + _ROOT_OF_HALF).view(np.float64)
    s = (m - 1.0) / (m + 1.0)
    return np.int32((moved >> _FRACTION_BITS) - 1023) * _LN2 + s * polynomial(s * s, _ATANH)


@_pure
def _log1p(x: float) -> Any:
    rounded = 1.0 + x
    return x if rounded == 1.0 else _log(rounded) * (x / (rounded - 1.0))


@_pure
def _exp(x: float) -> Any:
    """The power of two comes as two factors, since on its own it may overflow or be subnormal."""
    x = -800.0 if x < -800.0 else 800.0 if x > 800.0 else x
    k = np.rint(x * (1 / _LN2)) if x == x else 0.0
    value, half = polynomial(x - k * _LN2_HIGH - k * _LN2_LOW, _EXP), np.int64(k) >> 1
    value *= np.int64(_ONE + (half << _FRACTION_BITS)).view(np.float64)
    return value * np.int64(_ONE + (np.int64(k) - half << _FRACTION_BITS)).view(np.float64)


@_pure
def _stirling_error(k: float) -> Any:
    """log k! less its approximation (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2."""
    if k < len(_FIRST_ERRORS):
        a, b, c, d, e, f = _FIRST_ERRORS
        return a if k < 1 else b if k < 2 else c if k < 3 else d if k < 4 else e if k < 5 else f
    inverse = 1.0 / (k + 1.0)
    return inverse * polynomial(inverse * inverse, _STIRLING)


@_pure
def _unit(word: Any) -> Any:
    """The middle of one of 2^52 equal parts of the interval from 0 to 1."""
    return np.uint64(word >> np.uint64(12) | np.uint64(_ONE)).view(np.float64) - (1.0 - 2.0**-53)


@_pure
def _units(key: int, iteration: int, draw: int) -> tuple[Any, Any]:
    first, second = philox_4x32(key, iteration, draw)
    return _unit(first), _unit(second)


@_pure
def _count(start: int, stop: int, step: int) -> Any:
    distance = np.int64(stop) - np.int64(start)
    return distance if step == 1 or step == 0 else -(-distance // np.int64(step))


@_pure
def _check_integer(start: int, stop: int, step: int = 1) -> None:
    if _count(start, stop, step) <= 0:
        raise ValueError("empty range for randrange()")


@_pure
def _check_gamma(shape: float, scale: float) -> None:
    if shape <= 0.0 or scale <= 0.0:
        raise ValueError("gammavariate: alpha and beta must be > 0.0")


@_pure
def _check_poisson(mean: float) -> None:
    if not mean >= 0.0:
        raise ValueError("poisson(): lambda < 0")


@_pure
def _check_binomial(trials: int, p: float) -> None:
    if trials < 0:
        raise ValueError("binomial(): n <= 0")
    if not 0.0 <= p <= 1.0:
        raise ValueError("binomial(): p outside of [0, 1]")


@_pure
def _check_bits(count: int) -> None:
    if not 0 < count <= 64:
        raise OverflowError("getrandbits() limited to 64 bits")


@_pure
def check_divisor(divisor: float) -> None:
    if divisor == 0:
        raise ZeroDivisionError("division by zero")


CHECKS = {
    "integer": _check_integer,
    "bits": _check_bits,
    "gamma": _check_gamma,
    "poisson": _check_poisson,
    "binomial": _check_binomial,
}
"""What has to run before a sampler, with its parameters. The errors are numba's."""


@_pure
def numpys_key() -> int:
    return int(np.random.random() * 2.0**32) << 32 | int(np.random.random() * 2.0**32)


@_pure
def pythons_key() -> int:
    return int(random.random() * 2.0**32) << 32 | int(random.random() * 2.0**32)


@_pure
def unit(key: int, iteration: int, draw: int, is_second: bool) -> Any:
    """Two of these, or of the next two distributions, share one block of the generator."""
    first, second = philox_4x32(key, iteration, draw)
    return _unit(second if is_second else first)


@_pure
def uniform(key: int, iteration: int, draw: int, is_second: bool, low: float, high: float) -> Any:
    return low + (np.float64(high) - low) * unit(key, iteration, draw, is_second)


@_pure
def exponential(key: int, iteration: int, draw: int, is_second: bool, scale: float = 1.0) -> Any:
    return -_log(unit(key, iteration, draw, is_second)) * scale


@_pure
def normal(key: int, iteration: int, draw: int, mean: float, deviation: float) -> Any:
    """Box and Muller's transform. Half a turn gives the sine all its values, and needs no reduction."""
    radial, angular = _units(key, iteration, draw)
    angle = (angular - 0.5) * math.pi
    return mean + deviation * (math.sqrt(-2.0 * _log(radial)) * (angle * polynomial(angle * angle, _SINE)))


@_pure
def lognormal(key: int, iteration: int, draw: int, mean: float, deviation: float) -> Any:
    return _exp(normal(key, iteration, draw, mean, deviation))


@_pure
def integer(key: int, iteration: int, draw: int, start: int, stop: int, step: int = 1) -> Any:
    """A fraction of 96 bits times the number n of values, so no value's share is off by more than n / 2^96 of it."""
    count = _count(start, stop, step)
    low, high = philox_4x32(key, iteration, draw)
    (whole, fraction), (addend, _) = wide_product(high, count), wide_product(low << np.uint64(32), count)
    position = np.int64(whole) + np.int64(fraction + addend < addend)
    return np.int64(start) + max(min(position, count - 1), 0) * np.int64(step)  # so that the model sees its bounds


@_pure
def bits(key: int, iteration: int, draw: int, count: int) -> Any:
    return philox_4x32(key, iteration, draw)[0] >> np.uint64(64 - np.int64(count) & 63)


@_pure
def gamma(key: int, iteration: int, draw: int, shape: float, scale: float) -> Any:
    """Marsaglia and Tsang's method (2000)."""
    d = shape + (2 / 3 if shape < 1.0 else -1 / 3)
    c = 1.0 / math.sqrt(9.0 * d)
    while True:
        x, (u, boost) = normal(key, iteration, draw, 0.0, 1.0), _units(key, iteration, draw + _ATTEMPT)
        root = 1.0 + c * x
        v, square = root * root * root, x * x
        if not v <= 0.0 and (u < 1.0 - 0.0331 * square * square or _log(u) < 0.5 * square + d * (1.0 - v + _log(v))):
            return d * v * (_exp(_log(boost) / shape) if shape < 1.0 else 1.0) * scale
        draw += 2 * _ATTEMPT


@_pure
def poisson(key: int, iteration: int, draw: int, mean: float) -> Any:
    """Inversion, or Hörmann's transformed rejection with a squeeze (PTRS, 1993)."""
    mean = min(np.float64(mean), _HUGE_MEAN)
    if mean < _LEAST_MEAN:
        k, left, mass = 0.0, unit(key, iteration, draw, False), _exp(-mean)
        while left > mass > 0.0:
            k += 1.0
            left, mass = left - mass, mass * mean / k
        return np.int64(k)
    b = 0.931 + 2.53 * math.sqrt(mean)
    a, height = 0.02483 * b - 0.059, (1.1239 + 1.1328 / (b - 3.4)) * math.sqrt(mean)
    while True:
        u, v = _units(key, iteration, draw)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2.0 * a / edge + b) * (u - 0.5) + mean + 0.43)
        if edge >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2.0):
            return np.int64(k)
        if k >= 0.0 and (edge >= 0.013 or v <= edge):
            gap = mean - k - 1.0
            bound = (k + 0.5) * _log1p(gap / (k + 1.0)) - gap - _HALF_LN_2PI - _stirling_error(k)
            if _log(v * height / (a / (edge * edge) + b)) <= bound:
                return np.int64(k)
        draw += _ATTEMPT


@_pure
def binomial(key: int, iteration: int, draw: int, trials: int, p: float) -> Any:
    count = np.int64(_rarer_outcomes(key, iteration, draw, np.float64(trials), min(np.float64(p), 1.0 - p)))
    return np.int64(trials) - count if p > 0.5 else count


@_pure
def _rarer_outcomes(key: int, iteration: int, draw: int, n: float, p: float) -> Any:
    """Inversion, or Hörmann's transformed rejection with a squeeze (BTRS, 1993)."""
    odds = p / (1.0 - p)
    if n * p < _LEAST_MEAN:
        k, left, mass = 0.0, unit(key, iteration, draw, False), _exp(n * _log1p(-p))
        while left > mass > 0.0 and k < n:
            left, mass = left - mass, mass * odds * (n - k) / (k + 1.0)
            k += 1.0
        return k
    deviation, mode = math.sqrt(n * p * (1.0 - p)), np.floor((n + 1.0) * p)
    b = 1.15 + 2.53 * deviation
    a, height = 0.0248 * b + 0.01 * p - 0.0873, (2.83 + 5.1 / b) * deviation
    while True:
        u, v = _units(key, iteration, draw)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2.0 * a / edge + b) * (u - 0.5) + n * p + 0.5)
        if 0.0 <= k <= n:
            if edge >= 0.07 and v <= 0.92 - 4.2 / b:
                return k
            bound = (mode + 0.5) * _log((mode + 1.0) / (odds * (n - mode + 1.0))) + _stirling_error(mode)
            bound += (k + 0.5) * _log(odds * (n - k + 1.0) / (k + 1.0)) - _stirling_error(k)
            bound += (n + 1.0) * _log1p((k - mode) / (n - k + 1.0)) + _stirling_error(n - mode) - _stirling_error(n - k)
            if _log(v * height / (a / (edge * edge) + b)) <= bound:
                return k
        draw += _ATTEMPT
