"""What a run of a region asks of each place, counted from its model."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import takewhile

import islpy as isl

from ...cpu.histograms import HostReorderPolicy, room_for_copies
from ...cpu.ranks import MOVES_FOR_A_COUNT
from ...cpu.undo import overwritten_again
from ...cpu.vector_math import is_approximate
from ...cpu.vectorize import outweighs_scalar_work
from ...errors import BugWarning
from ...ppcg.analysis.arithmetic import instructions
from ...ppcg.analysis.strides import stride
from ...ppcg.passes.trap_precheck import trap_checks
from ...ppcg.scheduling.cutoffs import exiting_statements
from ...ppcg.scheduling.idioms.idiom import Idiom
from ...ppcg.scheduling.idioms.ranks import Ranking
from ...ppcg.scheduling.idioms.recognition import idioms_in
from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...scop import limits
from ...scop.affine import loop_index
from ...scop.budget import TooIntricate, operation_limit
from ...scop.convergence import USUAL_STEPS
from ...scop.counted import as_counted, opaque_loops, swept
from ...scop.counting import count
from ...scop.dependences import dependences, nests
from ...scop.effects import Store, While, accesses, may_trap, operands
from ...scop.expr import BYTES, FALSE, Expr, postorder
from ...scop.floats import Double, volume
from ...scop.functions import LIBM
from ...scop.model import Scop, Statement, accesses_to, users_of
from ...scop.names import DataName, SourceIndex
from ...scop.work import float_operations, has_opaque_loop, mean_length, opaque_rounds
from . import rates
from .costs import MAY_BE_LONG, THREADS, Demand, size_of
from .critical_path import CriticalPath, critical_path


@dataclass(frozen=True)
class Origin:
    """What the front end knows of a region beyond its model."""

    repeats: bool
    blas_lines: Set[int]
    routine_lines: Set[int]
    threaded: Mapping[Statement, int]
    """The statements that numba's threads would share, each with the depth of that loop."""
    spans: Mapping[str, Expr] = field(default_factory=dict)
    """Of the arrays of offsets, if the estimates may read their ends."""

    def rounds(self, scop: Scop) -> dict[Statement, Double]:
        """Of each statement's opaque loops."""

        def is_long(statement: Statement) -> Expr:
            lines = {each.line for each in opaque_loops(statement.body)}
            return FALSE if self.repeats or lines <= self.routine_lines else MAY_BE_LONG

        return {
            each: Double(opaque_rounds(each.body, scop.arrays, is_long(each), self.spans)) for each in scop.statements
        }


def demand(scop: Scop, policy: ReorderPolicy | None, origin: Origin) -> Demand:
    """`policy` is the GPU's, if there is one. A region that cannot be counted gets a rough figure."""
    try:
        with operation_limit(limits.COUNTING_OPERATIONS):
            counter = _Counter(scop, origin, policy or ReorderPolicy(exact=False))
            return counter.with_gpu(counter.on_host()) if policy else counter.on_host()
    except TooIntricate:
        pass
    except Exception:
        message = f"`{scop.function}`: a bug in polyacc spoils its cost model:\n{traceback.format_exc()}"
        warnings.warn(message, BugWarning, stacklevel=1)
    return Demand.roughly(scop, origin.repeats)


