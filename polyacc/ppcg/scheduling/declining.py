"""How a recogniser or a mapper says why it passes over a loop (LLVM's missed-optimisation remarks).

    with attempt(loop, "tiled in time", is_near_miss):
        check(rank <= 2, "...")
        return tiles

`check` ends the attempt, and the compiler goes on to the next best mapping. `explain` shows the reason only for a near
miss, and only if nothing else has taken the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from ...scop.model import Loop, Scop

_T = TypeVar("_T")


class Declined(Exception):
    """Its text follows "because". It is in the user's names, and ends with a remedy if there is one."""


@dataclass(frozen=True)
class Miss:
    loop: Loop
    text: str
    roles: Sequence[str]
    """Those of `LoopNote` that the loop has if it is left as it is."""


_MISSES: ContextVar[list[Miss]] = ContextVar("misses")


def check(value: _T | None, reason: str) -> _T:
    """The value, which has to be true for the attempt to go on."""
    if not value:
        raise Declined(reason)
    return value


@dataclass(frozen=True)
class attempt(AbstractContextManager[None, bool]):
    loop: Loop
    aim: str
    """What the loop is not if the attempt fails."""
    is_near_miss: Callable[[], object]
    """Whether the loop does the kind of job that the mapping is for."""
    roles: Sequence[str] = ("host",)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Declined) and self.is_near_miss():
            _MISSES.get([]).append(Miss(self.loop, f"It is not {self.aim}, because {error}", self.roles))
        return isinstance(error, Declined)


@contextmanager
def near_misses() -> Iterator[list[Miss]]:
    """A list that gains those of the attempts that are made meanwhile."""
    token = _MISSES.set([])
    try:
        yield _MISSES.get()
    finally:
        _MISSES.reset(token)


def named(scop: Scop, arrays: Iterable[str]) -> str:
    """As the user knows them."""
    found = (scop.arrays[each] for each in arrays)
    names = [f"`{a.name}`" if a.name else "a temporary array" if a.extents else "a scalar" for a in found]
    *first, last = dict.fromkeys(names)
    return f"{', '.join(first)} and {last}" if first else last
