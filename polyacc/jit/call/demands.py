"""What a run of a region asks of each place, counted from its model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import takewhile

import islpy as isl

from ...cpu.histograms import HostReorderPolicy, room_for_copies
from ...cpu.undo import overwritten_again
from ...cpu.vector_math import is_approximate
from ...ppcg.analysis.arithmetic import instructions
from ...ppcg.passes.trap_precheck import trap_checks
from ...ppcg.scheduling.cutoffs import exiting_statements
from ...ppcg.scheduling.idioms.idiom import Idiom
from ...ppcg.scheduling.idioms.recognition import idioms_in
from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...scop.affine import loop_index
from ...scop.counted import as_counted, opaque_loops, swept
from ...scop.counting import count
from ...scop.dependences import dependences, nests
from ...scop.effects import Store, While, accesses, may_trap, operands
from ...scop.expr import BYTES, FALSE, Expr, make, postorder, select
from ...scop.floats import volume
from ...scop.functions import LIBM
from ...scop.model import Scop, Statement, users_of
from ...scop.names import DataName, SourceIndex
from ...scop.work import float_operations, has_opaque_loop, mean_length, opaque_rounds
from . import rates
from .costs import MAY_BE_LONG, THREADS, Demand
from .critical_path import critical_path
from .estimates import least, less, most, number, times, total


@dataclass(frozen=True)
class Origin:
    """What the front end knows of a region beyond its model."""

    repeats: bool
    blas_lines: Set[int]
    routine_lines: Set[int]
    threaded: Mapping[Statement, int]
    """The statements that numba's threads would share, each with the depth of that loop."""

    def rounds(self, scop: Scop) -> dict[Statement, Expr]:
        """Of each statement's opaque loops."""

        def is_long(statement: Statement) -> Expr:
            lines = {each.line for each in opaque_loops(statement.body)}
            return FALSE if self.repeats or lines <= self.routine_lines else MAY_BE_LONG

        return {each: opaque_rounds(each.body, scop.arrays, is_long(each)) for each in scop.statements}


