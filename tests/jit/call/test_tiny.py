"""Short loops in loops of the host, and small helpers, cost what they do under numba."""

import sys

import numba
import numpy as np
import pytest

import polyacc
from polyacc.jit.call import executor
from tests.support.compare import Pair, described, floats


def distance(x, y):
    d = 0.0
    for k in range(len(x)):
        d += (x[k] - y[k]) ** 2
    return d


def close_pairs(p):
    seen = {-1: 0.0}
    for i in range(len(p)):
        for j in range(i):
            d = 0.0
            for k in range(p.shape[1]):
                d += (p[i, k] - p[j, k]) ** 2
            if d < 0.1:
                seen[i] = d
    return len(seen)


def row_sums(p):
    seen = {-1: 0.0}
    for i, row in enumerate(p):
        d = 0.0
        for k in range(len(row)):
            d += row[k]
        seen[i] = d
    return len(seen)


def steps(a, count):
    seen = {-1: 0}
    for t in range(count):
        for i in range(len(a)):
            a[i] += t
        seen[t] = t
    return len(seen)


def neighbours(jit, helper):
    @jit
    def total(p):
        seen = {-1: 0.0}
        for i in range(1, len(p)):
            seen[i] = helper(p[i], p[i - 1])
        return seen[len(p) - 1]

    return total


def host_code(jitted):
    (result,) = jitted.overloads.values()
    own = (each for each in result.library.get_defined_functions() if each.name.startswith(result.fndesc.mangled_name))
    return "".join(map(str, own))


def runs(jitted, *args):
    """How often its region is launched."""
    with polyacc.profile() as profile:
        jitted(*args)
    return max(row.calls for row in profile.rows if "_kernel_" in row.name)


def test_a_helper_without_regions_leaves_no_trace_in_its_caller():
    wrap = polyacc.jit(lambda v: v - 1.0 if v > 1.0 else v)
    caller = numba.njit(lambda v: wrap(v) + wrap(v * v))
    assert caller(1.5) == 1.75
    assert " call " not in host_code(caller) and wrap.stats.calls == {}
    assert wrap(1.5) == 0.5 and wrap.stats.calls == {"numba": 1}


def test_a_function_that_calls_itself_is_counted_once():
    @polyacc.jit
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(10) == 55 and fibonacci.stats.calls == {"numba": 1}


def test_a_helper_with_a_region_is_inlined_and_counts_no_references():
    helper = polyacc.jit(distance)
    caller = numba.njit(lambda p, i: helper(p[i], p[0]))
    for p in (floats(2, 3), floats(2, 1 << 20)):
        assert caller(p, 1) == pytest.approx(((p[1] - p[0]) ** 2).sum())
    assert helper.stats.calls == {"cpu": 1}
    assert "@NRT_incref" not in host_code(caller) and "distance" not in host_code(caller)


@pytest.mark.parametrize("target", ["cpu", "emulate"])
def test_a_named_target_gives_up_on_a_launch_for_each_pair(target):
    pair = Pair(close_pairs, target)
    assert pair.agrees(floats(60, 3)).calls == {target: 1}
    assert [runs(pair.jitted, floats(*shape)) for shape in ((60, 3), (60, 3), (13, 2000))] == [64, 64, 78]
    assert ["after 64 in a row" in described(pair, floats(13, n)) for n in (3, 2000)] == [True, False]


def test_rows_are_given_up_but_not_the_steps_of_a_time_loop():
    assert runs(polyacc.jit(row_sums, target="emulate"), floats(100, 3)) == 64
    assert runs(polyacc.jit(steps, target="emulate"), floats(3), 100) == 100


def test_a_named_target_is_used_for_the_first_calls_of_a_helper():
    helper, p = polyacc.jit(distance, target="emulate"), floats(100, 3)
    caller = neighbours(numba.njit, helper)
    for calls in (8, 16):
        assert caller(p) == pytest.approx(distance(p[-1], p[-2])) and helper.stats.calls == {"emulate": calls}


def test_strict_launches_at_any_size():
    helper = polyacc.jit(distance, target="cpu", strict=True)
    neighbours(numba.njit, helper)(floats(100, 3))
    assert helper.stats.calls == {"cpu": 99}


@pytest.mark.cuda
def test_arguments_on_a_gpu_are_fetched_for_a_loop_over_pairs():
    jitted, p = polyacc.jit(close_pairs), floats(60, 3)
    with pytest.warns(polyacc.OffloadWarning):
        assert jitted(polyacc.to_device(p)) == close_pairs(p)
        assert runs(jitted, polyacc.to_device(p)) == 64


def test_views_of_arguments_outlive_the_call_and_are_released():
    def parts(a, places):
        kept = a[0]
        for row in a[1:]:
            if row[0] > kept[0]:
                kept = row
        return kept, (a[places], a[..., 1])[1], a[places]

    a, places = floats(5, 3), np.array([3, 1])
    before, results = sys.getrefcount(a), polyacc.jit(parts)(a, places)
    assert all(map(np.array_equal, results, parts(a, places))) and sys.getrefcount(a) > before
    del results
    assert sys.getrefcount(a) == before


def test_a_helper_may_drop_the_last_other_reference_to_an_argument():
    @polyacc.jit
    def replace_first(first, items):
        items[0] = np.zeros(len(first))
        items.append(np.zeros(len(first)))
        return first[50]

    @numba.njit
    def caller():
        items = [np.ones(100)]
        first = items[0]
        return replace_first(first, items) + first[60]

    assert caller() == 2.0


def test_a_helper_on_numbas_threads_has_no_cores_to_gain(monkeypatch):
    @polyacc.jit
    def waves(row):
        for i in range(len(row)):
            row[i] = np.sin(row[i])

    def each_row(a):
        for i in numba.prange(len(a)):
            waves(a[i])

    monkeypatch.setattr(executor, "thread_count", lambda: 4)
    for parallel, calls in ((True, {}), (False, {"cpu": 2})):
        numba.njit(each_row, parallel=parallel)(a := np.ones((2, 15_000)))
        assert np.allclose(a, np.sin(1)) and waves.stats.calls == calls
