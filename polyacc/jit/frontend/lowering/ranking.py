"""The ways to put keys in order. `ways` chooses among them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from numba.core import cgutils, types

from ..routines import radix, selecting, sorting
from ..routines.keys import greatest_key, key_type, to_key, to_tying_key
from ..routines.radix import DIGIT_BITS, DIGITS
from ..routines.routine import Routine
from ..routines.selecting import GROUP
from ..routines.sorting import PIECE, RUN
from .helpers import for_routine, run
from .markers import I1, I64, Int
from .networks import Item, read_all, sort_items
from .scalars import ScalarLowering
from .values import TEMPORARY, Elements, Lazy, Listed, Typed, View, position_at

POSITION = types.int32


class Ranked(ABC):
    """The elements of an array, of which some can be had by their rank."""

    def __init__(self, scalars: ScalarLowering, array: Elements) -> None:
        self.scalars, self.markers, self.array, self.size = scalars, array.markers, array, array.size

    def elements(self) -> Iterator[Any]:
        """In any order."""
        with self.markers.nest(self.array.shape) as position:
            yield self.array.read(position)

    @abstractmethod
    def pair(self, rank: Int) -> tuple[Any, Any]:
        """The keys at this rank and at the next. The second means nothing if there is no next."""


class Compared(Ranked):
    """Nothing is moved: each `pair` compares all the elements with one another."""

    def pair(self, rank: Int) -> tuple[Any, Any]:
        return self._found(selecting.by_counting, rank)

    def _found(self, routine: Routine, rank: Int, *more: Typed) -> tuple[Any, Any]:
        scalars, type = self.scalars, key_type(self.array.dtype)
        found = run(scalars, routine, for_routine(self.array), _whole(rank), _least(scalars, type), *more)
        lower, upper = (scalars.cast(each, type) for each in scalars.unpack(found))
        return lower, upper


class Narrowed(Compared):
    """Radix selection. Each histogram narrows down a range of `2 ** bits` keys, until only one is in it."""

    def pair(self, rank: Int) -> tuple[Any, Any]:
        scalars, markers, builder, type = self.scalars, self.markers, self.scalars.builder, key_type(self.array.dtype)
        array = for_routine(self.array)
        low, span = (
            markers.int(v) for v, _ in scalars.unpack(run(scalars, selecting.key_range, array, _least(scalars, type)))
        )
        counts, totals = (
            View.allocate(markers, TEMPORARY, types.int64, [markers.int(n)]) for n in (DIGITS, DIGITS // GROUP)
        )
        state = [markers.counter(each) for each in (low, _bit_length(span), rank, self.size)]
        with markers.nest([markers.int(_places(type)[0])]):
            low, bits, left, inside = (markers.int(builder.load(each)) for each in state)
            with builder.if_then(((bits > 0) & (inside > 1)).value):
                shift = (bits > DIGIT_BITS).choose(bits - DIGIT_BITS, 0)
                bins = _whole(low), _whole(shift), (builder.shl(I64(1), (bits - shift).value), types.int64)
                run(scalars, selecting.count_digits, array, *bins, for_routine(counts), for_routine(totals))
                group, left, _ = _bin_of_rank(totals, markers.int(0), left)
                digit, left, inside = _bin_of_rank(counts, group * GROUP, left)
                low += markers.int(builder.shl(digit.value, shift.value))
                for cell, value in zip(state, (low, shift, left, inside), strict=True):
                    builder.store(value.value, cell)
        return self._found(selecting.from_key_on, rank, (builder.load(state[0]), types.int64))


def _bin_of_rank(counts: View, first: Int, rank: Int) -> tuple[Int, Int, Int]:
    """Which of a group of bins has the rank, the rank within that, and its count. The loads need not wait in turn."""
    markers = counts.markers
    found, left, running, inside = first, rank, markers.int(0), markers.int(0)
    for k in range(GROUP):
        count, is_reached = markers.int(counts.read([(first + k) & (DIGITS - 1)])), running <= rank
        found, left, inside = (
            is_reached.choose(*each) for each in ((first + k, found), (rank - running, left), (count, inside))
        )
        running += count
    return found, left, inside


class Sorted(Ranked):
    """If it is made `with_positions`, the order is stable, and its keys tie where numba's comparisons do."""

    def ranks(self, start: Int | int = 0, stop: Int | None = None) -> Iterator[Int]:
        with self.markers.nest([(stop or self.size) - start]) as (count,):
            yield count + start

    @abstractmethod
    def key(self, rank: Int) -> Any: ...

    @abstractmethod
    def position(self, rank: Int) -> Any:
        """Where it is in the array."""

    def pair(self, rank: Int) -> tuple[Any, Any]:
        return self.key(rank), self.key((rank + 1 < self.size).choose(rank + 1, rank))


