"""The cost model of `target="auto"`: how long a region would take in each place, as expressions of its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...abi.chip import Chip
from ...scop.expr import FALSE, TRUE, Expr, Substitution, as_number, const, float_value, input_, postorder, select
from ...scop.floats import Double, volume
from ...scop.interface import Buffer, Interface
from ...scop.model import Scop
from . import rates
from .generators import MIXED, Drawing
from .offsets import read_spans, span_of, unread

KINDS = ("numba", "cpu", "cuda")
"""In the order of the places in `glue.py`."""
THREADS = input_("polyacc.threads", "double")
MAY_BE_LONG = input_("polyacc.may_be_long", "i1")
"""Whether a run is one of few, so that little is lost by taking the loops that the data ends for long ones.

The CPU target begins those on one thread. The GPU has to win without this benefit of the doubt.
"""

_NOTHING, _THREADS = Double.of(0), Double(THREADS)


@dataclass(frozen=True)
class Demand:
    """What one run of a region asks for."""

    loops: Double
    """Seconds in numba's loops, if memory kept up with them."""
    bytes: Double
    """Those that are touched, and once more those that are written."""
    waiting: Double
    """Seconds that a GPU spends on launches."""
    tuned: Double
    """The seconds of `loops` on one thread of the CPU target."""
    precaution: Double
    """The seconds that one thread of it takes first, to check for traps or to save what a trap would spoil."""
    repeats: bool
    blas: Double = _NOTHING
    """The seconds, on one thread, of the large products that numba hands to BLAS. They are not among the `loops`."""
    blas_bytes: Double = _NOTHING
    """Those of `bytes` that only these products touch."""
    may_end_early: bool = False
    """Whether the figures are only bounds, since a search may end at its first element."""
    starts: int = 1
    """How often the CPU target has to make up for its start. A convergence loop may end after any one step."""
    handing_over: Double = _NOTHING
    """The seconds in which one thread then copies into a list what has been appended, or moves a generator on."""
    in_order: Double = _NOTHING
    """Seconds that one thread of a GPU spends on steps that have to follow one another."""
    threaded: Double = _NOTHING
    """The seconds of `loops` that numba shares among its own threads."""
    forks: Double = _NOTHING
    """How often it starts those."""
    singles: Double = _NOTHING
    doubles: Double = _NOTHING
    """A GPU's instructions in float32 and in float64."""

    @staticmethod
    def roughly(scop: Scop, repeats: bool) -> Demand:
        """For a region that cannot be counted: a function of each element."""
        elements = Double.sum(_elements(array.buffer) for array in scop.arrays.values() if array.buffer)
        loops = elements * rates.ARITHMETIC.function
        return Demand(loops, elements * 8, _NOTHING, loops / rates.CPU_GAIN, _NOTHING, repeats)

    def appending(self, columns: Iterable[Buffer]) -> Demand:
        """With these buffers for lists of the host. For all that is known, they are filled."""
        return replace(self, handing_over=Double.sum(map(size_of, columns)) * rates.UNDO_BYTE)

    def drawing(self, drawings: Iterable[Drawing]) -> Demand:
        """With the making of its random numbers, which its model leaves out."""
        loops, tuned, waiting, serial = self.loops, self.tuned, self.waiting, self.handing_over
        for each in drawings:
            serial += rates.LENDING
            if each.is_stream:
                numbas, ours = (Double(volume([each.input("draws")])) * seconds for seconds in rates.DRAWS[each.kind])
                loops, waiting = loops + numbas, waiting + rates.GPU_STREAMS
                serial, tuned = (serial + ours, tuned) if each.kind == MIXED else (serial, tuned + ours)
        return replace(self, loops=loops, tuned=tuned, waiting=waiting, handing_over=serial)

    @property
    def _streaming(self) -> Double:
        return (self.bytes - self.blas_bytes) * rates.HOST_BYTE

    @property
    def on_numba(self) -> Double:
        if self.threaded == _NOTHING:
            return self.loops.at_least(self._streaming) + self.blas / _THREADS
        threads = (_THREADS - 1) * rates.EVEN_SHARE + 1
        computing = self.loops - self.threaded + self.threaded / threads
        streams = (self.loops / computing).at_most(rates.STREAMING_THREADS)
        return computing.at_least(self._streaming / streams) + self.blas / _THREADS + self.forks * rates.FORK

    @property
    def is_serial(self) -> Expr:
        """Whether one thread of a GPU would take longer than to fetch the arrays, and to run numba's loops."""
        return self.copies * 2 + self.on_numba + rates.GPU_WAIT < self.in_order

    @property
    def outweighs_a_wait(self) -> Expr:
        """Whether numba's loops take longer than a launch whose results the host waits for."""
        return Double.of(rates.GPU_WAIT) < self.loops.at_least(self._streaming) + self.blas

    @property
    def on_cpu(self) -> Double:
        streams = _THREADS.at_most(rates.STREAMING_THREADS)
        working = (self.tuned / _THREADS).at_least(self._streaming / streams) + self.blas / _THREADS * rates.BLAS_LEAD
        starting = _THREADS * rates.WAKING + rates.CPU_START * self.starts
        return self.precaution / streams + working + self.handing_over + starting

    @property
    def copies(self) -> Double:
        return self.bytes * rates.BUS_BYTE

    def kernels(self, chip: Chip) -> Double:
        bounds = (
            (self.loops + self.blas) / (rates.GPU_GAIN * chip.multiprocessors),
            (self.singles + self.doubles * chip.double_ratio) / chip.instruction_rate,
            self.bytes / chip.bandwidth,
        )
        return self.waiting + self.in_order + self.handing_over + reduce(Double.at_least, bounds) + rates.GPU_RUN

    def transfers(self, interface: Interface) -> Double:
        """The seconds that a call on host arrays takes around its kernels."""
        copies = Double(unread(interface)(self.copies.node))  # all the elements go, however few the rows have
        return copies + (rates.TABLE + rates.ARRAY * len(interface.buffers))


