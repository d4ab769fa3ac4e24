"""Split tiling in time: several steps of a stencil on some rows while they are in the cache, in place.

    for t: for sweep: for row   ->   for t0: for each band of rows: for row: for t in t0 : t0 + T: for sweep: row - lag

The lag grows with each sweep by the distance that it reads across. A band shrinks by the lag at both ends, so that
it needs nothing of its neighbours. A second launch then fills the triangles that are left between the bands.
"""

from __future__ import annotations

from ..abi.binary import Choices
from ..ppcg.analysis.nesting import Nest, points_of
from ..ppcg.analysis.stencil import Stencil, Sweep, by_rows, row_axis
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place
from ..ppcg.plan.nodes import Let, Pause, Step, rolled, when
from ..scop.affine import host_index
from ..scop.expr import BYTES, ZERO, Expr, const, index, maximum, minimum, power_of_two, product, select, total
from ..scop.floats import Double, volume
from ..scop.model import arrays_of
from .loops import Loops
from .processor import Processor
from .tasks import MOST_DOUBLINGS, TASK, WORTH_THREADS, Limits, cost_of, log2, make_kernel, place_private

_NEAR_BYTES, _FAR_BYTES = 384 << 10, 6 << 20
"""What a thread may count on keeping in the second-level cache, and in the third."""
_CHUNK_BYTES = 16 << 10
_MOST_STEPS, _WORTH_NEAR, _MOST_FAR_STEPS = 64, 4, 8
_FIRST_STEP, _FILLING = host_index(90), host_index(91)
_UPPER, _LOWER, _FRONT = index("y0"), index("y1"), index("y2")


def map_time_tiles(launch: Launch, processor: Processor) -> tuple[list[Step], list[Nest]] | None:
    if not launch.space.settings.time_tiles or not (stencil := by_rows(launch.space.scop, launch.body)):
        return None
    tiler = _TimeTiler(launch, processor, stencil)
    return tiler.steps(), [*tiler.loops.shared_out]


