"""The files in which tuning keeps its winners: one for each function name. See docs/internals/stages.md."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ... import files
from ...abi.kernel_names import plain_name
from ..options import checked_config
from .folder import Folder

VERSION = 1
MOST_BYTES = 16 << 20
"""About 25,000 winners."""
Sizes = dict[str, int]


class Unreadable(Exception):
    """The message completes a sentence that starts with the file's name."""


class OutOfReach(Unreadable):
    """The file may be sound, so it is not to be replaced."""


@dataclass(frozen=True)
class Winner:
    """One winner. The fields up to `sizes` say which calls it is for."""

    body: str
    device: str
    options: dict[str, Any]
    sizes: list[Sizes | None]
    """For each region, or None if the call did not reach it."""
    variant: str
    config: dict[str, Any]
    seconds: float
    default_seconds: float

    @property
    def key(self) -> tuple[object, ...]:
        return self.body, self.device, self.options, self.sizes


def file_for(function: str) -> Path:
    given = os.environ.get("POLYACC_TUNING_DIR")
    folder = Path(os.path.abspath(os.path.expanduser(given))) if given else Folder.configured().path / "tuning"
    return folder / f"{plain_name(function)}.json"


def read(file: Path) -> list[Winner]:
    """The newest first. Raises `Unreadable`."""
    try:
        content = json.loads(files.read_bytes(file, MOST_BYTES))
        if (version := _typed(content["version"], int)) > VERSION:
            raise OutOfReach(f"has version {version}, and this polyacc reads only up to {VERSION}")
        return [_parsed(entry) for entry in _typed(content["choices"], list)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None
    except files.Malformed as fault:
        raise Unreadable(f"cannot be read ({fault.cause})") from None
    except MemoryError:
        raise OutOfReach("is too large for the memory that this process may have") from None
    except KeyError as error:
        raise Unreadable(f"is damaged (it lacks {error})") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise Unreadable(f"is damaged ({files.shortened(error, 200)})") from None


def _parsed(entry: Any) -> Winner:
    saved = Winner(*(entry[each.name] for each in fields(Winner)))
    for value, kind in zip(asdict(saved).values(), (str, str, dict, list, str, dict, float, float), strict=True):
        _typed(value, kind)
    for sizes in filter(lambda sizes: sizes is not None, saved.sizes):
        if not all(abs(_typed(size, int)) <= 1 << 64 for size in _typed(sizes, dict).values()):
            raise ValueError(f"the sizes {sizes} are impossible")
    return Winner(**{**asdict(saved), "config": checked_config(saved.config)})


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TypeError(f"{json.dumps(value)[:40]} is no {kind.__name__}")
    return value


def write(file: Path, winner: Winner) -> None:
    """Add a winner, in place of one for the same calls. Raises `OSError` or `OutOfReach`.

    Readers see the old file or the new. A damaged one is kept beside it. A full one loses its oldest winners.
    """
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _locked(file.parent):
        try:
            others = [each for each in read(file) if each.key != winner.key]
        except OutOfReach:
            raise
        except Unreadable:
            others = []
            file.replace(file.with_suffix(".damaged"))
        choices = list(map(asdict, [winner, *others]))
        while len(text := json.dumps({"version": VERSION, "choices": choices}, indent=2)) >= MOST_BYTES:
            del choices[len(choices) * 9 // 10 :]
        files.write(file, text + "\n")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against other writers, in any process or thread."""
    with (folder / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile
