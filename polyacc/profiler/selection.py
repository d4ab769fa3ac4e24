"""Which kernel variants to run: `--kernels`, `--kernels-file` and `--ignore-kernels`."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..files import Malformed, decoded, read_bytes
from ..usage import UsageError

_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Selection:
    """With no wanted pattern, all variants are wanted."""

    wanted: Sequence[str] = ()
    ignored: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.wanted or self.ignored)

    def among(self, names: Sequence[str]) -> list[str]:
        wanted = {name for pattern in self.wanted or ["*"] for name in _matches(pattern, names)}
        ignored = {name for pattern in self.ignored for name in _matches(pattern, names)}
        return [name for name in names if name in wanted and name not in ignored]

    def complaint(self, names: Sequence[str]) -> str | None:
        """Why these variants are not what the patterns were written for."""
        for pattern in (*self.wanted, *self.ignored):
            if not _matches(pattern, names):
                nearest = difflib.get_close_matches(pattern.lower().strip("*"), names, n=1)
                hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
                return f"the pattern {pattern!r} matches no kernel variant. {hint}--mode=enumerate lists them"
        return None if self.among(names) else "--ignore-kernels leaves no kernel variant to run"


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    """A whole name stands for itself. Any other pattern may match any part of a name."""
    pattern = pattern.lower()
    whole = [name for name in names if name.lower() == pattern]
    return whole or [name for name in names if fnmatchcase(name.lower(), f"*{pattern}*")]


def read_patterns(file: str) -> list[str]:
    """One a line, or several with commas. A comment starts with `#`."""
    try:
        text = decoded(read_bytes(file, _MOST_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except Malformed as fault:
        raise UsageError(f"cannot read {file}: {fault.cause}") from None
    pieces = (piece.strip() for line in text.splitlines() for piece in line.partition("#")[0].split(","))
    if not (patterns := [piece for piece in pieces if piece]):
        raise UsageError(f"{file} names no kernel")
    return patterns
