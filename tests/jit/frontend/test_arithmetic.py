"""Scalar arithmetic has numba's types and bits."""

import cmath
import itertools
import math

import numba
import numpy as np
import pytest

from tests.support.compare import Pair, floats, integers, offloads

SPECIAL = [0.0, -0.0, 1.0, -2.5, 0.5, 7.0, 1e-310, 1e300, np.inf, -np.inf, np.nan]


def all_pairs(left, right, dtype=float):
    return [np.array(side, dtype) for side in zip(*itertools.product(left, right), strict=True)]


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64])
def test_integer_operators(device, dtype):
    def operate(a, b, out):
        for i in range(len(a)):
            x, y = a[i], b[i]
            out[i, 0], out[i, 1] = x // y, x % y
            out[i, 2], out[i, 3] = x * y - x, (x >> 3) ^ (~y << 2)
            out[i, 4], out[i, 5] = abs(x) + -y, min(x, y) + x**3
            out[i, 6], out[i, 7] = divmod(x, y)

    info = np.iinfo(dtype)
    values = [v for v in (info.min + 1, -7, -1, 1, 2, 100, info.max) if v >= info.min]
    a, b = all_pairs([0, *values], values, dtype)
    offloads(operate, device, a, b, np.zeros((len(a), 8), np.int64))


def test_float_operators_on_special_values(target):
    def operate(a, b, out):
        for i in range(len(a)):
            x, y = a[i], b[i]
            out[i, 0], out[i, 1], out[i, 2] = x / y, x // y, x % y
            out[i, 3], out[i, 4], out[i, 5] = min(x, y), np.maximum(x, y), np.fmin(x, y)
            out[i, 6], out[i, 7], out[i, 8] = math.copysign(x, y), np.sign(x), np.rint(x)
            out[i, 9], out[i, 10], out[i, 11] = x**2, (x <= y) + math.isfinite(x), 1.0 if x else 2.0

    a, b = all_pairs(SPECIAL, SPECIAL[2:])
    offloads(operate, target, a, b, floats(len(a), 12), exact=True)


def test_float32_stays_narrow_only_among_its_own(target):
    def mix(a, out):
        for i in range(len(a)):
            out[i, 0] = a[i] * a[i] + np.float32(0.1)
            out[i, 1] = a[i] * 0.1 + i
            out[i, 2] = math.sqrt(abs(a[i])) / a[i] ** 3

    offloads(mix, target, floats(70, dtype=np.float32), floats(70, 3), exact=True)


def test_rounding_and_powers(device):
    def convert(a, n, out):
        for i in range(len(a)):
            out[i, 0], out[i, 1], out[i, 2] = round(a[i]), round(a[i] / 3, 2), np.uint8(int(a[i]))
            out[i, 3], out[i, 4], out[i, 5] = a[i] ** n[i], 2 ** abs(n[i]), a[i] ** -2
            out[i, 6], out[i, 7], out[i, 8] = math.trunc(a[i]), np.round(a[i]), pow(n[i], 3)

    offloads(convert, device, integers(-40, 40, 90) / 2 + 0.25, integers(-3, 6, 90), floats(90, 9))


def test_library_functions(target):
    def evaluate(a, out):
        for i in range(len(a)):
            x = a[i]
            out[i, 0] = math.exp(x) * math.cos(x) + math.asinh(x) + math.erfc(x) + math.lgamma(x + 2)
            out[i, 1] = np.log2(x + 2) + np.arctan2(x, 0.5) + np.cbrt(x) + np.deg2rad(x) + np.logaddexp(x, 1.0)
            out[i, 2] = math.pow(x + 2, x) + np.square(x) + np.sinc(x) + math.expm1(x) + np.exp2(x)

    offloads(evaluate, target, floats(70), floats(70, 3))


def test_complex_numbers(target):
    def evaluate(z, out):
        for i in range(len(z)):
            w = z[i]
            out[i, 0] = (w * w.conjugate() + 1j) / (w - 3) + abs(w)
            out[i, 1] = cmath.exp(2j * w.real) + np.exp(w) + w**2
            out[i, 2] = cmath.phase(w) + np.sqrt(w) + np.conj(w) + cmath.rect(2.0, w.imag)

    offloads(evaluate, target, floats(60) + 1j * floats(60, seed=1), np.zeros((60, 3), complex))


def test_powers_of_integers_lose_digits_where_numbas_do(device):
    """Past 2**53 the result depends on numba's release and on how the power is spelled."""

    def cube(a, three, out):
        for i in range(len(a)):
            out[0, i], out[1, i], out[2, i] = a[i] ** 3, a[i] ** three, np.power(a[i], 3)
        out[3] += a**3
        out[4] += np.power(a, 3)
        out[5] += a
        out[5] **= 3

    offloads(cube, device, np.array([0, -1, 3, 300_001, -300_001, 2**21 - 1]), 3, np.zeros((6, 6), np.int64))


def test_truth_values(device):
    def combine(p, q, out, counts):
        for i in range(len(p)):
            out[i] = (p[i] ^ q[i]) or not (p[i] or i in (3, 5))
            counts[i] = p[i] + q[i] - ~p[i]

    offloads(combine, device, floats(70) > 0, floats(70, seed=1) > 0, np.zeros(70, bool), np.zeros(70, np.int16))


@numba.njit(error_model="numpy")
def _quotient(x, y):
    return x / y + x // y


def test_a_zero_divisor_follows_the_error_model_of_its_function(device):
    def divide(a, b, c, out):
        for i in range(len(a)):
            out[i] = _quotient(a[i], b[i])
            out[i] += a[i] % c[i]

    a, zeros, others = integers(-9, 9, 60), integers(0, 3, 60), integers(1, 9, 60)
    pair = Pair(divide, device).offloads(a, zeros, others, floats(60))
    pair.falls_back(a, others, zeros, floats(60), because="exception")
