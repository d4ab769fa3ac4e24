"""A division whose divisor cannot be zero is not tested, and any other still raises."""

import math

import numpy as np
import pytest

from tests.support.compare import Pair, floats


def softmax_from(first):
    def softmax(out, x):
        for i in range(len(x)):
            largest = x[i, 0] if first is None else first
            for j in range(x.shape[1]):
                largest = max(largest, x[i, j])
            total = 0.0
            for j in range(x.shape[1]):
                out[i, j] = math.exp(x[i, j] - largest)
                total += out[i, j]
            for j in range(x.shape[1]):
                out[i, j] /= total

    return softmax


def standardise(out, x, eps):
    for i in range(len(x)):
        squares = 0.0
        for j in range(x.shape[1]):
            squares += x[i, j] ** 2
        scale = 1 / math.sqrt(squares / x.shape[1] + eps)
        for j in range(x.shape[1]):
            out[i, j] = scale / (1 + math.exp(-x[i, j])) + (2 / x[i, j] if x[i, j] > 0 else 0)


def cubes(out, x, eps):
    for i in range(len(x)):
        size = x[i] * x[i] + eps
        out[i] = 1 / (size * size * size)


def can_raise(pair, *args):
    return ": trap" in pair.jitted.inspect_schedule(*args)


@pytest.mark.parametrize("first", [None, -np.inf, -1e30])
def test_a_softmax_is_safe_if_it_shifts_by_one_of_its_terms(first):
    pair, x = Pair(softmax_from(first), "emulate", tolerance=1e9), floats(5, 40, dtype=np.float32) * 1000
    x[1], x[2, 0], x[3, 5] = -np.inf, np.nan, np.inf
    assert can_raise(pair, x.copy(), x) == (first == -1e30)
    assert bool(pair.agrees(x.copy(), x).fallbacks) == (first == -1e30)


def test_a_positive_term_is_checked_once_for_each_call():
    pair, x = Pair(standardise, "emulate"), floats(9, 40)
    x[4] = 0
    assert not can_raise(pair.offloads(x.copy(), x, 1e-5), x.copy(), x, 1e-5)
    assert pair.agrees(x.copy(), x, 0.0).fallbacks


def test_a_product_of_positive_terms_can_underflow():
    pair, x = Pair(cubes, "cpu"), np.arange(-9.0, 9)
    assert not can_raise(pair.offloads(x.copy(), x, 1e-9), x.copy(), x, 1e-9)
    assert pair.agrees(x.copy(), x, 1e-200).fallbacks


def test_a_divisor_that_the_source_has_tested_is_safe():
    def ratios(out, x):
        for i in range(len(x)):
            out[i] = 1 if x[i] == 0.0 else out[i] / x[i]

    x = np.arange(-9, 9, dtype=np.float32)
    assert not can_raise(Pair(ratios, "cpu").offloads(x + 1, x), x + 1, x)
