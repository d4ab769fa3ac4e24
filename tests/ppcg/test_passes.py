"""Each pass by itself, on a small model."""

import pytest

from polyacc.abi.settings import Config
from polyacc.ppcg.analysis.nesting import body_of
from polyacc.ppcg.analysis.stencil import by_cells, by_rows
from polyacc.ppcg.analysis.wavefronts import tile_wavefronts
from polyacc.ppcg.passes.copy_in import copy_in
from polyacc.ppcg.passes.early_reject import reject_sequential
from polyacc.ppcg.passes.index32 import WIDE, narrow_indices
from polyacc.ppcg.passes.launch_batching import batch_launches
from polyacc.ppcg.passes.precision import assign_flags
from polyacc.ppcg.passes.privatize import privatize
from polyacc.ppcg.passes.transfers import minimise_transfers
from polyacc.ppcg.scheduling.blocking import block_factorisations
from polyacc.ppcg.scheduling.fusion import fuse
from polyacc.ppcg.scheduling.pivots import Rounds, gather_rounds
from polyacc.ppcg.scheduling.reorder_policy import ReorderPolicy
from polyacc.ppcg.scheduling.schedule import kernels, statements_in
from polyacc.ppcg.scheduling.splitting import split_at_pivots
from polyacc.scop.dependences import dependences, union
from polyacc.scop.effects import operands
from polyacc.scop.expr import FALSE, TRUE, postorder
from polyacc.scop.rejection import Unsupported
from tests.support.scops import backend, carrying_loops, extracted, given, mapped, scheduled

POLICY = ReorderPolicy(exact=False)


def test_a_scratch_row_becomes_private_and_its_last_values_are_copied_out():
    before = extracted("scratch")
    after = privatize(before, POLICY)
    assert carrying_loops(before) == {0} and carrying_loops(after) == set()
    assert [array.scope for array in after.arrays.values() if array.temporary] == [1]
    copy_out = after.statements[-1]
    assert [access.array for access in copy_out.accesses] == ["s_private0", "s"]
    assert copy_out.accesses[1].relation.is_injective()


def test_a_row_that_the_next_iteration_reads_stays_shared():
    scop = extracted("running_row")
    assert privatize(scop, POLICY) is scop


def test_copy_in_frees_the_loop_that_only_an_anti_dependence_held():
    before = extracted("trmm")
    copying, product = (after := copy_in(before)).statements
    assert {each.level for each in dependences(before, before.statements)} == {0, 2}
    assert {each.level for each in dependences(after, [product])} == {2}
    assert [access.array for access in copying.accesses] == ["B", "B_before0"]


def test_copy_in_leaves_alone_what_needs_the_new_values():
    scop = extracted("lu")
    assert copy_in(scop) is scop


@pytest.mark.parametrize(
    ("name", "exact", "fused"),
    [("matvec", False, {"fadd", "fmul"}), ("matvec", True, set()), ("axpy", False, set())],
)
def test_only_a_sum_over_a_loop_may_be_fused(name, exact, fused):
    (statement,) = assign_flags(extracted(name), exact).statements
    assert {node.op for node in postorder(operands(statement.body)) if "contract" in node.flags} == fused


def test_a_recurrence_is_rejected_before_scheduling():
    with pytest.raises(Unsupported, match="reads elements of `a` that an earlier iteration wrote"):
        reject_sequential(extracted("recurrence"), POLICY)


def test_a_nest_that_skewing_frees_is_not_rejected():
    scop = extracted("seidel")
    assert reject_sequential(scop, POLICY) is scop


@pytest.mark.parametrize(("distance", "broken"), [(0, FALSE), (3, TRUE), (10, FALSE)])
def test_a_distance_that_the_call_decides_becomes_an_assumption(distance, broken):
    scop = reject_sequential(extracted("shift"), POLICY)
    assert carrying_loops(scop) == set()
    assert given(scop, 100, d=distance, n=10)(scop.assumptions[-1].broken) is broken


@pytest.mark.parametrize(("name", "launches"), [("two_maps", 1), ("neighbours", 2)])
def test_kernels_are_fused_unless_a_point_needs_its_neighbour(name, launches):
    apart = scheduled(name, fusion=False)
    assert len(apart.nodes) == 2 and len(fuse(apart).nodes) == launches


def test_splitting_cuts_a_round_at_the_row_and_the_column_of_its_pivot():
    scop = extracted("floyd_warshall")
    pieces = split_at_pivots(scop.statements, dependences(scop, scop.statements), 1)
    domains = [piece.domain.reset_tuple_id() for piece in pieces]
    assert len(pieces) == 9 and union(domains).is_equal(scop.statements[0].domain.reset_tuple_id())
    assert all(first.is_disjoint(second) for k, first in enumerate(domains) for second in domains[:k])
    assert all(each.level == 0 for piece in pieces for each in dependences(scop, [piece]))


def test_rounds_take_the_place_of_the_pieces():
    before = scheduled("floyd_warshall")
    (rounds,) = gather_rounds(before).nodes
    assert len(statements_in(before.nodes)) == 9
    assert isinstance(rounds, Rounds) and rounds.statements == list(before.scop.statements)


def test_blocking_makes_the_diagonal_block_two_panels_and_the_trailing_update():
    assert [kernel.rank for kernel, _ in kernels(block_factorisations(scheduled("lu")).nodes)] == [0, 1, 1, 2]


def test_a_wavefront_is_skewed_until_no_dependence_points_backwards():
    (wavefront,) = tile_wavefronts(scheduled("seidel")).nodes
    assert wavefront.band.rows == ((1, 0), (1, 1))


def test_both_kinds_of_time_tile_see_the_reach_of_a_stencil():
    schedule = scheduled("jacobi")
    assert by_cells(schedule, schedule.nodes[0])[0].margins(steps=3) == ((3, 6),)
    (whole,) = backend("cpu").reschedule(schedule).nodes
    assert by_rows(schedule.scop, body_of(schedule, whole)).lags == [2, 4]


def test_indices_are_narrowed_under_an_assumption_about_the_sizes():
    plan, scop = mapped("matvec")
    narrowed = narrow_indices(plan, scop, Config())
    assert narrowed.kernels[0].narrow and not plan.kernels[0].narrow
    (assumption,) = narrowed.assumptions[len(plan.assumptions) :]
    assert assumption.key == WIDE
    assert given(scop, 1000)(assumption.broken) is FALSE and given(scop, 50_000)(assumption.broken) is TRUE


def test_a_variant_without_that_assumption_keeps_wide_indices():
    plan, scop = mapped("matvec", dropped=[WIDE])
    assert narrow_indices(plan, scop, Config()) is plan


def test_only_what_is_live_crosses_the_bus():
    plan, scop = mapped("neighbours")

    def elements(box):
        ((start, stop),) = box
        return range(*(given(scop, 10)(end).value for end in (start, stop)))

    transfers = minimise_transfers(plan, scop, partial=True).transfers
    assert [elements(each.needed) for each in transfers] == [range(10), range(0), range(0)]
    assert [elements(each.changed) for each in transfers if each.written] == [range(10), range(1, 10)]


@pytest.mark.parametrize(
    ("name", "config", "batched"), [("lu", {}, True), ("lu", {"graphs": False}, False), ("axpy", {}, None)]
)
def test_launches_are_batched_in_a_host_loop(name, config, batched):
    plan = batch_launches(mapped(name)[0], Config.of(config))
    assert {kernel.choices.get("graphs") for kernel in plan.kernels} == {batched}
