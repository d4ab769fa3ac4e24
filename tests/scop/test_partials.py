"""The algebra of partial results, evaluated on constants."""

import itertools
from functools import reduce

import pytest

from polyacc.scop.affine import loop_index
from polyacc.scop.expr import FALSE, TRUE, Substitution, const
from polyacc.scop.partials import for_strided, in_cell_type
from tests.support.scops import extracted

VALUES = [3, 7, -1, 7, 2, 7]


@pytest.fixture(scope="module")
def argmax():
    (statement,) = extracted("argmax").statements
    (reduction,) = statement.reductions
    return reduction


def accumulated(partial, iterations):
    state = partial.identity
    for i in iterations:
        instance = Substitution({partial.reduction.updates[0].value: const(VALUES[i]), loop_index(0): const(i)})
        state = [instance(part) for part in partial.accumulate(state)]
    return state


def test_strided_parts_settle_ties_as_the_source_does_in_any_order(argmax):
    partial = for_strided(argmax, [loop_index(0)])
    parts = [accumulated(partial, iterations) for iterations in ([0, 3], [1, 4], [2, 5], [])]
    for order in itertools.permutations(parts):
        assert partial.finish(const(0), reduce(partial.combine, order)) == [const(7), const(1)]


def test_consecutive_parts_need_no_positions(argmax):
    partial = in_cell_type(argmax)
    state = reduce(partial.combine, (accumulated(partial, part) for part in ([0], [], [1, 2], [3, 4, 5])))
    assert state == [const(7), const(1)]


def test_a_cell_is_replaced_only_by_what_beats_it(argmax):
    partial = for_strided(argmax, [loop_index(0)])
    state = accumulated(partial, range(len(VALUES)))
    assert [partial.replaces(const(old), state) for old in (6, 7)] == [TRUE, FALSE]
    assert [partial.is_occupied(each) for each in (state, partial.identity)] == [TRUE, FALSE]
