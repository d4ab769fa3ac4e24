"""Keep the model right where one array may go by several names.

The model takes arrays with different names for different memory, and so would repeat a load of `a` after a store to a
pointer that points at `a`. A fence prevents that: a loop of one iteration that may write to any element of the
pointers and of all that they point at. Its statements are never run. A move of pointers is a fence too.

The model also takes an array that the function allocates for scratch, whose last values need not be stored. A fence at
the end keeps those of the arrays that are returned.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..jit.frontend.lowering.whole import Extras, results_in
from ..scop.effects import Allocate, Effect, For, Guard, Load, Store, While, written
from ..scop.expr import ONE, ZERO, const, index, var
from ..scop.interface import Source
from ..scop.model import Statement
from ..scop.rejection import Unsupported

_FENCE = "fence "
"""The start of the name of such a loop. No variable has a space in its name."""


def is_fence(statement: Statement) -> bool:
    return bool(statement.loops) and statement.loops[-1].name.startswith(_FENCE)


def move_of(statement: Statement) -> int | None:
    """The number of the move that a statement is part of."""
    number = statement.loops[-1].name.removeprefix(_FENCE) if is_fence(statement) else ""
    return int(number) if number else None


def with_fences(
    effects: Sequence[Effect], extras: Extras, source: Source, keys: Mapping[str, str]
) -> tuple[Effect, ...]:
    """`keys` has the names that the effects use for the arrays of `source`."""
    arguments = [keys[buffer.name] for buffer in source.interface.buffers]
    allocated = {buffer.name for buffer in source.locals if buffer.rank}
    returned = [keys[each.array] for each in results_in(extras.returned) if each.array in allocated]
    fences = _Fences(extras, source, keys)
    return (*fences.around(effects, arguments), *([fences.over(returned, (), source.line)] if returned else []))


class _Fences:
    def __init__(self, extras: Extras, source: Source, keys: Mapping[str, str]) -> None:
        self._marker = keys[extras.marker]
        self._shared = {keys[name] for move in extras.moves for pair in move.items() for name in pair}
        self._buffers = {keys[buffer.name]: buffer for buffer in (*source.interface.buffers, *source.locals)}
        self._numbers = itertools.count()

    def around(self, effects: Sequence[Effect], existing: list[str]) -> Iterator[Effect]:
        """A loop with no move in it needs none inside: `trace` refuses it if two of its names are one array."""
        for effect in effects:
            changed = written([effect])
            if isinstance(effect, Allocate):
                existing = [*existing, effect.array]
            elif isinstance(effect, Store) and effect.array == self._marker:
                yield self._fence(effect.guard, effect.line, str(effect.value.value), existing)
                continue
            elif changed & self._shared:
                yield self._fence((), effect.line, "", existing)
            if self._marker in changed and isinstance(effect, While):
                raise Unsupported("how often this loop runs is not known before it starts", effect.line)
            if self._marker in changed and isinstance(effect, For):
                effect = replace(effect, body=tuple(self.around(effect.body, existing)))
            yield effect

    def _fence(self, guard: Guard, line: int, name: str, existing: Sequence[str]) -> For:
        return self.over([key for key in existing if key in self._shared], guard, line, name)

    def over(self, arrays: Sequence[str], guard: Guard, line: int, name: str = "") -> For:
        number = next(self._numbers)
        anywhere = var(f"anywhere{number}", "i64")
        body: list[Effect] = [Load((), line, self._marker, (), anywhere)]
        for key in dict.fromkeys(arrays):
            buffer = self._buffers[key]
            body.append(Store((), line, key, (anywhere,) * (buffer.rank + (buffer.parts > 1)), const(0, buffer.type)))
        return For(guard, line, _FENCE + name, index(f"fence{number}"), ZERO, ONE, (), tuple(body))