@dataclass(frozen=True)
class Costs:
    seconds: Mapping[str, Expr]
    """For those of `KINDS` that could run the region."""
    choice: Expr
    """A position in `KINDS`."""
    is_serial: Expr = FALSE
    """When the host runs it even if its arrays are on the GPU."""

    def at(self, interface: Interface, known: Mapping[Expr, Expr], threads: int) -> tuple[str | None, dict[str, float]]:
        """The choice and the estimates, as far as the `known` inputs decide them."""
        spans = read_spans(interface, [self.choice, *self.seconds.values()], known)
        value = Substitution({**known, **spans, THREADS: const(threads, "double"), MAY_BE_LONG: TRUE})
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
    listing = Double.sum((Double(volume(each.shape[:1])) + rates.LIST_START) * rates.LIST_ROW for each in lists)
    seconds = {kind: own.on_cpu + listing if kind == "cpu" else own.on_numba for kind in on_host}
    choice = as_number(seconds["cpu"] < seconds["numba"]) if len(on_host) > 1 else const(KINDS.index(on_host[0]))
    if not chip:
        return Costs({kind: each.node for kind, each in seconds.items()}, choice)
    packing = listing * rates.PACKED_ROWS + Double.sum(map(size_of, lists)) * rates.LIST_BYTE
    alone = own.transfers(interface) + own.kernels(chip) + packing
    on_gpu = FALSE if own.may_end_early else alone < reduce(Double.at_most, seconds.values())
    seconds["cuda"] = alone
    if group:
        known = {*interface.inputs, *map(span_of, interface.buffers), THREADS, MAY_BE_LONG}
        parts = [_seen_from(own, other, known) for other in group]
        runs = [rates.REPEATS if part.repeats else 1 for part in parts]
        here = Double.sum(part.on_numba.at_most(part.on_cpu) * n for part, n in zip(parts, runs, strict=True))
        there = Double.sum(part.kernels(chip) * n for part, n in zip(parts, runs, strict=True))
        copies = reduce(Double.at_least, (part.transfers(interface) for part in parts))
        on_gpu = FALSE if all(part.may_end_early for part in parts) else copies + there < here
        seconds["cuda"] = own.transfers(interface) / sum(runs) + own.kernels(chip)
    is_serial = unread(interface)(own.is_serial)
    on_gpu = Substitution({MAY_BE_LONG: FALSE})(on_gpu) & ~is_serial
    choice = select(on_gpu, const(KINDS.index("cuda")), choice)
    return Costs({kind: each.node for kind, each in seconds.items()}, choice, is_serial)


def _elements(buffer: Buffer) -> Double:
    return Double(volume(buffer.stored_shape))


def size_of(buffer: Buffer) -> Double:
    """In bytes."""
    return _elements(buffer) * buffer.itemsize


def covers(touched: Double, interface: Interface) -> Expr:
    """Whether so many bytes are a good part of a region's arrays."""
    return Double.sum(map(size_of, interface.buffers)) / 4 < touched


def _seen_from(own: Demand, other: Demand, known: set[Expr]) -> Demand:
    """A region with inputs that we do not have is taken to be like our own."""
    parts = [part.node for part in vars(other).values() if isinstance(part, Double)]
    inputs = {node for node in postorder(parts) if node.op == "input"}
    return other if inputs <= known else replace(own, repeats=other.repeats)