class InRegisters(Sorted):
    def __init__(self, scalars: ScalarLowering, array: Elements, shape: Sequence[int], with_positions: bool) -> None:
        super().__init__(scalars, array)
        self._elements, builder = read_all(array, shape), scalars.builder
        keys = [(to_tying_key if with_positions else to_key)(builder, each, array.dtype) for each in self._elements]
        items = [(key, _position(scalars, k)) if with_positions else (key,) for k, key in enumerate(keys)]
        self._items, self.size = sort_items(builder, items), self.markers.int(len(items))

    def elements(self) -> Iterator[Any]:
        return iter(self._elements)

    def ranks(self, start: Int | int = 0, stop: Int | None = None) -> Iterator[Int]:
        first, end = self.markers.int(start).constant, (stop or self.size).constant
        return super().ranks(start, stop) if first is None or end is None else map(self.markers.int, range(first, end))

    def _pick(self, rank: Int, part: int) -> Any:
        column = [item[part] for item in self._items]
        if rank.constant is not None and 0 <= rank.constant < len(column):
            return column[rank.constant]
        return Listed(self.markers, None, column).pick(rank)

    def key(self, rank: Int) -> Any:
        return self._pick(rank, 0)

    def position(self, rank: Int) -> Any:
        return self._pick(rank, 1)


class _InMemory(Sorted):
    _items: View
    """In order: the keys themselves, or their positions in `_keys`."""
    _keys: Elements
    _with_positions: bool

    def key(self, rank: Int) -> Any:
        item = self._items.read([rank])
        return self._keys.read([self.scalars.as_int(item, POSITION)]) if self._with_positions else item

    def position(self, rank: Int) -> Any:
        return self._items.read([rank])


class Counted(_InMemory):
    """Each element goes to the place that comparing it with all the others gives it."""

    def __init__(self, scalars: ScalarLowering, array: Elements, with_positions: bool) -> None:
        super().__init__(scalars, array)
        markers, row = self.markers, _flattened(array).view()
        ranks = View.allocate(markers, TEMPORARY, POSITION, row.shape)
        run(scalars, sorting.count_ranks, for_routine(row), for_routine(ranks))
        self._keys, self._with_positions = _keys(scalars, row, with_positions), with_positions
        self._items = View.allocate(markers, TEMPORARY, POSITION if with_positions else self._keys.dtype, row.shape)
        with markers.nest(row.shape, is_promised=True) as (place,):
            item = _position(scalars, place) if with_positions else self._keys.read([place])
            self._items.write([scalars.as_int(ranks.read([place]), POSITION)], item)


