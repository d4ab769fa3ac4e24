"""Indices in 32 bits, and the guard that keeps larger ones in 64."""

import numpy as np
import pytest

import polyacc
import polybench
from tests.support.compare import Pair, floats, integers


def window(out, a, first, step):
    for i in range(first, first + out.shape[0]):
        for j in range(out.shape[1]):
            if i * step + j > 3 * step:
                out[i - first, j] = a[i % len(a), (j + i) % a.shape[1]] + i


def test_indices_have_32_bits_unless_that_is_turned_off():
    args = floats(9, 9), floats(9, 9, seed=1), 0, 1
    narrow, wide = (polyacc.jit(window, config={"narrow_indices": on}).inspect_ptx(*args) for on in (True, False))
    assert narrow.count(".s64") < wide.count(".s64") / 2


def test_the_report_shows_the_variant_that_a_call_would_run():
    function, arrays = polyacc.jit(window), (floats(9, 9), floats(9, 9, seed=1))
    narrow, wide = (function.inspect_ptx(*arrays, first, 1) for first in (0, 2**32))
    assert narrow.count(".s64") < wide.count(".s64") / 2


@pytest.mark.parametrize("name", ["atax", "lu", "seidel-2d"])
def test_ordinary_sizes_compile_only_once(name):
    benchmark = polybench.KERNELS[name]
    function, args = polyacc.jit(benchmark.function), benchmark.arguments("MINI")
    sized = ([np.empty((n,) * a.ndim) if isinstance(a, np.ndarray) else a for a in args] for n in (3, 40, 4000))
    assert len({function.inspect_ptx(*each) for each in sized}) == 1


def test_indices_on_both_sides_of_32_bits(device):
    pair = Pair(window, device)
    out, a = np.zeros((40, 33), np.int64), integers(0, 99, 7, 5)
    for first, step in [
        (0, 1),
        (-20, -3),
        (2**31 - 20, 1),
        (-(2**31) - 20, -1),
        (2**16, 2**15),
        (2**32, 1),
        (5, 2**32),
    ]:
        pair.offloads(out, a, first, step)


@pytest.mark.parametrize("first", [2**28, 2**31 - 5000, 2**31 - 10])
def test_a_counter_does_not_wrap_past_its_last_iteration(device, first):
    def count(a, first):
        total = 0
        for i in range(first, first + len(a)):
            total += a[i - first] * i
        return total

    Pair(count, device).offloads(integers(0, 9, 4999), first)
