"""The error for a wrong command line, and the look-up of names that a user has typed."""

from __future__ import annotations

import difflib
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection

_SYNONYMS = {"gpu": "cuda", "cutlass": "polyacc", "host": "numba", "device": "numba", "normal": "gaussian"}
"""What other tools call things."""


class UsageError(ValueError, ArgumentTypeError):
    """The request is wrong or too large. The message is complete, and argparse shows it as it is."""


class HelpShown(Exception):
    """The command has printed its help, and so is done."""


def advice(given: str, known: Collection[str]) -> str:
    """Suggest the nearest of the names, or else list them all."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(_SYNONYMS.get(given.lower(), given.lower()), spellings, n=1)
    return f"did you mean {spellings[nearest[0]]!r}?" if nearest else f"choose from {', '.join(known)}"


def look_up(given: str, known: Collection[str], noun: str) -> str:
    """The standard spelling of a name that was given in any letter case, and with `-` or `_`."""
    for name in known:
        if name.lower().replace("_", "-") == given.strip().lower().replace("_", "-"):
            return name
    raise UsageError(f"unknown {noun} {given!r}: {advice(given, known)}")


def one_of(known: Collection[str], noun: str) -> Callable[[str], str]:
    """`look_up`, as the type of a flag."""
    return lambda text: look_up(text, known, noun)