class _Counter:
    def __init__(self, scop: Scop, origin: Origin, policy: ReorderPolicy) -> None:
        self._scop, self._origin, self._rounds, self._idioms = scop, origin, origin.rounds(scop), _idioms(scop)
        self._policy, self._paths = policy, dict[Statement, CriticalPath]()
        self._all_runs = {s: self._iterations(s, range(s.depth)) * self._rounds[s] for s in scop.statements}
        self._in_blas = {
            s: self._by_blas(s) for s in scop.statements if s.line in origin.blas_lines and _product_loops(s)
        }
        self._runs = {s: n - self._in_blas[s] if s in self._in_blas else n for s, n in self._all_runs.items()}
        """How often each statement runs in numba's own loops."""
        self._touched, self._in_vectors = traffic(scop, self._all_runs), _vectorised_by_numba(scop)

    def _iterations(self, statement: Statement, loops: Sequence[int]) -> Double:
        """Of the statement's loops at these depths."""
        return Double(count(_projected(statement.domain, loops), self._scop.parameters).estimate)

    def _by_blas(self, statement: Statement) -> Double:
        calls, runs = self._iterations(statement, range(statement.depth - _product_loops(statement))), self._all_runs
        return runs[statement].provided(calls * rates.LEAST_BLAS < runs[statement], 0)

    def _seconds(self, statement: Statement) -> Double:
        seconds = self._runs[statement] * seconds_of(statement)
        if statement not in self._in_vectors:
            return seconds
        return (seconds / rates.VECTOR_GAIN).provided(self._touched < rates.CACHED_BYTES, seconds)

    def on_host(self) -> Demand:
        scop, touched = self._scop, self._touched
        whole = Demand(
            loops=Double.sum(map(self._seconds, scop.statements)),
            bytes=touched,
            waiting=Double.of(0),
            tuned=Double.sum(map(self._on_cpu, nests(scop.statements))),
            precaution=_precaution(scop, {s for s in scop.statements if _is_scalar(s) and s not in self._idioms}),
            repeats=self._origin.repeats,
            may_end_early=bool(exiting_statements(scop)),
            starts=USUAL_STEPS if any(each.until for each in scop.statements) else 1,
        )
        if self._in_blas:
            blas = Double.sum(n * _blas_seconds(s, scop) for s, n in self._in_blas.items())
            whole = replace(whole, blas=blas, blas_bytes=touched - traffic(scop, self._runs))
        if threaded := {s: depth for s, depth in self._origin.threaded.items() if s not in self._idioms}:
            forks = {s.loops[depth]: self._iterations(s, range(depth)) for s, depth in threaded.items()}
            whole = replace(whole, threaded=Double.sum(map(self._seconds, threaded)), forks=Double.sum(forks.values()))
        return whole

    def _path(self, nest: Sequence[Statement]) -> CriticalPath:
        if (heaviest := _heaviest(nest)) not in self._paths:
            self._paths[heaviest] = critical_path(self._scop, nest, heaviest, self._policy)
        return self._paths[heaviest]

    def _diagonals(self, statement: Statement, path: CriticalPath) -> Double:
        return Double.sum(self._iterations(statement, [*path.launching, k]) for k in path.diagonal)

    def _on_cpu(self, nest: Sequence[Statement]) -> Double:
        """The seconds of all the threads of the CPU target together. Those that have to stand by count too."""
        heaviest, threads = _heaviest(nest), Double(THREADS)
        if heaviest.depth < 2 or heaviest in self._idioms:
            return Double.sum(map(self._tuned, nest))
        path, work = self._path(nest), Double.sum(map(self._tuned, nest))
        if path.in_thread and not path.launching and not path.diagonal:
            return work - self._tuned(heaviest) + self._in_chains(heaviest, path.in_thread)
        if has_opaque_loop(heaviest):
            return work
        if path.diagonal:
            tasks = self._runs[heaviest] / self._diagonals(heaviest, path).at_least(1) / rates.TILE_WIDTH
            return work * threads / tasks.at_least(1).at_most(threads)
        if not path.launching:
            return work
        launches = self._iterations(heaviest, path.launching).at_least(1)
        size = Double.sum(self._runs[each] * seconds_of(each) for each in nest) / launches / rates.LEAST_SHARED
        tasks = (size * 4).at_most(threads)
        return (work / tasks + launches * tasks * rates.JOINING).provided(Double.of(1) < size, work) * threads

    def _in_chains(self, statement: Statement, ordered: Sequence[int]) -> Double:
        """The same where each point runs the loops at these depths in order. Few points fill no lanes or threads."""
        points = self._iterations(statement, [k for k in range(statement.depth) if k not in ordered]).at_least(1)
        threads, scalar = Double(THREADS), self._seconds(statement) / rates.SCALAR_GAIN
        return scalar.provided(points < rates.FEW_CHAINS, self._tuned(statement)) * threads / points.at_most(threads)

    def _tuned(self, statement: Statement) -> Double:
        """The same for a statement whose launches are all large."""
        seconds, runs, threads = self._seconds(statement), self._runs[statement], Double(THREADS)
        if bins := _histograms(statement):  # a task needs a copy of them
            tasks = threads.at_most(Double(volume([room_for_copies(self._scop, bins) + 1])))
            return seconds / (rates.SPAN_GAIN if _adds_spans(statement) else rates.SCALAR_GAIN) * threads / tasks
        if idiom := self._idioms.get(statement):
            shared, alone = map(Double.of, idiom.host_cost)
            if isinstance(idiom, Ranking):  # a task needs a count for each key
                moves = runs / self._iterations(statement, range(idiom.depth)).at_least(1)
                tasks = moves / Double(volume([idiom.keys + 1])) / MOVES_FOR_A_COUNT
                shared *= threads / tasks.at_least(1).at_most(threads)
            streaming = runs * (8 * len(statement.accesses) * rates.HOST_BYTE)
            return seconds * shared + seconds.at_least(streaming) * threads * alone
        tuned = seconds / (rates.CPU_GAIN if _has_vectors(statement) else rates.SCALAR_GAIN)
        if statement in self._in_vectors:  # in the cache, ours are no faster
            return seconds.provided(self._touched < rates.CACHED_BYTES, tuned)
        if not _scatters_rows(statement):
            return tuned
        are_narrow = runs < self._iterations(statement, range(statement.depth - 1)) * rates.WIDE_ROW
        return (seconds / rates.NARROW_GAIN * threads).provided(are_narrow, tuned)

    def with_gpu(self, on_host: Demand) -> Demand:
        paths = [self._waiting_and_in_order(nest) for nest in nests(self._scop.statements)]
        waiting, in_order = (Double.sum(each[k] for each in paths) for k in range(2))
        singles, doubles = (Double.sum(n * instructions(s)[k] for s, n in self._runs.items()) for k in range(2))
        return replace(on_host, waiting=waiting, in_order=in_order, singles=singles, doubles=doubles)

    def _waiting_and_in_order(self, nest: Sequence[Statement]) -> tuple[Double, Double]:
        """A GPU's seconds for the launches of a nest, and for the steps that one of its threads has to take."""
        heaviest = _heaviest(nest)
        if idiom := self._idioms.get(heaviest):
            uses = self._iterations(heaviest, range(idiom.depth))
            return uses * (rates.GPU_LAUNCH * rates.IDIOM_LAUNCHES), Double.of(0)
        path = self._path(nest)
        steps = launches = self._iterations(heaviest, path.launching)
        waiting = launches * (rates.GPU_LAUNCH * len(nests(nest, len(path.launching))))
        if path.diagonal:
            steps = self._diagonals(heaviest, path)
            waiting = steps * (rates.LIGHT_DIAGONAL if heaviest.depth - len(path.launching) == 2 else rates.DIAGONAL)
        if path.in_thread:
            steps *= self._iterations(heaviest, [*path.launching, *path.in_thread]) / launches.at_least(1)
        step = max(rates.GPU_STEP, rates.GPU_THREAD * seconds_of(heaviest))
        return waiting, steps * self._rounds[heaviest] * (
            step / rates.TEAM if _has_rows(heaviest, self._scop) else step
        )