def demand(scop: Scop, policy: ReorderPolicy | None, origin: Origin) -> Demand:
    """`policy` is the GPU's, if there is one."""

    def instances(points: isl.Set) -> Expr:
        return count(points, scop.parameters).estimate

    rounds = origin.rounds(scop)
    runs = {s: times(instances(s.domain), rounds[s]) for s in scop.statements}
    in_blas, blas = dict[Statement, Expr](), []
    for statement in (each for each in runs if each.line in origin.blas_lines and _product_loops(each)):
        calls = instances(_projected(statement.domain, range(statement.depth - _product_loops(statement))))
        in_blas[statement] = select(less(times(calls, rates.LEAST_BLAS), runs[statement]), runs[statement], number(0))
        rate = rates.BLAS_BYTE if _product_loops(statement) > 2 else rates.HOST_BYTE
        blas.append(times(in_blas[statement], rate * BYTES[scop.arrays[statement.stores[0].array].type]))
    in_loops = {s: total([n, times(in_blas[s], -1)]) if s in in_blas else n for s, n in runs.items()}
    touched = traffic(scop, runs)
    runs, blas_bytes = in_loops, total([touched, times(traffic(scop, in_loops), -1)] if in_blas else [0])
    waiting, in_order, idioms = [], [], _idioms(scop)
    for nest in nests(scop.statements):
        if not policy:
            break
        heaviest = max(nest, key=lambda statement: (statement.depth + has_opaque_loop(statement), statement.depth))
        if heaviest in idioms:
            uses = instances(_projected(heaviest.domain, range(idioms[heaviest].depth)))
            waiting.append(times(uses, rates.GPU_LAUNCH * rates.IDIOM_LAUNCHES))
            continue
        path = critical_path(scop, nest, heaviest, policy)
        launches = instances(_projected(heaviest.domain, path.launching))
        if path.diagonal:
            steps = total(instances(_projected(heaviest.domain, [*path.launching, k])) for k in path.diagonal)
            waiting.append(
                times(steps, rates.LIGHT_DIAGONAL if heaviest.depth - len(path.launching) == 2 else rates.DIAGONAL)
            )
        else:
            steps = launches
            waiting.append(times(launches, rates.GPU_LAUNCH * len(nests(nest, len(path.launching)))))
        if path.in_thread:
            lengths = instances(_projected(heaviest.domain, [*path.launching, *path.in_thread]))
            steps = times(steps, make("fdiv", "double", lengths, most(launches, number(1))))
        step = max(rates.GPU_STEP, rates.GPU_THREAD * seconds_of(heaviest)) / (
            rates.TEAM if _has_rows(heaviest, scop) else 1
        )
        in_order.append(times(times(steps, rounds[heaviest]), step))
    loops = total(times(n, seconds_of(s)) for s, n in runs.items())
    scalar = {s for s in runs if _is_scalar(s)}

    def on_one_thread(statement: Statement) -> Expr:
        seconds = times(runs[statement], seconds_of(statement))
        if bins := _histograms(statement):  # a task needs a copy of them
            tasks = least(THREADS, volume([room_for_copies(scop, bins) + 1]))
            gain = rates.SPAN_GAIN if _adds_spans(statement) else rates.SCALAR_GAIN
            return times(times(seconds, 1 / gain), make("fdiv", "double", THREADS, tasks))
        if statement in idioms:
            shared, alone = idioms[statement].host_cost
            streaming = times(runs[statement], 8 * len(statement.accesses) * rates.HOST_BYTE)
            return total([times(seconds, shared), times(most(seconds, streaming), times(THREADS, alone))])
        tuned = times(
            seconds, 1 / (rates.SCALAR_GAIN if statement in scalar or has_opaque_loop(statement) else rates.CPU_GAIN)
        )
        if not _scatters_rows(statement):
            return tuned
        rows = instances(_projected(statement.domain, range(statement.depth - 1)))
        unshared = times(times(seconds, 1 / rates.NARROW_GAIN), THREADS)
        return select(less(runs[statement], times(rows, rates.WIDE_ROW)), unshared, tuned)

    tuned = total(map(on_one_thread, runs))
    whole = Demand(
        loops,
        touched,
        total(waiting),
        tuned,
        _precaution(scop, scalar - idioms.keys()),
        origin.repeats,
        total(blas),
        blas_bytes,
    )
    if threaded := {s: depth for s, depth in origin.threaded.items() if s not in idioms}:
        forks = {s.loops[depth]: instances(_projected(s.domain, range(depth))) for s, depth in threaded.items()}
        whole = replace(
            whole, threaded=total(times(runs[s], seconds_of(s)) for s in threaded), forks=total(forks.values())
        )
    if policy:
        singles, doubles = (total(times(n, instructions(s)[k]) for s, n in runs.items()) for k in range(2))
        whole = replace(whole, singles=singles, doubles=doubles)
    return replace(whole, may_end_early=bool(exiting_statements(scop)), in_order=total(in_order))


def _has_rows(statement: Statement, scop: Scop) -> bool:
    """Whether its opaque loops all go along ragged rows."""
    loops = [as_counted(each) for each in statement.body if isinstance(each, While)]
    return bool(loops) and all(loop and mean_length(loop, statement.body, scop.arrays) for loop in loops)


def _idioms(scop: Scop) -> dict[Statement, Idiom]:
    """By their statements."""
    policy = HostReorderPolicy(exact=False)
    suspects = (nest for nest in nests(scop.statements) if any(s.depth and _may_carry(s) for s in nest))
    found = (idiom for nest in suspects for idiom in idioms_in(scop, policy, nest, dependences(scop, nest)))
    return {statement: idiom for idiom in found for statement in idiom.statements}


def _may_carry(statement: Statement) -> bool:
    """A quick test that spares the dependence analysis of most nests that are no idioms."""
    ends = {loop_index(0).value, loop_index(statement.depth - 1).value}
    affine = ([each for each in a.effect.subscripts if each.varies_only_with(SourceIndex)] for a in statement.stores)
    is_own = not statement.loops[0].name and any(not access.exact for access in statement.stores)
    return (
        statement.depth == 1
        or is_own
        or any(all(ends.isdisjoint(each.free) for each in subscripts) for subscripts in affine)
    )


