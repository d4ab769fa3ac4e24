"""The cost model of `target="auto"`: how long a region would take in each place, as expressions of its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...abi.chip import Chip
from ...scop.expr import FALSE, TRUE, Expr, Substitution, const, float_value, input_, make, postorder, select
from ...scop.floats import volume
from ...scop.interface import Buffer, Interface
from ...scop.model import Scop
from . import rates
from .estimates import least, less, most, number, times, total
from .generators import MIXED, Drawing

KINDS = ("numba", "cpu", "cuda")
"""In the order of the places in `glue.py`."""
THREADS = input_("polyacc.threads", "double")
MAY_BE_LONG = input_("polyacc.may_be_long", "i1")
"""Whether a run is one of few, so that little is lost by taking the loops that the data ends for long ones.

The CPU target begins those on one thread. The GPU has to win without this benefit of the doubt.
"""

_NOTHING = const(0, "double")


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
    singles: Expr = _NOTHING
    doubles: Expr = _NOTHING
    """A GPU's instructions in float32 and in float64."""

    @staticmethod
    def roughly(scop: Scop, repeats: bool) -> Demand:
        """For a region that cannot be counted: a function of each element."""
        buffers = [array.buffer for array in scop.arrays.values() if array.buffer]
        elements = total(volume(buffer.stored_shape) for buffer in buffers)
        loops = times(elements, rates.FUNCTION)
        return Demand(loops, times(elements, 8), number(0), times(loops, 1 / rates.CPU_GAIN), number(0), repeats)

    def appending(self, columns: Iterable[Buffer]) -> Demand:
        """With these buffers for lists of the host. For all that is known, they are filled."""
        seconds = total(times(volume(each.shape), each.itemsize * rates.UNDO_BYTE) for each in columns)
        return replace(self, handing_over=seconds)

    def drawing(self, drawings: Iterable[Drawing]) -> Demand:
        """With the making of its random numbers, which its model leaves out."""
        loops, tuned, waiting, serial = [self.loops], [self.tuned], [self.waiting], [self.handing_over]
        for each in drawings:
            serial.append(number(rates.LENDING))
            if each.is_stream:
                numbas, ours = (times(volume([each.input("draws")]), seconds) for seconds in rates.DRAWS[each.kind])
                loops.append(numbas)
                (serial if each.kind == MIXED else tuned).append(ours)
                waiting.append(number(rates.GPU_STREAMS))
        return replace(self, loops=total(loops), tuned=total(tuned), waiting=total(waiting), handing_over=total(serial))

    @property
    def _streaming(self) -> Expr:
        return times(total([self.bytes, times(self.blas_bytes, -1)]), rates.HOST_BYTE)

    @property
    def _in_blas(self) -> Expr:
        return make("fdiv", "double", self.blas, THREADS)

    @property
    def on_numba(self) -> Expr:
        if self.threaded is _NOTHING:
            return total([most(self.loops, self._streaming), self._in_blas])
        threads = total([times(THREADS, rates.EVEN_SHARE), 1 - rates.EVEN_SHARE])
        computing = total([self.loops, times(self.threaded, -1), make("fdiv", "double", self.threaded, threads)])
        streams = least(make("fdiv", "double", self.loops, computing), number(rates.STREAMING_THREADS))
        streaming = make("fdiv", "double", self._streaming, streams)
        return total([most(computing, streaming), self._in_blas, times(self.forks, rates.FORK)])

    @property
    def is_serial(self) -> Expr:
        """Whether one thread of a GPU would take longer than to fetch the arrays, and to run numba's loops."""
        return less(total([rates.GPU_WAIT, times(self.copies, 2), self.on_numba]), self.in_order)

    @property
    def outweighs_a_wait(self) -> Expr:
        """Whether numba's loops take longer than a launch whose results the host waits for."""
        return less(number(rates.GPU_WAIT), total([most(self.loops, self._streaming), self.blas]))

    @property
    def on_cpu(self) -> Expr:
        computing = make("fdiv", "double", self.tuned, THREADS)
        streams = least(THREADS, number(rates.STREAMING_THREADS))
        streaming = make("fdiv", "double", self._streaming, streams)
        saving = make("fdiv", "double", self.precaution, streams)
        working = total([most(computing, streaming), times(self._in_blas, rates.BLAS_LEAD)])
        return total([rates.CPU_START, saving, working, self.handing_over])

    @property
    def copies(self) -> Expr:
        return times(self.bytes, rates.BUS_BYTE)

    def kernels(self, chip: Chip) -> Expr:
        work = total([self.loops, self.blas])
        bounds = (
            times(work, 1 / (rates.GPU_GAIN * chip.multiprocessors)),
            times(total([self.singles, times(self.doubles, chip.double_ratio)]), 1 / chip.instruction_rate),
            times(self.bytes, 1 / chip.bandwidth),
        )
        return total([rates.GPU_RUN, self.waiting, self.in_order, self.handing_over, reduce(most, bounds)])

    def transfers(self, interface: Interface) -> Expr:
        """The seconds that a call on host arrays takes around its kernels."""
        return total([rates.TABLE + rates.ARRAY * len(interface.buffers), self.copies])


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
        value = Substitution({**known, THREADS: number(threads), MAY_BE_LONG: TRUE})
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
    listing = [times(total([rates.LIST_START, volume(each.shape[:1])]), rates.LIST_ROW) for each in lists]
    packing = [times(volume(each.stored_shape), each.itemsize * rates.LIST_BYTE) for each in lists]
    seconds = {kind: total([own.on_cpu, *listing]) if kind == "cpu" else own.on_numba for kind in on_host}
    choice = const(KINDS.index(on_host[0]))
    if len(on_host) > 1:
        choice = make("zext", "i64", less(seconds["cpu"], seconds["numba"]))
    if not chip:
        return Costs(seconds, choice)
    alone = total(
        [own.transfers(interface), own.kernels(chip), *(times(each, rates.PACKED_ROWS) for each in listing), *packing]
    )
    on_gpu = FALSE if own.may_end_early else less(alone, reduce(least, seconds.values()))
    seconds["cuda"] = alone
    if group:
        parts = [_seen_from(own, other, {*interface.inputs, THREADS, MAY_BE_LONG}) for other in group]
        runs = [rates.REPEATS if part.repeats else 1 for part in parts]
        here = total(times(least(part.on_numba, part.on_cpu), n) for part, n in zip(parts, runs, strict=True))
        there = total(times(part.kernels(chip), n) for part, n in zip(parts, runs, strict=True))
        copies = reduce(most, (part.transfers(interface) for part in parts))
        on_gpu = FALSE if all(part.may_end_early for part in parts) else less(total([copies, there]), here)
        seconds["cuda"] = total([times(own.transfers(interface), 1 / sum(runs)), own.kernels(chip)])
    on_gpu = Substitution({MAY_BE_LONG: FALSE})(on_gpu) & ~own.is_serial
    return Costs(seconds, select(on_gpu, const(KINDS.index("cuda")), choice), own.is_serial)


def covers(touched: Expr, interface: Interface) -> Expr:
    """Whether so many bytes are a good part of a region's arrays."""
    return less(total(times(volume(each.stored_shape), each.itemsize / 4) for each in interface.buffers), touched)


def _seen_from(own: Demand, other: Demand, known: set[Expr]) -> Demand:
    """A region with inputs that we do not have is taken to be like our own."""
    parts = [part for part in vars(other).values() if isinstance(part, Expr)]
    inputs = {node for node in postorder(parts) if node.op == "input"}
    return other if inputs <= known else replace(own, repeats=other.repeats)