def _heaviest(nest: Sequence[Statement]) -> Statement:
    return max(nest, key=lambda statement: (statement.depth + has_opaque_loop(statement), statement.depth))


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


def traffic(scop: Scop, runs: Mapping[Statement, Double]) -> Double:
    """The bytes that are touched, and once more those that are written, if the statements run so often."""
    moved = []
    for name, array in scop.arrays.items():
        if array.buffer:
            uses = Double.sum(runs[user] for user in users_of(scop.statements, name))
            moved.append(size_of(array.buffer).at_most(uses * array.buffer.itemsize) * (1 + (name in scop.written)))
    return Double.sum(moved)


def _blas_seconds(statement: Statement, scop: Scop) -> float:
    """For one multiply-add of a product."""
    rate = rates.BLAS_BYTE if _product_loops(statement) > 2 else rates.HOST_BYTE
    return rate * BYTES[scop.arrays[statement.stores[0].array].type]


def _product_loops(statement: Statement) -> int:
    """3 for the sum in a product of two matrices, 2 for that in a plain one with a vector, and else 0."""
    loops = len(list(takewhile(lambda loop: not loop.name, reversed(statement.loops))))
    is_plain = loops == 2 and len(list(float_operations(statement))) <= 2
    return min(loops, 3) if statement.reductions and (loops > 2 or is_plain) else 0


