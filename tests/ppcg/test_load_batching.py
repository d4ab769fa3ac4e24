"""Loops whose loads are made several iterations ahead."""

import pytest

import polyacc
from tests.support.compare import Pair, floats, integers


def weighted_rows(a, weights, out):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            if a[i, j] > 0:
                out[i] += a[i, j] * weights[j]


def count(labels, counts):
    for i in range(len(labels)):
        counts[labels[i]] += 1


@pytest.mark.parametrize("length", [0, 1, 127, 700, 2049])
def test_a_team_ends_anywhere_in_a_batch(length, device):
    args = integers(-9, 9, 3, length), integers(-9, 9, length), integers(0, 9, 3)
    assert ".batch in range" in Pair(weighted_rows, device).offloads(*args).jitted.inspect_schedule(*args)


def test_a_grid_ends_anywhere_in_a_batch(device):
    pair, counts = Pair(count, device), integers(0, 9, 7)
    for length in (5, 1056 * 256 * 2 + 3):
        pair.offloads(labels := integers(0, 7, length), counts)
    assert ".batch in range" in pair.jitted.inspect_schedule(labels, counts)


def products(out, a, b):
    for n in range(len(out)):
        for i in range(out.shape[1]):
            for j in range(out.shape[2]):
                for k in range(a.shape[2]):
                    out[n, i, j] += a[n, i, k] * b[n, k, j]


def test_a_sum_down_columns_gets_registers_for_its_loads():
    args = [floats(99, 16, 16)] * 2
    assert ".minnctapersm 4" in polyacc.jit(products, target="cuda").inspect_ptx(floats(99, 16, 16), *args)
