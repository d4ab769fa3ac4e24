"""What cannot be run, and the look-up of names that a user has typed."""

from __future__ import annotations

import difflib
from collections.abc import Collection

_ELSEWHERE = {"gpu": "cuda", "cutlass": "polyacc", "host": "numba", "device": "numba", "normal": "gaussian"}
"""What other tools call things."""


class Refusal(ValueError):
    """The request is wrong or too large. The message is complete, and needs no traceback."""


def advice(given: str, known: Collection[str]) -> str:
    """The nearest of the names, or else all of them."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(_ELSEWHERE.get(given.lower(), given.lower()), spellings, n=1)
    return f"did you mean {spellings[nearest[0]]!r}?" if nearest else f"choose from {', '.join(known)}"


def look_up(given: str, known: Collection[str], noun: str) -> str:
    """The standard spelling of a name that was given in any letter case, and with `-` or `_`."""
    for name in known:
        if name.lower().replace("_", "-") == given.strip().lower().replace("_", "-"):
            return name
    raise Refusal(f"unknown {noun} {given!r}: {advice(given, known)}")
