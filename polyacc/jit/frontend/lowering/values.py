"""Arrays while a region is being lowered: views of storage, and expressions not yet evaluated."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numba.core import cgutils, types

from .markers import Int, Markers, Storage

TEMPORARY = "temporary"

Typed = tuple[Any, Any]
"""A value and its numba type. A tuple that is built here is a Python tuple of its items' values."""
Locate = Callable[[Sequence[Int]], Sequence[Int]]


@dataclass(frozen=True)
class Slice:
    start: Int | None
    stop: Int | None
    step: Int | None

    @property
    def is_whole(self) -> bool:
        return self.start is self.stop is self.step is None

    def _single(self) -> int | None:
        """`k`, if this is `k : k + 1` with both written out."""
        first, stop = (end.constant if end else None for end in (self.start, self.stop))
        return first if first is not None and first >= 0 and stop == first + 1 and not self.step else None

    def clip(self, extent: Int, name: str) -> tuple[Int, Int, Int]:
        """The first position, the step and the number of positions, on an axis of `name`."""
        markers = extent.markers
        if self.is_whole:
            return markers.int(0), markers.int(1), extent
        if (first := self._single()) is not None:  # so that `x[:, 0:1]` is known to be broadcast
            markers.decline_if(extent <= first, f"a slice lies past the end of `{name}`")
            return markers.int(first), markers.int(1), markers.int(1)
        step = self.step or markers.int(1)
        markers.trap_if(step.equals(0))
        forwards = (step > 0).usually(f"a slice of `{name}` runs backwards")
        low, high = forwards.choose(0, -1), forwards.choose(extent, extent - 1)

        def bound(value: Int | None, default: Int) -> Int:
            if value is None:
                return default
            value = (value >= 0).usually(f"a slice of `{name}` counts from the end").choose(value, value + extent)
            value = (value >= low).usually(f"a slice starts before `{name}` does").choose(value, low)
            return (value <= high).usually(f"a slice runs past the end of `{name}`").choose(value, high)

        start, stop = bound(self.start, forwards.choose(low, high)), bound(self.stop, forwards.choose(high, low))
        distance, stride = forwards.choose(stop - start, start - stop), forwards.choose(step, step * -1)
        distance = (distance >= 0).usually(f"a slice of `{name}` ends before it starts").choose(distance, 0)
        return start, step, distance if stride.constant == 1 else (distance + stride - 1) // stride


class Elements(ABC):
    """Anything that numba types as an array."""

    markers: Markers
    dtype: Any
    shape: tuple[Int, ...]

    @property
    @abstractmethod
    def sources(self) -> frozenset[str]:
        """The names of the arrays that reading an element touches."""

    @abstractmethod
    def crossings(self, target: View) -> frozenset[str]:
        """The sources that would carry a dependence between positions if they were the array of `target`."""

    @abstractmethod
    def read(self, position: Sequence[Int]) -> Any: ...

    @abstractmethod
    def view(self, name: str = TEMPORARY) -> View:
        """The elements in memory, evaluated now if they were not yet."""

    @property
    @abstractmethod
    def stored(self) -> View | None:
        """The elements in memory, if they are there already."""

    @abstractmethod
    def remapped(self, shape: Sequence[Int], locate: Locate) -> Elements:
        """The same elements in another shape and the same order. `locate` gives the old position of each."""

    @property
    def size(self) -> Int:
        return volume(self.markers, self.shape)

    def require_shape(self, shape: Sequence[Int]) -> None:
        for extent, other in zip(self.shape, shape, strict=True):
            self.markers.trap_if(~extent.equals(other))

    def copy(self, name: str, layout: str = "C") -> View:
        copy = View.allocate(self.markers, name, self.dtype, self.shape, layout)
        copy.assign(self)
        return copy


@dataclass(frozen=True)
class Axis:
    extent: Int
    of: int | None
    """The axis of the storage that this one moves along. One that `None` inserted has none."""
    step: Int
    whole: bool = False
    """Whether it is known to be all of that axis, forwards."""