def traffic(scop: Scop, runs: Mapping[Statement, Expr]) -> Expr:
    """The bytes that are touched, and once more those that are written, if the statements run so often."""
    moved = []
    for name, array in scop.arrays.items():
        if array.buffer:
            touched = least(
                volume(array.buffer.stored_shape), total(runs[user] for user in users_of(scop.statements, name))
            )
            moved.append(times(touched, array.buffer.itemsize * (1 + (name in scop.written))))
    return total(moved)


def _product_loops(statement: Statement) -> int:
    """3 for the sum in a product of two matrices, 2 for that in a plain one with a vector, and else 0."""
    loops = len(list(takewhile(lambda loop: not loop.name, reversed(statement.loops))))
    is_plain = loops == 2 and len(list(float_operations(statement))) <= 2
    return min(loops, 3) if statement.reductions and (loops > 2 or is_plain) else 0


def _is_scalar(statement: Statement) -> bool:
    """Whether it calls the math library, or the data picks its elements one by one and not a row at a time."""
    if any(node.value in LIBM and not is_approximate(node) for node in float_operations(statement)):
        return True
    picked = [subscript for access in accesses(statement.body) if access.in_bounds for subscript in access.subscripts]
    return bool(picked) and loop_index(statement.depth - 1) not in postorder(picked)


def _histograms(statement: Statement) -> set[str]:
    """The arrays into which an opaque loop adds at places that the data picks, and that no loop owns."""
    policy, owned = HostReorderPolicy(exact=False), {name for loop in statement.loops for name in loop.owns}
    updates = (each.updates[0] for each in statement.reductions if each.is_repeated and policy.may_be_atomic(each))
    return {update.array for update in updates if any(s.varies_with(DataName) for s in update.subscripts)} - owned


def _adds_spans(statement: Statement) -> bool:
    """As in `y[start:stop] += frame`."""
    loops = filter(None, map(as_counted, opaque_loops(statement.body)))
    return any(isinstance(each, Store) for loop in loops for each in swept(loop))


def _scatters_rows(statement: Statement) -> bool:
    """As in `sums[labels[i], k] += points[i, k]`, where only the loop along the row is parallel."""
    loops = [loop_index(k) for k in range(statement.depth)]
    stores = (each for each in accesses(statement.body) if isinstance(each, Store) and each.in_bounds)
    return len(loops) > 1 and any({*postorder(store.subscripts)} & {*loops} == {loops[-1]} for store in stores)


def _precaution(scop: Scop, scalar: set[Statement]) -> Expr:
    """A precheck is cheap where the loop runs in vectors. That of a gather takes about as long as the gather."""
    traps = {statement for statement in scop.statements if may_trap(statement.body)}
    spared = overwritten_again([effect for each in scop.statements for effect in each.body], scop.interface)
    spared -= {access.array for each in scop.statements for access in each.stores if not access.exact}
    buffers = (array.buffer for name, array in scop.arrays.items() if traps and name in scop.written - spared)
    prechecked = all(trap_checks(statement.body, scop.written) is not None for statement in traps)
    rate = rates.HOST_BYTE if prechecked and traps.isdisjoint(scalar) else rates.UNDO_BYTE
    return total(times(volume(each.stored_shape), each.itemsize * rate) for each in buffers if each and not each.is_new)


def seconds_of(statement: Statement) -> float:
    """For one instance in numba's loops, or one round of its opaque loops."""

    def one(operation: Expr) -> float:
        if operation.op == "call" and operation.value in LIBM:
            return rates.FUNCTION
        return rates.DIVISION if operation.op == "fdiv" or operation.value == "sqrt" else rates.OPERATION

    mixing = sum(node.op == "xor" and bool(node.free) for node in postorder(operands(statement.body)))
    return rates.ACCESS * len(statement.accesses) + sum(map(one, float_operations(statement))) + mixing * rates.MIXING


def _projected(domain: isl.Set, kept: Sequence[int]) -> isl.Set:
    for depth in reversed(range(domain.dim(isl.dim_type.set))):
        domain = domain if depth in kept else domain.project_out(isl.dim_type.set, depth, 1)
    return domain
