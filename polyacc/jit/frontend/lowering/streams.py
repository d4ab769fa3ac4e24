"""Where a region's random numbers come from. Each source gives what the sequential loop would draw.

    for i: x[i] = random()   ->   values = <the next n numbers>; for i: x[i] = values[drawn]; drawn += 1

`drawn` has to be an induction variable. Its last value is then a formula of the inputs, which host code evaluates.
`jit/call/generators.py` supplies the other inputs, and moves the real generator on once the region has run.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

from llvmlite import ir
from numba.core import cgutils, types

from ...call.generators import BIT_GENERATOR, MIXED, NUMPYS, SEEDED, Drawing
from ...call.members import Blank, Member
from ..routines import bit_generators, twister
from . import helpers
from .compounds import Inputs
from .markers import I1, I64, Int
from .scalars import ScalarLowering
from .values import Typed, View

_CURSOR = types.Tuple([types.int64, types.int64, types.float64])
_WORDS = types.UniTuple(types.uint64, 6)


class Source(ABC):
    """A draw is of one of three kinds: `unit`, `normal`, or an `integer` from 0 up to a bound."""

    kind: str

    def __init__(self, inputs: Inputs, generator: str, name: str) -> None:
        self.markers, self._inputs, self.generator, self.name = inputs.markers, inputs, generator, name
        self.line = inputs.markers.line

    @abstractmethod
    def draw(self, scalars: ScalarLowering, kind: str, bound: Int | None = None) -> Any: ...

    def _described(self, outputs: Sequence[Any], array: str) -> Drawing:
        positions = [self._inputs.write(f"{self.name}.result", value) for value in outputs]
        return Drawing(self.name, self.generator, self.kind, tuple(positions), self.line, array)


class Stream(Source):
    """All the numbers are made before the loops that use them."""

    def __init__(self, inputs: Inputs, generator: str, name: str, kind: str) -> None:
        super().__init__(inputs, generator, name)
        self.kind, self.drawn = kind, cgutils.alloca_once(self.markers.builder, I64)
        self.count = self._number("draws")

    def _blank(self, field: str, type: Any) -> Any:
        name = f"{self.name}.{field}"
        return self._inputs.fetch(Member.of(Blank(name, type)), name, type)

    def _number(self, field: str) -> Int:
        return self.markers.int(self._blank(field, types.int64))

    def _numbers(self, *fields: str) -> list[Typed]:
        return [(self._number(each).value, types.int64) for each in fields]

    def _array(self, name: str, dtype: Any, length: Callable[[], Int]) -> View:
        """One that `begin` allocates."""
        with self.markers.builder.goto_entry_block():
            return View.whole(self.markers, self.markers.describe(name, types.Array(dtype, 1, "C")), [length()])

    def next_position(self) -> Int:
        position = self.markers.int(self.markers.builder.load(self.drawn))
        self.markers.builder.store((position + 1).value, self.drawn)
        return position

    @property
    @abstractmethod
    def values(self) -> View:
        """What the draws read."""

    def begin(self, scalars: ScalarLowering, generates: bool) -> Drawing:
        """The code before the region's own. If it `generates` nothing, the model is of the user's loops alone."""
        self.markers.place(self.values.storage, self.values.shape)
        return self._described(self._generate(scalars) if generates else (), self.values.name)

    def _generate(self, scalars: ScalarLowering) -> Sequence[Any]:
        """Returns the outputs that tell the generator's next state."""
        raise NotImplementedError


class Twister(Stream):
    """For draws that are all alike. Normal numbers and integers are a filter over the words."""

    def __init__(self, inputs: Inputs, generator: str, kind: str) -> None:
        super().__init__(inputs, generator, generator, kind)
        self._state = self._blank("state", types.Array(types.uint32, 1, "C"))

    @cached_property
    def _words(self) -> View:
        return self._array("random words", types.uint32, lambda: self._number("streams") * self._number("span"))

    @cached_property
    def values(self) -> View:
        if self.kind == "unit":
            return self._words
        return self._array(
            "random numbers", types.float64 if self.kind == "normal" else types.uint32, lambda: self.count + 2
        )

    def draw(self, scalars: ScalarLowering, kind: str, bound: Int | None = None) -> Any:
        if kind == "unit":
            first = (self._number("index") + self.next_position() * 2).value, types.int64
            return helpers.run(scalars, twister.unit_at, helpers.for_routine(self._words), first)[0]
        value = self.values.read([self.next_position()])
        return self.markers.builder.zext(value, I64) if bound else value

    def _generate(self, scalars: ScalarLowering) -> Sequence[Any]:
        if self.kind != "unit":
            self.markers.place(self._words.storage, self._words.shape)
        state, words, values = map(helpers.for_routine, (self._state, self._words, self.values))
        helpers.run(scalars, twister.generate, words, state, *self._numbers("streams", "span", "rows"))
        end, outputs = ((self._number("index") + self.count * 2).value, types.int64), []
        if self.kind == "normal":
            spare = self._blank("spare", types.float64), types.float64
            given = self._numbers("index", "attempts", "has_spare")
            end = helpers.run(scalars, twister.polar_filter, values, words, *given, spare)
            outputs.append(self.values.read([self.count]))
        elif self.kind == "integer":
            given = self._numbers("index", "attempts", "shift", "mask", "bound")
            end = helpers.run(scalars, twister.range_filter, values, words, *given)
        helpers.run(scalars, twister.keep_state, state, words, end)
        return [end[0], *outputs]