@dataclass(frozen=True, eq=False)
class View(Elements):
    markers: Markers
    storage: Storage
    origin: tuple[Int, ...]
    axes: tuple[Axis, ...]
    part: int | None = None
    """0 for the real parts of complex elements, and 1 for the imaginary ones."""
    locate: Locate | None = None
    """Once axes are merged, `origin` and `axes` refer to the merged array, and this leads on to the storage."""
    wraps: bool = True
    """Whether a subscript may be negative. Those of polyacc's own routines are not."""

    @staticmethod
    def whole(markers: Markers, storage: Storage, shape: Sequence[Int]) -> View:
        axes = tuple(Axis(extent, k, markers.int(1), whole=True) for k, extent in enumerate(shape))
        return View(markers, storage, (markers.int(0),) * len(shape), axes)

    @staticmethod
    def allocate(markers: Markers, name: str, dtype: Any, shape: Sequence[Int], layout: str = "C") -> View:
        if layout == "F":
            return View.allocate(markers, name, dtype, shape[::-1]).transposed()
        return View.whole(markers, markers.allocate(name, dtype, shape), shape)

    @property
    def name(self) -> str:
        return self.storage.buffer.name

    @property
    def dtype(self) -> Any:
        return self.storage.dtype if self.part is None else self.storage.dtype.underlying_float

    @property
    def shape(self) -> tuple[Int, ...]:  # type: ignore[override]
        return tuple(axis.extent for axis in self.axes)

    @property
    def sources(self) -> frozenset[str]:
        return frozenset([self.name])

    def crossings(self, target: View) -> frozenset[str]:
        """Two views that run over the same whole axes are either the same or disjoint."""
        aligned = len(self.axes) == len(target.axes) and all(
            mine.whole and theirs.whole and mine.of == theirs.of
            for mine, theirs in zip(self.axes, target.axes, strict=True)
        )
        return frozenset() if aligned and self.locate is target.locate else self.sources

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its storage, with the axes in their order."""
        along = [axis.of if axis.whole else None for axis in self.axes]
        return self.part is None and not self.locate and along == list(range(len(self.origin)))

    @property
    def is_row_major(self) -> bool:
        """Whether the order of the positions is known to be the order of their addresses."""
        along = [axis.of for axis in self.axes if axis.of is not None]
        layout = "C" if self.locate and not self.storage.buffer.rows else self.storage.buffer.layout
        forwards = all((axis.step.constant or 0) > 0 for axis in self.axes)
        return layout != "A" and forwards and along == sorted(along, reverse=layout == "F")

    def view(self, name: str = TEMPORARY) -> View:
        return self

    @property
    def stored(self) -> View:
        return self

    def remapped(self, shape: Sequence[Int], locate: Locate) -> View:
        whole = View.whole(self.markers, self.storage, shape)
        return replace(whole, part=self.part, locate=lambda position: self.subscripts(locate(position)))

    def transposed(self) -> View:
        return replace(self, axes=self.axes[::-1])

    def _moved(self, axes: Sequence[Axis], position: Sequence[Int]) -> tuple[Int, ...]:
        origin = list(self.origin)
        for axis, offset in zip(axes, position, strict=True):
            if axis.of is not None:
                origin[axis.of] += offset * axis.step
        return tuple(origin)

    def subscripts(self, position: Sequence[Int]) -> Sequence[Int]:
        moved = self._moved(self.axes, position)
        return self.locate(moved) if self.locate else moved

    def read(self, position: Sequence[Int]) -> Any:
        value = self.markers.load(self.storage, self.subscripts(position))
        return value if self.part is None else self.markers.builder.extract_value(value, self.part)

    def write(self, position: Sequence[Int], value: Any) -> None:
        if self.part is not None:
            value = cgutils.make_anonymous_struct(self.markers.builder, [value, value])
        self.markers.store(self.storage, self.subscripts(position), value, self.part)

    def row(self, position: Int) -> View:
        """`self[position]`, for a position that is known to be in range."""
        return replace(self, origin=self._moved(self.axes[:1], [position]), axes=self.axes[1:])

    def subscript(self, items: Sequence[Any], check_bounds: bool) -> View:
        """Basic indexing by integers, slices, `None` and `...`. A negative integer wraps at every level."""
        used = sum(isinstance(item, Int | Slice) for item in items)
        remaining, axes, moved, offsets = list(self.axes), [], [], []
        for item in items:
            if item is None:
                axes.append(Axis(self.markers.int(1), None, self.markers.int(1)))
            elif item is Ellipsis:
                axes += [remaining.pop(0) for _ in range(len(self.axes) - used)]
            else:
                moved.append(axis := remaining.pop(0))
                if isinstance(item, Slice):
                    start, step, extent = item.clip(axis.extent, self.name)
                    axes.append(axis if item.is_whole else Axis(extent, axis.of, axis.step * step))
                    item = start
                else:
                    if self.wraps:
                        from_start = (item >= 0).usually(f"a subscript of `{self.name}` is negative")
                        item = from_start.choose(item, item + axis.extent)
                    if check_bounds:
                        self.markers.trap_if((item < 0) | (item >= axis.extent))
                offsets.append(item)
        return replace(self, origin=self._moved(moved, offsets), axes=(*axes, *remaining))

    def apart_from(self, source: Elements) -> Elements:
        """`source`, or a copy of it if writing this view element by element would change what is still to be read."""
        crossings = source.crossings(self)
        if self.name in crossings:
            return source.copy(TEMPORARY)
        self.markers.distinct.update(frozenset([self.name, other]) for other in crossings)
        return source

    def assign(self, source: Elements) -> None:
        """`self[...] = source`, as if all of `source` were read before anything is written."""
        source = broadcast_to(self.apart_from(source), self.shape)
        with self.markers.nest(self.shape) as position:
            value = source.read(position)
            self.write(position, self.markers.context.cast(self.markers.builder, value, source.dtype, self.dtype))


class Lazy(Elements):
    """An array expression, whose elements are computed in the loops that use them.

    If it is `pointwise`, each element reads the operands only at its own position.
    """

    def __init__(
        self,
        markers: Markers,
        dtype: Any,
        shape: Sequence[Int],
        element: Callable[[Sequence[Int]], Any],
        operands: Sequence[Elements] = (),
        pointwise: bool = False,
    ) -> None:
        self.markers = markers
        self.layout = ""
        """That of the first variable that gets it."""
        self._pointwise_in = operands if pointwise else None
        self._stored: View | None = None
        self.dtype, self.shape, self._element = dtype, tuple(shape), element
        self._writes = {name: markers.writes[name] for operand in operands for name in operand.sources}
        self._all_writes = markers.writes.copy()

    @property
    def sources(self) -> frozenset[str]:
        return self._stored.sources if self._stored else frozenset(self._writes)

    def crossings(self, target: View) -> frozenset[str]:
        if self._stored or self._pointwise_in is None:
            return self.sources
        return frozenset().union(*(operand.crossings(target) for operand in self._pointwise_in))

    def read(self, position: Sequence[Int]) -> Any:
        if self._stored:
            return self._stored.read(position)
        self._require_unchanged()
        with self.markers.any_order():
            return self._element(position)

    def _require_unchanged(self) -> None:
        for changed in self.markers.writes - self._all_writes:
            if changed in self._writes:
                raise self.markers.unsupported(f"`{changed}` changes before an expression over it is used")
            self.markers.distinct.update(frozenset([changed, name]) for name in self._writes)

    @property
    def stored(self) -> View | None:
        return self._stored

    def remapped(self, shape: Sequence[Int], locate: Locate) -> Elements:
        if self._stored:
            return self._stored.remapped(shape, locate)
        return Lazy(self.markers, self.dtype, shape, lambda position: self.read(locate(position)), [self])

    def view(self, name: str = TEMPORARY) -> View:
        """Always the same one, since `a = b = np.zeros(n)` makes one array."""
        self._stored = self._stored or self.copy(name, self.layout)
        return self._stored


class Awaited(Lazy):
    """An array that is dear to make, and that only a subscript uses, as in `np.argsort(x)[:k]`.

    `part` gives the value of that subscript, or None if it needs the `whole`.
    """

    def __init__(self, source: Elements, dtype: Any, whole: Callable[[], View], part: Callable[[Typed], Any]) -> None:
        super().__init__(source.markers, dtype, source.shape, source.read, [source])
        self._whole, self._part = whole, part

    def part(self, index: Typed) -> Any:
        self._require_unchanged()
        return None if self._stored else self._part(index)

    def view(self, name: str = TEMPORARY) -> View:
        if not self._stored:
            self._require_unchanged()
            self._stored = self._whole()
        return self._stored


@dataclass(frozen=True, eq=False)
class Flat:
    """`array.flat`."""

    array: View
    is_named: bool = False
    """If so it can only be subscripted, since a loop would leave it part of the way through."""

    def position(self, index: Int) -> list[Int]:
        """numba does not wrap a negative index here."""
        self.array.markers.trap_if((index < 0) | (index >= self.array.size))
        return position_at(index, self.array.shape)


@dataclass(frozen=True, eq=False)
class Listed:
    """The plain items of a tuple, or of a list that is written out and never changed."""

    markers: Markers
    dtype: Any
    values: Sequence[Any]

    def pick(self, index: Int) -> Any:
        chosen = self.values[-1]
        for k, other in enumerate(self.values[:-1]):
            chosen = self.markers.builder.select(index.equals(k).value, other, chosen)
        return chosen

    def item(self, index: Int) -> Any:
        count = len(self.values)
        self.markers.trap_if((index < -count) | (index >= count))
        return self.pick((index < 0).choose(index + count, index))


@dataclass(frozen=True, eq=False)
class Maybe:
    """A number, an array or a tuple that may be None."""

    is_present: Int
    value: Any
    """None if it is known to be absent."""


@dataclass(frozen=True, eq=False)
class Method:
    """`receiver.name`, before it is called."""

    name: str
    receiver: Typed


def together(items: Sequence[Typed]) -> Typed:
    return tuple(value for value, _ in items), types.Tuple([type for _, type in items])


def flat_position(position: Sequence[Int], shape: Sequence[Int]) -> Int:
    """How many elements come before `position` in row-major order."""
    flat = position[0]
    for extent, offset in zip(shape[1:], position[1:], strict=True):
        flat = flat * extent + offset
    return flat


def position_at(flat: Int, shape: Sequence[Int]) -> list[Int]:
    """The inverse of `flat_position`, with no division for an axis of length 1."""
    position = [flat.markers.int(0)] * len(shape)
    moving = [k for k, extent in enumerate(shape) if extent.constant != 1]
    for k in moving[:0:-1]:
        position[k], flat = flat % shape[k], flat // shape[k]
    for k in moving[:1]:
        position[k] = flat
    return position


def volume(markers: Markers, shape: Sequence[Int]) -> Int:
    size = markers.int(1)
    for extent in shape:
        size *= extent
    return size


def constant(markers: Markers, dtype: Any, value: Any, shape: Sequence[Int] = ()) -> Lazy:
    return Lazy(markers, dtype, shape, lambda _: value)


def broadcast_shape(operands: Sequence[Elements]) -> list[Int]:
    shape: list[Int] = []
    for operand in sorted(operands, key=lambda operand: -len(operand.shape)):
        shape = shape or list(operand.shape)
        for k, extent in enumerate(operand.shape, len(shape) - len(operand.shape)):
            if extent.constant != 1 and extent is not shape[k]:
                shape[k] = extent if shape[k].constant == 1 else _keeps(shape[k], extent).choose(shape[k], extent)
    return shape


def _keeps(extent: Int, other: Int) -> Int:
    """Whether an axis is not stretched when it meets another."""
    return extent.equals(other).usually("an axis of length 1 is broadcast") | ~extent.equals(1)


def broadcast_moves(operand: Elements, shape: Sequence[Int]) -> list[Int]:
    """For each axis of `operand`, whether it moves with that of `shape`. If not, it has length 1."""
    markers = operand.markers
    if len(operand.shape) > len(shape):
        raise markers.unsupported("an array is assigned to one of fewer dimensions")
    moves = []
    for extent, target in zip(operand.shape, shape[len(shape) - len(operand.shape) :], strict=True):
        if extent is target or extent.constant == 1:
            moves.append(markers.int(int(extent is target)) > 0)
        else:
            moves.append(extent.equals(target).usually("an axis of length 1 is broadcast"))
            markers.trap_if(~moves[-1] & ~extent.equals(1))
    return moves


def broadcast_to(operand: Elements, shape: Sequence[Int]) -> Elements:
    moves = broadcast_moves(operand, shape)

    def element(position: Sequence[Int]) -> Any:
        own = position[len(position) - len(moves) :]
        return operand.read([moving.choose(k, 0) for moving, k in zip(moves, own, strict=True)])

    return Lazy(operand.markers, operand.dtype, shape, element, [operand])