class _TimeTiler:
    def __init__(self, launch: Launch, processor: Processor, stencil: Stencil) -> None:
        (loop,) = launch.body.parts
        assert isinstance(loop, Nest)
        self._launch, self._space, self._loop, self._sweeps = launch, launch.space, loop, stencil.sweeps
        self.loops = Loops(launch, processor)
        self._lags = stencil.lags
        self._slope = max(self._lags[-1], 1)
        self._time, self._inside = loop.range(launch.scanner)
        self._rows = self._all_rows()
        self._height = maximum(self._rows.stop - self._rows.start, 1)
        self._bands = self._count_bands(processor)
        self._depth, self._chunk = self._tile()

    def _fixed_row(self, sweep: Sweep) -> Expr:
        store = sweep.stores[0]
        return store.effect.subscripts[row_axis(self._space.scop.arrays[store.array])]

    def _all_rows(self) -> Limits:
        """From the first that any sweep writes to the last."""
        first, stop = const(2**60), const(-(2**60))
        for sweep in self._sweeps:
            if isinstance(sweep.part, Nest) and sweep.lead is not None:
                span = self._launch.span(sweep.part)
                runs, own = span.guard, Limits(span.start + sweep.lead, span.stop + sweep.lead)
            else:
                row = self._fixed_row(sweep)
                runs, own = self._launch.scanner.guard(points_of([sweep.part]))[0], Limits(row, row + 1)
            first, stop = select(runs, minimum(first, own.start), first), select(runs, maximum(stop, own.stop), stop)
        return Limits(first, stop)

    def _count_bands(self, processor: Processor) -> Expr:
        """Twice as many bands are half as high and take half the steps, which leaves a task a quarter of the work."""
        step = Double(cost_of(self._launch, self._loop.parts, self._inside))
        room = self._height // (2 * self._slope)
        worthwhile = power_of_two(log2((step * Double(volume([room])) / WORTH_THREADS).node, 2 * MOST_DOUBLINGS) // 2)
        most = minimum(minimum(room, worthwhile), 2 * processor.cores)
        work = step * Double(volume([minimum(self._time.extent, _MOST_FAR_STEPS)]))
        return select(Double.of(2 * WORTH_THREADS) < work, maximum(most, 1), 1)

    def _tile(self) -> tuple[Expr, Expr]:
        """The time steps of a tile, and the rows that a sweep does at a time."""
        scop, settings = self._space.scop, self._space.settings
        names = arrays_of(member.statement for member in self._launch.members)
        arrays = [scop.arrays[name] for name in names if scop.arrays[name].scope <= 1]
        size = total(product(array.extents) * BYTES[array.type] for array in arrays)
        row = maximum(size // self._height, 1)
        near, far = ((const(room) // row - 2) // self._slope for room in (_NEAR_BYTES, _FAR_BYTES))
        fits = size <= _NEAR_BYTES
        depth = select(near >= _WORTH_NEAR, minimum(near, _MOST_STEPS), minimum(maximum(far, 1), _MOST_FAR_STEPS))
        depth = const(settings.time_steps) if settings.time_steps else select(fits, _MOST_STEPS, depth)
        depth = select(self._bands > 1, minimum(depth, self._height // self._bands // (2 * self._slope)), depth)
        chunk = select(fits, self._height + _MOST_STEPS * self._slope, maximum(const(_CHUNK_BYTES) // row, 1))
        return depth, const(settings.cta_m) if settings.cta_m else chunk

    def steps(self) -> list[Step]:
        space, time, rows, bands = self._space, self._time, self._rows, self._bands
        place_private(space)
        for name in space.private:
            if space.scop.arrays[name].scope <= 1:
                space.put_in_slabs(name)

        def edge(band: Expr) -> Expr:
            return rows.start + self._height * band // bands

        last = minimum(_FIRST_STEP + self._depth, time.stop)
        filling, deepest = _FILLING.equals(1), (last - _FIRST_STEP) * self._slope
        upper = select(TASK.equals(0), rows.start - deepest, edge(TASK))
        lower = select(TASK.equals(bands - 1), rows.stop + deepest, edge(TASK + 1))
        ends = [
            Let(_UPPER, select(filling, edge(TASK + 1), upper)),
            Let(_LOWER, select(filling, edge(TASK + 1), lower)),
        ]
        sweeps = [step for sweep, lag in zip(self._sweeps, self._lags, strict=True) for step in self._sweep(sweep, lag)]
        steps = rolled(time.index, _FIRST_STEP, last, sweeps)
        front = Limits(_UPPER, _LOWER + select(filling, deepest * 2, 0))
        front = front.within(Limits(rows.start, rows.stop + deepest))
        body: list[Step] = [*ends, rolled(_FRONT, front.start, front.stop, [steps], self._chunk)]

        summary = ["bands of rows shared among threads", "several time steps at a time", *self.loops.remarks]
        rows_given = {"cta_m": space.settings.cta_m} if space.settings.cta_m else {}
        choices: Choices = {"time_steps": self._depth, "time_tiles": True, **rows_given}
        kernel = make_kernel(self._launch, summary, bands - _FILLING, body, choices)
        phases = rolled(_FILLING, 0, minimum(bands, 2), [kernel])
        return when(time.guard, [rolled(_FIRST_STEP, time.start, time.stop, [Pause(), phases], self._depth)])

    def _sweep(self, sweep: Sweep, own_lag: int) -> list[Step]:
        lag = (self._time.index - _FIRST_STEP) * self._slope + own_lag
        inwards = select(_FILLING.equals(1), ZERO - lag, lag)
        rows = Limits(_UPPER + inwards, _LOWER - inwards).within(Limits(_FRONT - lag, _FRONT + self._chunk - lag))
        place = Place(self._space, self._inside)
        if sweep.lead is None:
            row = self._fixed_row(sweep)
            return when((rows.start <= row) & (row < rows.stop), self.loops.parts([sweep.part], place))
        assert isinstance(sweep.part, Nest)
        return self.loops.nest(sweep.part, place, Limits(rows.start - sweep.lead, rows.stop - sweep.lead))