class Mixed(Stream):
    """Where one kind of draw rejects words, the places of all the others depend on it. So the host draws them."""

    def __init__(self, inputs: Inputs, generator: str) -> None:
        super().__init__(inputs, generator, generator, MIXED)

    @cached_property
    def values(self) -> View:
        return cast(View, self._blank("numbers", types.Array(types.int64, 1, "C")))

    def draw(self, scalars: ScalarLowering, kind: str, bound: Int | None = None) -> Any:
        bits = self.values.read([self.next_position()])
        return bits if bound else self.markers.builder.bitcast(bits, ir.DoubleType())

    def begin(self, scalars: ScalarLowering, generates: bool) -> Drawing:
        return self._described((), self.values.name)


class BitGenerator(Stream):
    """That of an `np.random.Generator`. Its type does not tell which it is, so the region has both."""

    def __init__(self, inputs: Inputs, name: str) -> None:
        super().__init__(inputs, BIT_GENERATOR, name, "unit")

    @cached_property
    def values(self) -> View:
        return self._array("random numbers", types.float64, lambda: self.count + 8)

    def draw(self, scalars: ScalarLowering, kind: str, bound: Int | None = None) -> Any:
        return self.values.read([self._number("index") + self.next_position()])

    def _generate(self, scalars: ScalarLowering) -> Sequence[Any]:
        given = helpers.for_routine(self.values), (self._blank("words", _WORDS), _WORDS)
        for k, routine in enumerate((bit_generators.fill_from_pcg64, bit_generators.fill_from_philox)):
            with self.markers.builder.if_then(self._number("is_philox").equals(k).value):
                helpers.run(scalars, routine, *given)
        return []


class Seeded(Source):
    """A Mersenne Twister for each iteration of a loop that calls `seed`. Any number and kind of draws may follow."""

    kind = SEEDED

    def __init__(self, inputs: Inputs, generator: str) -> None:
        super().__init__(inputs, generator, generator)
        markers, builder = self.markers, self.markers.builder
        ring = View.allocate(markers, "random state", types.uint32, [markers.int(twister.RING)])
        self._ring, self._ring_name = helpers.for_routine(ring), ring.name
        self._cursor = cgutils.alloca_once(builder, markers.context.get_value_type(_CURSOR))
        self._seed = cgutils.alloca_once(builder, I64)
        """One more than the last, or 0 if there was none."""
        self.block, self.users = builder.block, set[Any]()
        """The LLVM block of the first `seed`, and those that need it to have run."""

    def seed(self, scalars: ScalarLowering, value: Typed) -> None:
        builder, word = self.markers.builder, (scalars.cast(value, types.uint32), types.uint32)
        self.users.add(builder.block)
        builder.store(builder.add(builder.zext(word[0], I64), I64(1)), self._seed)
        builder.store(scalars.cast(helpers.run(scalars, twister.seed, self._ring, word), _CURSOR), self._cursor)

    def draw(self, scalars: ScalarLowering, kind: str, bound: Int | None = None) -> Any:
        builder, is_numpys = self.markers.builder, self.generator == NUMPYS
        self.users.add(builder.block)
        given = [self._ring, (builder.load(self._cursor), _CURSOR)]
        if bound:
            bits = builder.sub(I64(64), builder.ctlz((bound - int(is_numpys)).value, I1(0)))
            given += (bound.value, types.int64), (bits, types.int64), (I1(is_numpys), types.boolean)
        routine = {"unit": twister.next_unit, "normal": twister.next_normal, "integer": twister.next_below}[kind]
        value, cursor = scalars.unpack(helpers.run(scalars, routine, *given))
        builder.store(scalars.cast(cursor, _CURSOR), self._cursor)
        return value[0]

    def end(self) -> Drawing:
        """The host seeds its own generator as the last iteration did, and skips as many words."""
        builder = self.markers.builder
        _, used, spare = cgutils.unpack_tuple(builder, builder.load(self._cursor))
        return self._described([builder.load(self._seed), used, spare], self._ring_name)
