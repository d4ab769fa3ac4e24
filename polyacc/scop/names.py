"""The names of the leaves that vary during a run, as strings whose types say what they vary with.

isl keeps only the text of a name. So an index that enters a set is spelled as a letter and a number, and `index_name`
gives it its type back.
"""

from __future__ import annotations

import re
from typing import ClassVar, Self

ISL_INDEX = re.compile(r"[a-z]\d+")
"""No parameter is spelled like this."""


class DataName(str):
    """Of a value that comes from memory or from an opaque loop."""


class IndexName(str):
    """Of a loop counter. Those that a mapping adds within a kernel have no narrower type."""

    letter: ClassVar[str]

    @classmethod
    def numbered(cls, number: int) -> Self:
        return cls(f"{cls.letter}{number}")

    @classmethod
    def first(cls, count: int) -> list[str]:
        return [cls.numbered(number) for number in range(count)]


class SourceIndex(IndexName):
    """Of a loop of the source, numbered by its depth."""

    letter = "i"


class HostIndex(IndexName):
    """Of a loop of the host program. It is the same for all the threads of a launch."""

    letter = "h"


class PointIndex(IndexName):
    """Of an axis of a kernel's parallel points."""

    letter = "p"


SCHEDULED = (HostIndex, PointIndex, SourceIndex)
"""The indices that a statement has under a schedule, before it is mapped."""
_BY_LETTER: dict[str, type[IndexName]] = {kind.letter: kind for kind in SCHEDULED}


def index_name(text: str) -> IndexName:
    if isinstance(text, IndexName):
        return text
    return _BY_LETTER.get(text[0], IndexName)(text) if ISL_INDEX.fullmatch(text) else IndexName(text)
