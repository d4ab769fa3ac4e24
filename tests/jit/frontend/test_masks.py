"""Selections by a mask and lists that grow, whose lengths the data decides."""

import numba
import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, assert_same, described, floats, integers

pytestmark = pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")


def test_results_have_numbas_shapes_and_strides(target):
    def events(x, a, floor):
        keep = x > floor
        return x[keep], a[keep], np.argwhere(a > floor)

    pair = Pair(events, target)
    for floor in (0.8, -0.8, -1.0, 1.0):  # copied, left in their buffers, everything, and nothing
        pair.offloads(floats(1800), floats(1800, 2), floor)


def test_a_sparse_result_does_not_keep_its_buffer():
    result = polyacc.jit(target="cpu")(lambda x: x[x > 0.99])(floats(9000))
    assert 0 < result.nbytes == len(memoryview(result.base))


def test_reductions_and_updates_under_a_mask_need_no_filter():
    def clean(x, y):
        keep = x > 0
        y[keep] += np.sqrt(x[keep])
        return (x[keep] * y[keep]).sum(), y[x < 0].min()

    pair = Pair(clean, "emulate").offloads(floats(300), floats(300, seed=1))
    assert "scan" not in described(pair, floats(300), floats(300))
    pair.falls_back(np.ones(9), floats(9), because="raise")


def test_values_are_dealt_in_order():
    def deal(x, values):
        x[x > 0] = values

    x = floats(300)
    pair = Pair(deal, "cpu").offloads(x, floats((x > 0).sum()))
    assert pair.agrees(x, floats(7)).fallbacks


def test_selections_and_lists_within_a_parallel_loop():
    def rows(a, out):
        for i in range(len(a)):
            gains = a[i][a[i] > 0.5]
            losses = [x for x in a[i] if x < -0.5]
            out[i] = np.diff(gains).sum() + (losses[-1] if len(losses) else 9)

    Pair(rows, "emulate").offloads(floats(40, 6), np.zeros(40))


def test_a_list_that_outgrows_its_room_is_made_again():
    def pairs(x, limit):
        found = []
        for i in range(len(x)):
            for j in range(i):
                if abs(x[i] - x[j]) < limit:
                    found.append((i, j))
        return np.array(found)

    Pair(pairs, "cpu").offloads(floats(500), 0.01).offloads(floats(500), 1.5).agrees(floats(500), 0.0)


@pytest.mark.parametrize("kind", [list, numba.typed.List])
def test_a_list_of_the_caller_keeps_what_came_before_an_exception(kind):
    def collect(k, found, ends):
        for i in range(len(k)):
            if k[i] > 3:
                found.append((i, 1 / (k[i] - 9)))
            ends[i] = len(found)

    ours = polyacc.jit(target="emulate")(collect)
    k, lists, ends = integers(0, 9, 300), [kind([(-1, 0.5)]) for _ in range(2)], np.zeros((2, 300), np.int64)
    for function, found, own in zip((ours, collect), lists, ends, strict=True):
        function(k, found, own)
        with pytest.raises(ZeroDivisionError):
            function([*k[:50].tolist(), 9] if function is collect else np.append(k[:50], 9), found, own)
    assert_same([list(lists[0]), ends[0]], [[(i, float(x)) for i, x in lists[1]], ends[1]])
    assert ours.stats.calls["emulate"] >= 1


def test_a_list_to_which_nothing_can_be_appended():
    def doubled(x, y):
        for i in range(len(x)):
            y[i] = x[i] * 2
        return [0 for _ in range(0)]

    assert Pair(doubled, "cpu").agrees(floats(9), np.zeros(9)).calls["cpu"]


def test_two_lists_that_could_be_one_are_left_to_numba():
    def split(x, low, high):
        for value in x:
            if value < 0:
                low.append(value)
            else:
                high.append(value)

    (rejection,) = polyacc.jit(target="cpu")(split).explain(floats(9), [0.0], [0.0]).rejections
    assert "could be the same list" in rejection.reason


@pytest.mark.filterwarnings("error::numba.NumbaWarning")
def test_numbas_parallel_passes_take_an_expression_that_is_cut():
    def both(x):
        return x + 1, x[x > 0.9]

    Pair(both, "cpu", parallel=True).offloads(floats(99))
