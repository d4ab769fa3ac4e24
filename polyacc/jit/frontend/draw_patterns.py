"""Read from a lowered region how many random numbers it draws, and of which kinds in which order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...scop.effects import Effect, For, Store, While, walk, written
from ...scop.expr import ONE, Expr, Substitution, all_of, input_, maximum, select, total
from ...scop.reader import revealed
from ...scop.rejection import Unsupported
from ..call.generators import MIXED, Drawing, Pattern
from .lowering.generators import STRETCH
from .lowering.region import Lowered

_REMEDY = "If the iterations are independent, a `prange` with `parallel=True` would run it, with other numbers"
_STRETCH_WORDS, _WORDS = 1 << 25, {"unit": 2, "normal": 4, "integer": 3, MIXED: 4}
"""A stretch of a loop takes 128 MiB, or 128 streams. A draw takes about so many words of that."""


class Revelations:
    """Raises `Unsupported` unless the inputs decide the draws from each stream."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self._streams = lowered, [each for each in lowered.drawings if each.is_stream]
        self._effects = revealed(lowered.source) if self._streams else ()
        for each in self._streams:
            if self._values(f"{each.name}.draws")[0].free:
                raise _refusal(each, "the data or the iteration decides how many random numbers it draws")
            if any(code.free for code in self._values(each.name)):
                raise _refusal(each, "the range of its random integers varies, or comes from an array")

    def _values(self, name: str) -> list[Expr]:
        return [each.value for each in walk(self._effects) if isinstance(each, Store) and each.array == name]

    @property
    def mixed(self) -> frozenset[str]:
        """The generators whose draws are not all alike."""
        return frozenset(each.name for each in self._streams if len(set(self._values(each.name))) > 1)

    def completed(self) -> Lowered:
        """With its patterns, and the inputs that host code derives from the others."""
        derived, words = {}, []
        for each in self._streams:
            derived[each.input("draws")] = count = self._values(f"{each.name}.draws")[0]
            words.append(count * _WORDS[each.kind])
            if each.kind == "integer":
                derived[each.input("bound")] = next(iter(self._values(each.name)), ONE)
        for start, stop in zip(self._values(f"{STRETCH}.start"), self._values(f"{STRETCH}.stop"), strict=True):
            end = input_(STRETCH)
            most = maximum(ONE * _STRETCH_WORDS // maximum(Substitution({end: start + 1})(total(words)), 1), 1)
            ending = Substitution({end: select(stop - start > most, start + most, stop)})
            derived = {name: ending(value) for name, value in (derived | {end: end}).items()}
        drawings = (
            replace(each, pattern=tuple(_pattern(self._effects, each))) if each.kind == MIXED else each
            for each in self._lowered.drawings
        )
        return replace(self._lowered, drawings=tuple(drawings), derived=derived)


def _pattern(effects: Sequence[Effect], drawing: Drawing) -> Iterator[tuple[Expr, Expr | Pattern]]:
    for effect in (each for each in effects if drawing.name in written([each])):
        times = maximum(effect.stop - effect.start, 0) if isinstance(effect, For) else ONE
        if (times := select(all_of(effect.guard), times, 0)).free or isinstance(effect, While):
            raise _refusal(drawing, "the data or the iteration decides which kinds of random numbers it draws")
        assert isinstance(effect, Store | For)
        yield times, effect.value if isinstance(effect, Store) else tuple(_pattern(effect.body, drawing))


def _refusal(drawing: Drawing, reason: str) -> Unsupported:
    return Unsupported(f"{reason}. {_REMEDY}", drawing.line)
