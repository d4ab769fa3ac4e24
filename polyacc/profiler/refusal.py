"""What cannot be run, and the look-up of names that a user has typed."""

from __future__ import annotations

import difflib
from collections.abc import Collection


class Refusal(ValueError):
    """The request is wrong or too large. The message is complete, and needs no traceback."""


def advice(given: str, known: Collection[str]) -> str:
    """The nearest of the names, or else all of them."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(given.lower().replace("gpu", "cuda"), spellings, n=1)
    return f"did you mean {spellings[nearest[0]]!r}?" if nearest else f"choose from {', '.join(known)}"


def look_up(given: str, known: Collection[str], noun: str) -> str:
    """The standard spelling of a name that was given in any letter case."""
    for name in known:
        if name.lower() == given.strip().lower():
            return name
    raise Refusal(f"unknown {noun} {given!r}: {advice(given, known)}")