def _vectorised_by_numba(scop: Scop) -> set[Statement]:
    """Those of a user's innermost loop in which all goes along rows, and what is written is used only in place."""

    def goes_along_rows(statement: Statement) -> bool:
        if has_opaque_loop(statement) or may_trap(statement.body) or _is_scalar(statement):
            return False
        along = loop_index(statement.depth - 1).value
        buffers = (scop.arrays[each.array].buffer for each in statement.accesses)
        are_dense = all(each and each.layout != "A" and each.parts == 1 for each in buffers)
        return are_dense and all(stride(each.effect, along, scop.arrays) == 1 for each in statement.accesses)

    def is_in_place(loop: Sequence[Statement], array: str) -> bool:
        return len({access.effect.subscripts for access in accesses_to(loop, array)}) == 1

    found = set[Statement]()
    for statement in (each for each in scop.statements if each.depth and each.loops[-1].name):
        loop = [each for each in scop.statements if each.shared_loops(statement) == statement.depth]
        is_simple = all(each.depth == statement.depth and goes_along_rows(each) for each in loop)
        if is_simple and all(is_in_place(loop, store.array) for each in loop for store in each.stores):
            found.add(statement)
    return found


def _has_vectors(statement: Statement) -> bool:
    """An opaque loop is taken to get them only if it does nothing but compute."""
    loops = opaque_loops(statement.body)
    if loops and (any(each.body for each in loops) or not _repays_lanes(statement)):
        return False
    return not _is_scalar(statement)


def _repays_lanes(statement: Statement) -> bool:
    return outweighs_scalar_work([node for node in postorder(operands(statement.body)) if node.free])


def _is_scalar(statement: Statement) -> bool:
    """Whether it is mostly calls of the math library, or the data picks its elements one by one and not by rows."""
    calls = any(node.value in LIBM and not is_approximate(node) for node in float_operations(statement))
    if calls and not _repays_lanes(statement):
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


def _precaution(scop: Scop, scalar: set[Statement]) -> Double:
    """A precheck is cheap where the loop runs in vectors. That of a gather takes about as long as the gather."""
    traps = {statement for statement in scop.statements if may_trap(statement.body)}
    spared = overwritten_again([effect for each in scop.statements for effect in each.body], scop.interface)
    spared -= {access.array for each in scop.statements for access in each.stores if not access.exact}
    buffers = (array.buffer for name, array in scop.arrays.items() if traps and name in scop.written - spared)
    prechecked = all(trap_checks(statement.body, scop.written) is not None for statement in traps)
    rate = rates.HOST_BYTE if prechecked and traps.isdisjoint(scalar) else rates.UNDO_BYTE
    return Double.sum(size_of(each) for each in buffers if each and not each.is_new) * rate


def seconds_of(statement: Statement) -> float:
    """For one instance in numba's loops, or one round of its opaque loops."""
    mixing = sum(node.op == "xor" and bool(node.free) for node in postorder(operands(statement.body)))
    arithmetic = sum(map(rates.ARITHMETIC.of, float_operations(statement)))
    return rates.ACCESS * len(statement.accesses) + arithmetic + mixing * rates.MIXING


def _projected(domain: isl.Set, kept: Sequence[int]) -> isl.Set:
    for depth in reversed(range(domain.dim(isl.dim_type.set))):
        domain = domain if depth in kept else domain.project_out(isl.dim_type.set, depth, 1)
    return domain
