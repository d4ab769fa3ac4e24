"""The generators that one region draws from, and the conditions under which it can."""

from __future__ import annotations

from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

from numba.core import types

from ....scop.flow import Flow
from ....scop.rejection import Unsupported
from ...call.generators import CODES, MIXED, Drawing
from ...call.members import Blank, Member, Part
from .blocks import dominates
from .compounds import Compound, Inputs
from .markers import Int
from .scalars import ScalarLowering
from .streams import BitGenerator, Mixed, Seeded, Source, Stream, Twister
from .values import Typed

STRETCH = "stretch"


class Generator(Compound):
    """An `np.random.Generator`."""

    def __init__(self, inputs: Inputs, member: Member, name: str) -> None:
        self.markers, self.member, self.name = inputs.markers, member, name

    @property
    def description(self) -> str:
        return f"the generator `{self.name}`"


class Generators:
    def __init__(self, inputs: Inputs, is_possible: bool, mixed: Set[str]) -> None:
        self._inputs, self._markers, self._mixed = inputs, inputs.markers, mixed
        self._sources: dict[str, Source] = {}
        self._refusal: Unsupported | None = None
        self._is_possible = is_possible

    def draw(self, scalars: ScalarLowering, generator: str | Generator, kind: str, bound: Int | None = None) -> Any:
        """A refusal waits for the end, since that of a function of numba's would hide its reason."""
        markers, name = self._markers, generator if isinstance(generator, str) else generator.name
        objections = {
            "random numbers are drawn only where polyacc schedules the call itself": not self._is_possible,
            "a `vectorize`, `guvectorize` or `stencil` function draws random numbers": markers.in_any_order,
            "a random number that no loop repeats is drawn on the host": not markers.in_loop,
        }
        for reason in (each for each, holds in objections.items() if holds):
            self._refusal = self._refusal or markers.unsupported(reason)
        if name not in self._sources:
            self._sources[name] = self._stream(generator, kind)
        if isinstance(source := self._sources[name], Stream):
            markers.reveal(name, (bound > 0).choose(bound, 1) if bound else markers.int(CODES[kind]))
            if source.kind not in (kind, MIXED):  # the region is going to be lowered again
                source.next_position()
                return markers.int(0).value if bound else markers.context.get_constant(types.float64, 0.0)
        return source.draw(scalars, kind, bound)

    def _stream(self, generator: str | Generator, kind: str) -> Stream:
        if isinstance(generator, str):
            return (
                Mixed(self._inputs, generator) if generator in self._mixed else Twister(self._inputs, generator, kind)
            )
        self._inputs.fetch(generator.member.then(Part.IDENTITY), f"{generator.name}.identity", types.intp)
        return BitGenerator(self._inputs, generator.name)

    def seed(self, scalars: ScalarLowering, generator: str, value: Typed) -> None:
        if not self._markers.in_loop or not self._is_possible or self._markers.in_any_order:
            raise self._markers.unsupported("`seed` has to run on the host")
        if generator not in self._sources:
            self._sources[generator] = Seeded(self._inputs, generator)
        if not isinstance(source := self._sources[generator], Seeded):
            raise self._markers.unsupported("random numbers are drawn before this `seed`")
        source.seed(scalars, value)

    def stretch(self, start: Int, stop: Int) -> Int:
        """Where the part of a loop ends that draws no more than memory should hold at once."""
        self._markers.reveal(f"{STRETCH}.start", start)
        self._markers.reveal(f"{STRETCH}.stop", stop)
        return self._markers.int(self._inputs.fetch(Member.of(Blank(STRETCH, types.int64)), STRETCH, types.int64))

    def finish(self, scalars: ScalarLowering, generates: bool) -> tuple[Drawing, ...]:
        """At the end of the region. Raises `Unsupported`."""
        markers, drawings = self._markers, []
        if self._refusal:
            raise self._refusal
        for source in self._sources.values():
            if isinstance(source, Seeded):
                self._require_seeding(source)
                drawings.append(source.end())
            elif isinstance(source, Stream):
                markers.reveal(f"{source.name}.draws", markers.int(markers.builder.load(source.drawn)))
                with self._at_start(source.line):
                    drawings.append(source.begin(scalars, generates))
        return tuple(drawings)

    @contextmanager
    def _at_start(self, line: int) -> Iterator[None]:
        builder = self._markers.builder
        entry, start = builder.function.entry_basic_block, builder.append_basic_block()
        onwards, entry.terminator = entry.instructions.pop(), None
        with builder.goto_block(entry):
            builder.branch(start)
        with builder.goto_block(start):
            self._markers.mark_line(line)
            yield
            builder.branch(*onwards.operands)

    def _require_seeding(self, source: Seeded) -> None:
        """Each use of its state follows the first `seed`, in the same iteration."""
        blocks = self._markers.builder.function.blocks
        targets = {each: getattr(each.terminator, "operands", ()) for each in blocks}
        flow = Flow(blocks[0], {each: [t for t in found if t in targets] for each, found in targets.items()})
        around = [loop for loop in flow.loops.values() if source.block in loop]
        for user in source.users & flow.rank.keys():
            if not dominates(flow, source.block, user) or not all(user in loop for loop in around):
                raise Unsupported("some random numbers do not follow the `seed` of their own iteration", source.line)
