"""The cost model of `target="auto"`: how long a region would take in each place, as expressions of its inputs.

The rates are round figures for a current processor and PCIe card. They only have to tell the places apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile

import islpy as isl

from ...abi.chip import Chip
from ...cpu.histograms import HostReorderPolicy, room_for_copies
from ...cpu.undo import overwritten_again
from ...cpu.vector_math import is_approximate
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
from ...scop.expr import BYTES, FALSE, TRUE, Expr, Substitution, const, float_value, input_, make, postorder, select
from ...scop.floats import volume
from ...scop.functions import LIBM
from ...scop.interface import Buffer, Interface
from ...scop.model import Scop, Statement, users_of
from ...scop.names import DataName, SourceIndex
from ...scop.work import float_operations, has_opaque_loop, mean_length, opaque_rounds
from .generators import MIXED, Drawing

KINDS = ("numba", "cpu", "cuda")
"""In the order of the places in `glue.py`."""
THREADS = input_("polyacc.threads", "double")
MAY_BE_LONG = input_("polyacc.may_be_long", "i1")
"""Whether a run is one of few, so that little is lost by taking the loops that the data ends for long ones.

The CPU target begins those on one thread. The GPU has to win without this benefit of the doubt.
"""

# Seconds in numba's loops.
_ACCESS, _OPERATION, _DIVISION, _FUNCTION = 0.2e-9, 0.2e-9, 2e-9, 10e-9
_MIXING = 0.2e-9
"""For an `xor` and the arithmetic around it. Integers count only so, as the work of a hash or a generator."""
_HOST_BYTE = 1 / 20e9

_BLAS_BYTE, _LEAST_BLAS, _BLAS_LEAD = 0.009e-9, 1 << 18, 1.5
"""For each byte of an element, a multiply-add in a product of two matrices takes this long on one thread of BLAS.

A call with fewer than so many gets no threads there. Our own products take up to half as long again.
"""

_CPU_START, _CPU_GAIN = 50e-6, 2
"""Short loops gain nothing. In long ones, each thread is this much faster than numba, through tiles and vectors."""
_SCALAR_GAIN = 0.8
"""The same where there are no vectors, and there may be bounds to check."""
_SPAN_GAIN = 0.3
"""The same where numba's loops have vectors and ours have none. Measured for overlap-add, at 0.35 with AVX2."""
_WIDE_ROW, _NARROW_GAIN = 8, 0.6
"""Narrower rows that the data scatters are done column by column, without vectors or any gain from threads."""
_UNDO_BYTE = 1 / 5e9
"""A copy into new memory."""
_FORK, _EVEN_SHARE = 3e-6, 0.85
"""For numba's threads to begin and end a loop, and what each further one is worth: its share is fixed in advance."""
_STREAMING_THREADS = 4
"""They take all the bandwidth of memory."""

_GPU_START, _GPU_LAUNCH, _GPU_STEP = 150e-6, 3e-6, 20e-9
"""For a call, for a launch, and for each iteration of a loop that a thread has to run in order."""
_GPU_THREAD = 10
"""How many times as long as in numba's loops such an iteration takes, if that is longer."""
_TEAM = 32
"""The threads that share a ragged row, at least."""
_GPU_GAIN = 4
"""Of one multiprocessor over numba's loops."""
_BUS_BYTE = 1 / 12e9
_LIST_ROW, _LIST_START, _PACKED_ROWS, _LIST_BYTE = 60e-9, 2000, 8, 1 / 1e9
"""Python's time for each array of a list, and for how many more it begins. To pack them takes some times as long."""
_DRAWS = {"unit": (3.5e-9, 2.5e-9), "normal": (12e-9, 10e-9), "integer": (5e-9, 4e-9), MIXED: (8e-9, 12e-9)}
"""Seconds for a random number of each kind: in numba's loops, and on one thread of the CPU target."""
_LENDING, _GPU_STREAMS = 150e-6, 200e-6
"""Python's time for a generator, and what a GPU takes to split one and to run a stream."""
_REPEATS = 20
"""How often a region in one of numba's loops is taken to run."""
_WAVEFRONT_TILE, _IDIOM_LAUNCHES = 16, 4
_NOTHING = const(0, "double")


