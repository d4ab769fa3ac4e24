"""What a Dask task does. None changes its inputs, as a task is run again after a worker dies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..runtime.views import packed_strides
from .kernels import Packed
from .running import Launch, Where, launch_all

Array = NDArray[Any]
Slices = tuple[Any, ...]
UNRANKED = np.iinfo(np.int64).min
"""The rank of a selection that has selected nothing."""


class Piece(NamedTuple):
    source: int
    """Which of the task's inputs has it."""
    slot: int | None
    """Which of that input's arrays, if it has several."""
    taken: Slices
    put: Slices

    def of(self, inputs: Sequence[Any]) -> Array:
        return _part(inputs[self.source], self.slot, self.taken)


def _part(value: Any, slot: int | None, taken: Slices) -> Array:
    array: Array = np.asarray(value if slot is None else value[slot])[(*taken, ...)]
    if array.shape != tuple(each.stop - each.start for each in taken):
        raise ValueError("a chunk of a Dask array does not have the shape that its `chunks` state")
    return array


class Window(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    fill: bytes = b""
    """The element that is wherever no piece is. By default it is zero."""

    def gathered(self, inputs: Sequence[Any], is_written: bool) -> Array:
        parts = [piece.of(inputs) for piece in self.pieces]
        if not is_written and len(parts) == 1 and parts[0].shape == self.shape:
            return np.require(parts[0], self.dtype, ["C", "A"])
        is_covered = sum(part.size for part in parts) == np.prod(self.shape)
        array = (np.empty if is_covered or self.fill else np.zeros)(self.shape, self.dtype)
        if self.fill:
            array[...] = np.frombuffer(self.fill, self.dtype)[0]
        for piece, part in zip(self.pieces, parts, strict=True):
            array[piece.put] = part
        return array


class Invocation(NamedTuple):
    """One step, as all its tasks see it."""

    kernel: Packed
    axes: int
    windows: tuple[int, ...]
    times: tuple[int, ...]
    fixed: tuple[int, ...]


class Job(NamedTuple):
    where: Where
    calls: tuple[Invocation, ...]
    tiles: bytes
    """In words, for each call: whether it has iterations here, and the starts and the stops of its axes."""
    windows: tuple[Window, ...]
    origins: tuple[tuple[int, ...], ...]
    written: frozenset[int]
    results: tuple[tuple[int, Slices], ...]


def run(job: Job, *inputs: Any) -> tuple[Array, ...]:
    arrays = [window.gathered(inputs, k in job.written) for k, window in enumerate(job.windows)]
    words, layouts, launches = iter(np.frombuffer(job.tiles, np.int64).tolist()), list(map(_layout, arrays)), []
    for call in job.calls:
        is_present, *tile = islice(words, 1 + 2 * call.axes)
        if is_present:
            origins = (start for k in call.windows for start in job.origins[k])
            buffers = (word for k in call.windows for word in layouts[k])
            frame = np.array([*call.times, *tile, *origins, *call.fixed, *buffers, 0], np.int64)
            launches.append(Launch(call.kernel, frame))
    launch_all(launches, job.where)
    return tuple(_compact(arrays[k], slices) for k, slices in job.results)


def _layout(array: Array) -> list[int]:
    """NumPy's stride of an axis of length 1 may be anything."""
    return [array.ctypes.data, 0, *array.shape, *packed_strides(array.shape, array.itemsize)]


def _compact(array: Array, slices: Slices) -> Array:
    """A view would keep the halo alive."""
    part = array[(*slices, ...)]
    return array if part.shape == array.shape else part.copy()


def cut(parts: Sequence[tuple[int | None, Slices]], value: Any) -> tuple[Array, ...]:
    """Runs where a chunk is, so that only its edge travels."""
    return tuple(_part(value, slot, taken).copy() for slot, taken in parts)


def assemble(window: Window, dtype: np.dtype[Any], *inputs: Any) -> Any:
    """A chunk of a result."""
    array = window.gathered(inputs, is_written=False).view(dtype)
    return array if array.ndim else array[()]


def patch(old: Window, changes: Sequence[Piece], *inputs: Any) -> Array:
    """The boxes of several tiles may overlap. Only one tile writes each element, and the others have its old bits."""
    array = old.gathered(inputs, is_written=True)
    before = array.copy() if len(changes) > 1 else None
    for piece in changes:
        part, place = piece.of(inputs), (*piece.put, ...)
        changed = True if before is None else (_bits(part) != _bits(before[place])).any(axis=-1)
        np.copyto(array[place], part, where=changed)
    return array


def _bits(array: Array) -> Array:
    return array[..., None].view(f"u{min(array.itemsize, 8)}")


_OPERATORS: dict[str, Callable[[Array, Array], Any]] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("mul", "fmul"), np.multiply),
    **dict.fromkeys(("smin", "umin"), np.minimum),
    **dict.fromkeys(("smax", "umax"), np.maximum),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Combiner(NamedTuple):
    """How two partial results of one reduction become one."""

    op: str
    slots: tuple[int, ...]
    """Of its arrays. Those of a selection are the best value, what goes with it, and the ranks."""
    numbers: str
    """The dtype that the operation sees: the parts of a complex number, or integers with or without a sign."""
    outcomes: tuple[bool, ...] = ()
    """See `Reduction.outcomes`."""

    def apply(self, first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
        a, b = (np.asarray(each[self.slots[0]])[..., None].view(self.numbers) for each in (first, second))
        if self.op != "select":
            with np.errstate(all="ignore"):
                return [_OPERATORS[self.op](a, b).view(first[self.slots[0]].dtype)[..., 0]]
        a, b, rank_a, rank_b = a[..., 0], b[..., 0], first[self.slots[-1]], second[self.slots[-1]]
        takes_b = np.where(rank_b > rank_a, self._wins(b, a), ~self._wins(a, b))
        takes_b = (rank_b != UNRANKED) & (takes_b | (rank_a == UNRANKED))
        return [np.where(takes_b, second[slot], first[slot]) for slot in self.slots]

    def _wins(self, later: Array, earlier: Array) -> Array:
        later_nan, earlier_nan = later != later, earlier != earlier
        cases = [later < earlier, later == earlier, later > earlier, later_nan & ~earlier_nan, earlier_nan & ~later_nan]
        return np.select(cases, self.outcomes[:-1], self.outcomes[-1])


def combine(combiners: Sequence[Combiner], first: Sequence[Array], *others: Sequence[Array]) -> tuple[Array, ...]:
    total = list(first)
    for other in others:
        for combiner in combiners:
            for slot, array in zip(combiner.slots, combiner.apply(total, other), strict=True):
                total[slot] = array
    return tuple(total)


def accumulate(combiner: Combiner, old: Window, contributions: Sequence[Piece], *inputs: Any) -> Array:
    """A block, combined with the partial results of some of its parts."""
    array = old.gathered(inputs, is_written=True)
    for piece in contributions:
        place = (*piece.put, ...)
        (array[place],) = combiner.apply([array[place]], [piece.of(inputs)])
    return array


def nothing(*inputs: Any) -> None:
    """Only waits."""


def first(count: int, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """The partial results of a tile, without the chunks that it has made too."""
    return arrays[:count]
