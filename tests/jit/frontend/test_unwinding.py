"""An exception releases each reference that the function holds, and only once."""

import gc
import sys

import numba
import numpy as np
import pytest
from numba import prange
from numba.core.runtime import _nrt_python, rtsys

import polyacc


@numba.njit
def quotient(x, y):
    return x / y


def divide(out, a, b):
    for i in range(len(out)):
        out[i] = a[i, 0] / b[i]


def by_a_helper(out, a, b):
    for i in range(len(out)):
        out[i] = quotient(a[i, 0], b[i])


def with_rows(out, a, b):
    for i in range(len(out)):
        row = a[i]
        out[i] = row[0] / b[i] + row[1]


def with_iterators(out, a, b):
    for i, (row, y) in enumerate(zip(a, b)):  # noqa: B905
        out[i] = row[0] / y


def with_views(out, a, b):
    pair, inner = (a[1:], b[1:]), out[1:]
    for i in range(len(inner)):
        inner[i] = pair[0][i, 0] / pair[1][i]


def with_swaps(out, a, b):
    for _ in range(3):
        for i in range(len(out)):
            out[i] = a[i, 0] / b[i]
        out, b = b, out


def with_a_raise(out, a, b):
    for i in range(len(out)):
        if b[i] == 0:
            raise ZeroDivisionError("at", i)
        out[i] = a[i, 0]


def after_the_kernels(out, a, b):
    for i in range(len(out)):
        out[i] = a[i, 0]
    for i in range(1, len(out)):
        out[i] = out[i - 1] / b[i] + a[i, 1]


def before_the_kernels(out, a, b):
    scale = 1 / float(sorted(b)[0])
    for i in prange(len(out)):
        out[i] = a[i, 0] * scale


def assert_releases(jitted):
    """numba's reference to an array is one of Python's too. A second release would free the array."""
    arrays = np.ones(100), np.ones((100, 2)), np.ones(100)
    before = list(map(sys.getrefcount, arrays))
    jitted(*arrays)
    arrays[2][50] = 0
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            jitted(*arrays)
    gc.collect()
    assert list(map(sys.getrefcount, arrays)) == before


@pytest.mark.parametrize(
    "function", [by_a_helper, with_rows, with_iterators, with_views, with_a_raise, after_the_kernels]
)
def test_the_arguments_are_released(function):
    assert_releases(jitted := polyacc.jit(function, target="cpu"))
    assert jitted.stats.calls["cpu"]


@pytest.mark.parametrize("function", [divide, with_swaps])
def test_on_every_target(function, target):
    assert_releases(jitted := polyacc.jit(function, target=target))
    assert jitted.stats.calls[target]


@pytest.mark.parametrize("options", [{"parallel": True}, {"nogil": True, "debug": True}])
def test_with_numbas_options(options):
    assert_releases(jitted := polyacc.jit(before_the_kernels, target="cpu", **options))
    assert jitted.stats.calls["cpu"]


def test_new_arrays_that_move_from_name_to_name_are_freed_once():
    def steps(out, a, b):
        y = a[:, 0] + 1.0
        for _ in range(3):
            z = y * b
            y, old = z, y
            for i in range(len(out)):
                out[i] = (y[i] + old[i]) / b[i]

    jitted, was_counting = polyacc.jit(steps), _nrt_python.memsys_stats_enabled()
    assert_releases(jitted)
    _nrt_python.memsys_enable_stats()
    before = rtsys.get_allocation_stats()
    assert_releases(jitted)
    after = rtsys.get_allocation_stats()
    if not was_counting:
        _nrt_python.memsys_disable_stats()
    assert after.alloc - before.alloc == after.free - before.free > 0


def test_a_call_that_is_too_small_for_kernels():
    assert_releases(jitted := polyacc.jit(with_rows, target="auto"))
    assert jitted.stats.calls == {"numba": 4}


def test_a_caller_that_catches_the_exception_keeps_its_arrays():
    jitted = polyacc.jit(with_rows, target="cpu")

    @numba.njit
    def retry(a):
        out, b = np.zeros(len(a)), np.zeros(len(a))
        for _ in range(3):
            try:
                jitted(out, a, b)
            except Exception:
                b += 2.0
        return out, b

    out, b = retry(np.ones((100, 2)))
    assert set(out) == {1.5} and set(b) == {2.0} and jitted.stats.calls["cpu"] == 2


def test_the_loops_of_numba_still_count_no_references():
    def counting_in_loops(jitted):
        jitted(np.ones(9), np.ones((9, 2)), np.ones(9))
        (result,) = jitted.overloads.values()
        own = (
            each for each in result.library.get_defined_functions() if each.name.startswith(result.fndesc.mangled_name)
        )
        return "".join(map(str, own)).count("@NRT_incref")

    assert counting_in_loops(polyacc.jit(with_rows, target="cpu")) == counting_in_loops(numba.njit(with_rows)) == 0


def largest_row(rows, b):
    largest = rows[0]
    for row in rows:
        for i in range(len(row)):
            row[i] /= b[i]
        largest = row if row.sum() > largest.sum() else largest
    return largest


def first_row_dropped(rows, b):
    first = rows[0]
    rows[0] = np.zeros(len(first))
    rows.append(np.zeros(len(first)))  # which would get the memory of `first`, if that had been freed
    for i in range(len(first)):
        first[i] /= b[i]
    return first


@pytest.mark.parametrize(("function", "value"), [(largest_row, 1.5), (first_row_dropped, 0.5)])
def test_the_items_of_a_list_are_borrowed_only_if_it_keeps_them(function, value):
    def new_rows():
        return numba.njit(lambda: numba.typed.List([np.full(9, k + 1.0) for k in range(3)]))()

    jitted, rows = polyacc.jit(function, target="cpu"), new_rows()
    assert jitted(rows, np.full(9, 2.0)).tolist() == [value] * 9
    assert jitted.stats.calls == {"cpu": 1}
    views = list(rows)
    counts = [view.base.refcount for view in views[1:]]
    with pytest.raises(ZeroDivisionError):
        jitted(rows, np.zeros(9))
    assert [view.base.refcount for view in views[1:]] == counts
