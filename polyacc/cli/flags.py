"""argparse, with the conventions of polyacc's commands."""

from __future__ import annotations

import argparse
import difflib
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..profiler.sweeps import boolean
from ..usage import UsageError, one_of


class Parser(argparse.ArgumentParser):
    """A flag may have `-` for `_` and the reverse, and its value may begin with a minus. Errors are `UsageError`s."""

    def __init__(self, prog: str, description: str = "", usage: str = "%(prog)s [--FLAG=VALUE ...]") -> None:
        formatter = lambda prog: argparse.HelpFormatter(prog, max_help_position=36)  # noqa: E731
        super().__init__(prog, usage, description, formatter_class=formatter, add_help=False, allow_abbrev=False)
        self._spellings: dict[str, str] = {}
        self._group: Any = self

    def section(self, title: str) -> None:
        """The flags that are added next are listed under this title."""
        self._group = self.add_argument_group(title)

    def has(self, name: str) -> bool:
        return _plain(name) in self._spellings

    def flag(self, name: str, read: Callable[[str], Any], metavar: str, help: str, **options: Any) -> None:
        self._spellings[_plain(name)] = name
        self._group.add_argument(name, type=read, metavar=metavar, help=help.replace("%", "%%"), **options)

    def choice(self, name: str, known: Collection[str], help: str, **options: Any) -> None:
        self.flag(name, one_of(known, name.lstrip("-")), "NAME", f"{', '.join(known)}: {help}", **options)

    def switch(self, name: str, help: str, default: bool | None = False) -> None:
        """`--name`, `--name=true` or `--name=false`."""
        self.flag(name, boolean, "BOOL", help, nargs="?", const=True, default=default)

    def read(self, words: Sequence[str], *, partly: bool = False) -> argparse.Namespace:
        options, rest = self.parse_known_args(self._normalised(words))
        if rest and not partly:
            self._refuse(rest[0].partition("=")[0])
        return options

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))

    def _normalised(self, words: Sequence[str]) -> list[str]:
        found: list[str] = []
        for word in words:
            name, equals, value = word.partition("=")
            if re.match(r"-[\d.]", word) and found and found[-1] in self._spellings.values():
                found[-1] += f"={word}"
            else:
                found.append(self._spellings.get(_plain(name), name) + equals + value)
        return found

    def _refuse(self, word: str) -> NoReturn:
        if not word.startswith("-"):
            raise UsageError(f"{word!r} belongs to no flag. A list has commas and no spaces; see --help")
        bare = {name.lstrip("-").lower(): name for name in self._spellings.values()}
        nearest = difflib.get_close_matches(word.lstrip("-").lower(), bare, n=1)
        raise UsageError(f"unknown flag {word}: " + (f"did you mean {bare[nearest[0]]}?" if nearest else "see --help"))


def _plain(name: str) -> str:
    """CUTLASS also writes `--stride::h`."""
    return name.replace("::", "-").replace("_", "-")


def writable(text: str) -> Path:
    """A path for an output. Nothing is written yet, so that a command that is refused leaves an old file alone."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise UsageError(f"cannot write {text!r}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {text}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {text}: permission denied")
    return path
