"""`parallel=True`: numba's parallel passes drop and move nothing because a function has regions in it."""

import types
from unittest import mock

import numba
import numpy as np
import pytest
from numba import prange
from numba.core import ir, typed_passes

import polyacc
from polyacc.jit.frontend.rewrite import is_region_call
from tests.support.compare import Pair, floats

settings = types.ModuleType("settings")
settings.parts = 4
PARTS = 4


@numba.njit
def mark(out, k):
    out[k] += len(str(k))


def bound_from_a_module(a):
    """Reduced from stumpy. numba loads `parts` again after the cut, and did so after the loop that it bounds."""
    parts = settings.parts
    out = np.zeros(parts)
    a[:] = 2 * a
    for k in prange(parts):
        mark(out, k)
    for k in range(1, parts):
        mark(out, k)
    return out


def bound_from_a_global(a):
    parts = PARTS
    for i in range(len(a)):
        a[i] += 1
    out = np.zeros(parts)
    for k in prange(parts):
        mark(out, k)
    return out, parts


def old_value_across_a_region(a):
    x, out = 1.0, np.zeros(4)
    for _ in range(3):
        old, x = x, x + len(str(len(a)))
        for i in range(len(a)):
            a[i] += x
        for k in prange(4):
            mark(out, k)
            out[k] += old
    return out


def swap_before_a_region(a):
    b, out = np.ones_like(a), np.zeros(4)
    for step in range(3):
        mark(out, step)
        a, b = b, a
        for i in prange(len(a)):
            a[i] += 2 * b[i]
        for k in prange(4):
            mark(out, k)
            out[k] += a[k] - b[k]
    return out


def between_two_pranges(a):
    """The two would be fused, were it not for the region."""
    out, seen = np.zeros(len(a)), np.zeros(len(a))
    for k in prange(len(a)):
        mark(out, k)
    for i in range(len(a)):
        a[i] += out[len(a) - 1 - i]
    for k in prange(len(a)):
        mark(seen, k)
        seen[k] += a[len(a) - 1 - k]
    return seen


def stores_that_only_a_region_reads(a):
    scratch = np.empty(len(a))
    view = scratch[::-1]
    for k in prange(len(a)):
        scratch[k] = len(str(k))
    for i in range(len(a)):
        a[i] += view[i]


def reduction_from_a_region(a):
    total = 0
    for i in range(len(a)):
        total += int(a[i] > 0)
    for k in prange(total):
        total += len(str(k))
    return total


def update_of_a_reassigned_array(a):
    b, c = a, 2 * a
    if a[0] < 2:
        c += b
        b = np.zeros(len(a))
    b += c
    return b


@pytest.mark.parametrize(
    "function",
    [
        bound_from_a_module,
        bound_from_a_global,
        old_value_across_a_region,
        swap_before_a_region,
        between_two_pranges,
        stores_that_only_a_region_reads,
        reduction_from_a_region,
        update_of_a_reassigned_array,
    ],
)
@pytest.mark.parametrize("target", ["cpu", "emulate"])
@pytest.mark.filterwarnings("error::numba.NumbaWarning")
def test_a_prange_beside_a_region_has_the_sequential_answer(function, target):
    pair = Pair(function, target, parallel=True)
    assert pair.agrees(floats(30)).calls == {target: 1}
    assert "numba_parallel_for" in pair.jitted.inspect_llvm(pair.jitted.signatures[0])


def test_a_region_that_numba_drops_is_noticed():
    def drop_regions(self, state):
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                if is_region_call(assignment.value):
                    assignment.value = ir.Const(None, assignment.loc)
        return original(self, state)

    original = typed_passes.ParforPreLoweringPass.run_pass
    jitted, a = polyacc.jit(between_two_pranges, target="cpu", parallel=True), np.zeros(9)
    with mock.patch.object(typed_passes.ParforPreLoweringPass, "run_pass", drop_regions):
        with pytest.warns(polyacc.BugWarning, match="have dropped"):
            assert set(jitted(a)) == {2}
    assert set(a) == {1} and "numba_parallel_for" in jitted.inspect_llvm(jitted.signatures[0])


def by_square(a, x):
    for i in prange(len(x)):
        a[i * i % 3, 0] += x[i]


def by_chance(a, x):
    for i in prange(len(x)):
        a[int(np.random.random() < 0.5), 0] += x[i]


def by_row(a, x):
    for i in prange(len(a)):
        for j in range(len(x)):
            a[i, int(x[j] > 0)] += x[j]


def by_moving_row(a, x):
    for t in range(3):
        for i in prange(len(a) - 3):
            for j in range(len(x)):
                a[i + t, 0] += x[j]


@pytest.mark.parametrize("function", [by_square, by_chance, by_row, by_moving_row])
def test_only_iterations_with_cells_of_their_own_fall_back_on_threads(function):
    """A race shows only while the threads overlap, so this also looks at the code."""
    jitted, a = polyacc.jit(parallel=True)(function), np.zeros((9, 2))
    jitted(a, np.ones(50))
    assert jitted.stats.calls == {"numba": 1} and a.sum() == {by_row: 450, by_moving_row: 900}.get(function, 50)
    assert ("numba_parallel_for" in jitted.inspect_llvm(jitted.signatures[0])) == (function in (by_row, by_moving_row))


def test_a_scatter_that_is_promised_keeps_numbas_threads():
    def to_slots(out, slots, x):
        for i in prange(len(x)):
            out[slots[i]] = x[i]

    pair = Pair(to_slots, "auto", parallel=True)
    assert pair.agrees(np.zeros(50), np.arange(50)[::-1].copy(), floats(50)).calls == {"numba": 1}
    assert "numba_parallel_for" in pair.jitted.inspect_llvm(pair.jitted.signatures[0])