class Merged(_InMemory):
    """Networks sort short runs, which are then merged. The last piece is filled up with the greatest key."""

    def __init__(self, scalars: ScalarLowering, array: Elements, with_positions: bool) -> None:
        super().__init__(scalars, array)
        markers, pieces = self.markers, (self.size + (PIECE - 1)) // PIECE
        runs, zero = pieces * (PIECE // RUN), markers.int(0)
        self._keys = keys = _padded(_keys(scalars, array, with_positions), runs * RUN).view()
        type = POSITION if with_positions else keys.dtype
        items = View.allocate(markers, TEMPORARY, type, [markers.int(2), *keys.shape])
        with markers.nest([runs]) as (number,):
            places = [number * RUN + k for k in range(RUN)]
            unsorted: list[Item] = [(keys.read([place]),) for place in places]
            if with_positions:
                unsorted = [(*item, _position(scalars, place)) for item, place in zip(unsorted, places, strict=True)]
            for place, item in zip(places, sort_items(scalars.builder, unsorted), strict=True):
                items.write([zero, place], item[-1])
        levels = _bit_length((runs > 0).choose(runs - 1, 0))
        merge = sorting.merge_positions if with_positions else sorting.merge_keys
        run(scalars, merge, for_routine(items), _whole(pieces), _whole(levels), for_routine(keys))
        self._items, self._with_positions = items.row(levels % 2), with_positions


class ByDigits(Sorted):
    def __init__(self, scalars: ScalarLowering, array: Elements, with_positions: bool, must_differ: bool) -> None:
        super().__init__(scalars, array)
        markers, given = self.markers, _keys(scalars, array, with_positions)
        shape, zero = [markers.int(2), self.size], markers.int(0)
        keys = View.allocate(markers, TEMPORARY, given.dtype, shape)
        positions = View.allocate(markers, TEMPORARY, POSITION, shape) if with_positions else None
        with markers.nest(given.shape) as (place,):
            keys.write([zero, place], given.read([place]))
            if positions:
                positions.write([zero, place], _position(scalars, place))
        carried = for_routine(positions) if positions else (None, types.none)
        options = _places(keys.dtype), (I1(must_differ), types.boolean)
        span = scalars.as_int(*run(scalars, radix.radix_sort, for_routine(keys), carried, *options))
        last = (_bit_length(span) + (DIGIT_BITS - 1)) // DIGIT_BITS & 1
        self._keys, self._positions = keys.row(last), (positions or keys).row(last)

    def key(self, rank: Int) -> Any:
        return self._keys.read([rank])

    def position(self, rank: Int) -> Any:
        return self._positions.read([rank])


class Extracted(Sorted):
    """Only the first `count` ranks. The last ones are the first of the inverted keys in reverse."""

    def __init__(
        self, scalars: ScalarLowering, array: Elements, with_positions: bool, count: Int, from_end: bool
    ) -> None:
        super().__init__(scalars, array)
        markers, given, self._from_end = self.markers, _keys(scalars, array, with_positions), from_end
        keys = Lazy(markers, given.dtype, given.shape, lambda at: self._turned(given.read([self._at(*at)]))).view()
        self._keys, self._positions = (View.allocate(markers, TEMPORARY, t, [count]) for t in (keys.dtype, types.int64))
        results = for_routine(self._keys), for_routine(self._positions)
        run(scalars, selecting.extract_least, for_routine(keys), _least(scalars, keys.dtype), *results)

    def _at(self, place: Int) -> Int:
        return self.size - 1 - place if self._from_end else place

    def _turned(self, key: Any) -> Any:
        return self.scalars.builder.not_(key) if self._from_end else key

    def key(self, rank: Int) -> Any:
        return self._turned(self._keys.read([self._at(rank)]))

    def position(self, rank: Int) -> Any:
        return _position(self.scalars, self._at(self.markers.int(self._positions.read([self._at(rank)]))))


def _flattened(array: Elements) -> Elements:
    if len(array.shape) == 1 and array.stored:
        return array.stored
    shape = array.shape
    return Lazy(array.markers, array.dtype, [array.size], lambda at: array.read(position_at(at[0], shape)), [array])


def _keys(scalars: ScalarLowering, array: Elements, tying: bool) -> Lazy:
    """As a vector."""
    row, key, dtype = _flattened(array), to_tying_key if tying else to_key, array.dtype
    return Lazy(row.markers, key_type(dtype), row.shape, lambda at: key(scalars.builder, row.read(at), dtype), [row])


def _padded(keys: Elements, length: Int) -> Lazy:
    builder = keys.markers.builder

    def element(at: Sequence[Int]) -> Any:
        key = cgutils.alloca_once_value(builder, greatest_key(keys.dtype))
        with builder.if_then((at[0] < keys.shape[0]).value):
            builder.store(keys.read(at), key)
        return builder.load(key)

    return Lazy(keys.markers, keys.dtype, [length], element, [keys])


def _position(scalars: ScalarLowering, place: Int | int) -> Any:
    return scalars.convert(scalars.markers.int(place).value, types.int64, POSITION)


def _whole(number: Int) -> Typed:
    return number.value, types.int64


def _least(scalars: ScalarLowering, type: Any) -> Typed:
    return scalars.context.get_constant(type, type.minval), type


def _places(type: Any) -> Typed:
    """The digits of a key."""
    return I64(type.bitwidth // DIGIT_BITS), types.int64


def _bit_length(number: Int) -> Int:
    """Without a sign."""
    markers = number.markers
    return markers.int(64) - markers.int(markers.builder.ctlz(number.value, I1(0)))