def _number(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else const(value, "double")


def _sum(terms: Iterable[Expr | float]) -> Expr:
    return reduce(lambda a, b: make("fadd", "double", a, _number(b)), terms, _number(-0.0))


def _times(a: Expr, b: Expr | float) -> Expr:
    return make("fmul", "double", a, _number(b))


def _less(a: Expr, b: Expr) -> Expr:
    return make("folt", "i1", a, b)


def _least(a: Expr, b: Expr) -> Expr:
    return select(_less(a, b), a, b)


def _most(a: Expr, b: Expr) -> Expr:
    return select(_less(a, b), b, a)


@dataclass(frozen=True)
class Demand:
    """What one run of a region asks for."""

    loops: Expr
    """Seconds in numba's loops, if memory kept up with them."""
    bytes: Expr
    """Those that are touched, and once more those that are written."""
    waiting: Expr
    """Seconds that a GPU spends on launches."""
    tuned: Expr
    """The seconds of `loops` on one thread of the CPU target."""
    precaution: Expr
    """The seconds that one thread of it takes first, to check for traps or to save what a trap would spoil."""
    repeats: bool
    blas: Expr = _NOTHING
    """The seconds, on one thread, of the large products that numba hands to BLAS. They are not among the `loops`."""
    blas_bytes: Expr = _NOTHING
    """Those of `bytes` that only these products touch."""
    may_end_early: bool = False
    """Whether the figures are only bounds, since a search may end at its first element."""
    handing_over: Expr = _NOTHING
    """The seconds in which one thread then copies into a list what has been appended, or moves a generator on."""
    in_order: Expr = _NOTHING
    """Seconds that one thread of a GPU spends on steps that have to follow one another."""
    threaded: Expr = _NOTHING
    """The seconds of `loops` that numba shares among its own threads."""
    forks: Expr = _NOTHING
    """How often it starts those."""

    @staticmethod
    def roughly(scop: Scop, repeats: bool) -> Demand:
        """For a region that cannot be counted: a function of each element."""
        buffers = [array.buffer for array in scop.arrays.values() if array.buffer]
        elements = _sum(volume(buffer.stored_shape) for buffer in buffers)
        loops = _times(elements, _FUNCTION)
        return Demand(loops, _times(elements, 8), _number(0), _times(loops, 1 / _CPU_GAIN), _number(0), repeats)

    def appending(self, columns: Iterable[Buffer]) -> Demand:
        """With these buffers for lists of the host. For all that is known, they are filled."""
        seconds = _sum(_times(volume(each.shape), each.itemsize * _UNDO_BYTE) for each in columns)
        return replace(self, handing_over=seconds)

    def drawing(self, drawings: Iterable[Drawing]) -> Demand:
        """With the making of its random numbers, which its model leaves out."""
        loops, tuned, waiting, serial = [self.loops], [self.tuned], [self.waiting], [self.handing_over]
        for each in drawings:
            serial.append(_number(_LENDING))
            if each.is_stream:
                numbas, ours = (_times(volume([each.input("draws")]), seconds) for seconds in _DRAWS[each.kind])
                loops.append(numbas)
                (serial if each.kind == MIXED else tuned).append(ours)
                waiting.append(_number(_GPU_STREAMS))
        return replace(self, loops=_sum(loops), tuned=_sum(tuned), waiting=_sum(waiting), handing_over=_sum(serial))

    @property
    def _streaming(self) -> Expr:
        return _times(_sum([self.bytes, _times(self.blas_bytes, -1)]), _HOST_BYTE)

    @property
    def _in_blas(self) -> Expr:
        return make("fdiv", "double", self.blas, THREADS)

    @property
    def on_numba(self) -> Expr:
        if self.threaded is _NOTHING:
            return _sum([_most(self.loops, self._streaming), self._in_blas])
        threads = _sum([_times(THREADS, _EVEN_SHARE), 1 - _EVEN_SHARE])
        computing = _sum([self.loops, _times(self.threaded, -1), make("fdiv", "double", self.threaded, threads)])
        streams = _least(make("fdiv", "double", self.loops, computing), _number(_STREAMING_THREADS))
        streaming = make("fdiv", "double", self._streaming, streams)
        return _sum([_most(computing, streaming), self._in_blas, _times(self.forks, _FORK)])

    @property
    def is_serial(self) -> Expr:
        """Whether one thread of a GPU would take longer than to fetch the arrays, and to run numba's loops."""
        return _less(_sum([_GPU_START, _times(self.copies, 2), self.on_numba]), self.in_order)

    @property
    def outweighs_a_wait(self) -> Expr:
        """Whether numba's loops take longer than a launch whose results the host waits for."""
        return _less(_number(_GPU_START), _sum([_most(self.loops, self._streaming), self.blas]))

    @property
    def on_cpu(self) -> Expr:
        computing = make("fdiv", "double", self.tuned, THREADS)
        streams = _least(THREADS, _number(_STREAMING_THREADS))
        streaming = make("fdiv", "double", self._streaming, streams)
        saving = make("fdiv", "double", self.precaution, streams)
        working = _sum([_most(computing, streaming), _times(self._in_blas, _BLAS_LEAD)])
        return _sum([_CPU_START, saving, working, self.handing_over])

    @property
    def copies(self) -> Expr:
        return _times(self.bytes, _BUS_BYTE)

    def kernels(self, chip: Chip) -> Expr:
        work = _sum([self.loops, self.blas])
        working = _times(work, 1 / (_GPU_GAIN * chip.multiprocessors))
        return _sum([_GPU_START, self.waiting, self.in_order, self.handing_over, working])


@dataclass(frozen=True)
class Costs:
    seconds: Mapping[str, Expr]
    """For those of `KINDS` that could run the region."""
    choice: Expr
    """A position in `KINDS`."""
    is_serial: Expr = FALSE
    """When the host runs it even if its arrays are on the GPU."""

    def at(self, known: Mapping[Expr, Expr], threads: int) -> tuple[str | None, dict[str, float]]:
        """The choice and the estimates, as far as the `known` inputs decide them."""
        value = Substitution({**known, THREADS: _number(threads), MAY_BE_LONG: TRUE})
        seconds = {kind: value(estimate) for kind, estimate in self.seconds.items()}
        choice = value(self.choice)
        found = {kind: float_value(estimate) for kind, estimate in seconds.items() if estimate.op == "const"}
        return KINDS[choice.value] if choice.op == "const" else None, found


def costs(
    own: Demand, group: Sequence[Demand], interface: Interface, chip: Chip | None, on_host: Sequence[str]
) -> Costs:
    """`on_host` are the kinds that may run the region if the GPU does not. `group` has `own` too, if it is not empty.

    The regions of a group are priced together, since the copies are made only once.
    """
    lists = [each for each in interface.buffers if each.rows]
    listing = [_times(_sum([_LIST_START, volume(each.shape[:1])]), _LIST_ROW) for each in lists]
    packing = [_times(volume(each.stored_shape), each.itemsize * _LIST_BYTE) for each in lists]
    seconds = {kind: _sum([own.on_cpu, *listing]) if kind == "cpu" else own.on_numba for kind in on_host}
    choice = const(KINDS.index(on_host[0]))
    if len(on_host) > 1:
        choice = make("zext", "i64", _less(seconds["cpu"], seconds["numba"]))
    if not chip:
        return Costs(seconds, choice)
    alone = _sum([own.copies, own.kernels(chip), *(_times(each, _PACKED_ROWS) for each in listing), *packing])
    on_gpu = FALSE if own.may_end_early else _less(alone, reduce(_least, seconds.values()))
    seconds["cuda"] = alone
    if group:
        parts = [_seen_from(own, other, {*interface.inputs, THREADS, MAY_BE_LONG}) for other in group]
        runs = [_REPEATS if part.repeats else 1 for part in parts]
        here = _sum(_times(_least(part.on_numba, part.on_cpu), n) for part, n in zip(parts, runs, strict=True))
        there = _sum(_times(part.kernels(chip), n) for part, n in zip(parts, runs, strict=True))
        copies = reduce(_most, (part.copies for part in parts))
        on_gpu = FALSE if all(part.may_end_early for part in parts) else _less(_sum([copies, there]), here)
        seconds["cuda"] = _sum([_times(own.copies, 1 / sum(runs)), own.kernels(chip)])
    on_gpu = Substitution({MAY_BE_LONG: FALSE})(on_gpu) & ~own.is_serial
    return Costs(seconds, select(on_gpu, const(KINDS.index("cuda")), choice), own.is_serial)


def covers(touched: Expr, interface: Interface) -> Expr:
    """Whether so many bytes are a good part of a region's arrays."""
    return _less(_sum(_times(volume(each.stored_shape), each.itemsize / 4) for each in interface.buffers), touched)


def _seen_from(own: Demand, other: Demand, known: set[Expr]) -> Demand:
    """A region with inputs that we do not have is taken to be like our own."""
    parts = [part for part in vars(other).values() if isinstance(part, Expr)]
    inputs = {node for node in postorder(parts) if node.op == "input"}
    return other if inputs <= known else replace(own, repeats=other.repeats)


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
    runs = {s: _times(instances(s.domain), rounds[s]) for s in scop.statements}
    in_blas, blas = dict[Statement, Expr](), []
    for statement in (each for each in runs if each.line in origin.blas_lines and _product_loops(each)):
        calls = instances(_projected(statement.domain, range(statement.depth - _product_loops(statement))))
        in_blas[statement] = select(_less(_times(calls, _LEAST_BLAS), runs[statement]), runs[statement], _number(0))
        rate = _BLAS_BYTE if _product_loops(statement) > 2 else _HOST_BYTE
        blas.append(_times(in_blas[statement], rate * BYTES[scop.arrays[statement.stores[0].array].type]))
    in_loops = {s: _sum([n, _times(in_blas[s], -1)]) if s in in_blas else n for s, n in runs.items()}
    touched = traffic(scop, runs)
    runs, blas_bytes = in_loops, _sum([touched, _times(traffic(scop, in_loops), -1)] if in_blas else [0])
    waiting, in_order, idioms = [], [], _idioms(scop)
    for nest in nests(scop.statements):
        if not policy:
            break
        heaviest = max(nest, key=lambda statement: (statement.depth + has_opaque_loop(statement), statement.depth))
        if heaviest in idioms:
            uses = instances(_projected(heaviest.domain, range(idioms[heaviest].depth)))
            waiting.append(_times(uses, _GPU_LAUNCH * _IDIOM_LAUNCHES))
            continue
        outer, inner = _ordered_loops(scop, nest, heaviest, policy)
        launches, steps = (instances(_projected(heaviest.domain, loops)) for loops in (outer, [*outer, *inner]))
        is_wavefront = len(inner) + len(outer) == heaviest.depth > 1
        each = _GPU_LAUNCH / _WAVEFRONT_TILE if is_wavefront else _GPU_LAUNCH * len(nests(nest, len(outer)))
        waiting.append(_times(launches, each))
        step = max(_GPU_STEP, _GPU_THREAD * seconds_of(heaviest)) / (_TEAM if _has_rows(heaviest, scop) else 1)
        in_order += [] if is_wavefront else [_times(_times(steps, rounds[heaviest]), step)]
    loops = _sum(_times(n, seconds_of(s)) for s, n in runs.items())
    scalar = {s for s in runs if _is_scalar(s)}

    def on_one_thread(statement: Statement) -> Expr:
        seconds = _times(runs[statement], seconds_of(statement))
        if bins := _histograms(statement):  # a task needs a copy of them
            tasks = _least(THREADS, volume([room_for_copies(scop, bins) + 1]))
            gain = _SPAN_GAIN if _adds_spans(statement) else _SCALAR_GAIN
            return _times(_times(seconds, 1 / gain), make("fdiv", "double", THREADS, tasks))
        if statement in idioms:
            shared, alone = idioms[statement].host_cost
            streaming = _times(runs[statement], 8 * len(statement.accesses) * _HOST_BYTE)
            return _sum([_times(seconds, shared), _times(_most(seconds, streaming), _times(THREADS, alone))])
        tuned = _times(seconds, 1 / (_SCALAR_GAIN if statement in scalar or has_opaque_loop(statement) else _CPU_GAIN))
        if not _scatters_rows(statement):
            return tuned
        rows = instances(_projected(statement.domain, range(statement.depth - 1)))
        unshared = _times(_times(seconds, 1 / _NARROW_GAIN), THREADS)
        return select(_less(runs[statement], _times(rows, _WIDE_ROW)), unshared, tuned)

    tuned = _sum(map(on_one_thread, runs))
    whole = Demand(
        loops,
        touched,
        _sum(waiting),
        tuned,
        _precaution(scop, scalar - idioms.keys()),
        origin.repeats,
        _sum(blas),
        blas_bytes,
    )
    if threaded := {s: depth for s, depth in origin.threaded.items() if s not in idioms}:
        forks = {s.loops[depth]: instances(_projected(s.domain, range(depth))) for s, depth in threaded.items()}
        whole = replace(
            whole, threaded=_sum(_times(runs[s], seconds_of(s)) for s in threaded), forks=_sum(forks.values())
        )
    return replace(whole, may_end_early=bool(exiting_statements(scop)), in_order=_sum(in_order))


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
            touched = _least(
                volume(array.buffer.stored_shape), _sum(runs[user] for user in users_of(scop.statements, name))
            )
            moved.append(_times(touched, array.buffer.itemsize * (1 + (name in scop.written))))
    return _sum(moved)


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
    rate = _HOST_BYTE if prechecked and traps.isdisjoint(scalar) else _UNDO_BYTE
    return _sum(_times(volume(each.stored_shape), each.itemsize * rate) for each in buffers if each and not each.is_new)


def seconds_of(statement: Statement) -> float:
    """For one instance in numba's loops, or one round of its opaque loops."""

    def one(operation: Expr) -> float:
        if operation.op == "call" and operation.value in LIBM:
            return _FUNCTION
        return _DIVISION if operation.op == "fdiv" or operation.value == "sqrt" else _OPERATION

    mixing = sum(node.op == "xor" and bool(node.free) for node in postorder(operands(statement.body)))
    return _ACCESS * len(statement.accesses) + sum(map(one, float_operations(statement))) + mixing * _MIXING


def _ordered_loops(
    scop: Scop, nest: Sequence[Statement], statement: Statement, policy: ReorderPolicy
) -> tuple[list[int], list[int]]:
    """The depths of the statement's sequential loops: those that will launch kernels, and those inside a thread."""
    found = dependences(scop, nest)
    binding = [dependence for dependence in found if not policy.commutes(dependence)]
    ordered = [k for k in range(statement.depth) if not policy.is_parallel(statement, nest, binding, k)]
    outer = [k for position, k in enumerate(ordered) if position == k < statement.depth - 1]
    return outer, ordered[len(outer) :]


def _projected(domain: isl.Set, kept: Sequence[int]) -> isl.Set:
    for depth in reversed(range(domain.dim(isl.dim_type.set))):
        domain = domain if depth in kept else domain.project_out(isl.dim_type.set, depth, 1)
    return domain
