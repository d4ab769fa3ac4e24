"""What all the formats share: their versions, their errors, and how a file's kind is recognised."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..files import FilePath, Malformed, decoded, read_bytes, shortened

VERSIONS = {"scop": 4, "plan": 7, "device": 1, "binary": 1}
"""The newest of each format, which is the one that is written."""

_MOST_BYTES = {"scop": 32 << 20, "plan": 32 << 20, "device": 1 << 20}
_COMMANDS = {"scop": "extract", "plan": "opt", "device": "query", "binary": "translate"}
_OPENINGS = {"scop": b"polyacc scop", "plan": b"polyacc plan", "device": b"{"}
_MAGIC = {
    "scop": rb"polyacc scop",
    "plan": rb"polyacc plan",
    "device": rb'\{[^{]*"polyacc device"',
    "binary": rb"PK.{28}manifest\.json",
    "npz": rb"PK.{28,200}\.npy",
}


class StageError(ValueError):
    """A file or an input is wrong, or a stage cannot do what is asked. The message needs no traceback."""


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Turn `Malformed` into `path:line: cause`."""
    try:
        yield
    except Malformed as fault:
        line = f":{fault.line}" if fault.line else ""
        raise StageError(f"{os.fspath(path)}{line}: {fault.cause}") from None
    except RecursionError:
        raise StageError(f"{os.fspath(path)}: something in it is nested too deeply") from None
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold what has filled the memory
        raise StageError(f"{os.fspath(path)}: it is too large for the memory that this process may have") from None


def wrong_kind(start: bytes, wanted: str) -> Malformed:
    """The error for a file that begins with `start`."""
    if not start.strip():
        return Malformed("the file is empty")
    names = {"npz": "an .npz file of arrays", "device": "a device description"}
    found = next((kind for kind, mark in _MAGIC.items() if re.match(mark, start, re.DOTALL)), None)
    name = names.get(wanted, f"a polyacc {wanted}")
    if found == wanted or _OPENINGS.get(wanted, b"PK").startswith(start.strip()):
        return Malformed("the file is truncated or damaged")
    what = f"this is {names.get(found, f'a polyacc {found}')}, not" if found else "this is not"
    source = f", which `polyacc {_COMMANDS[wanted]}` writes" if wanted in _COMMANDS else ""
    return Malformed(f"{what} {name}{source}")


def check_version(kind: str, version: object) -> None:
    if type(version) is not int or version < 1:
        raise Malformed(f"the version is {shortened(repr(version))}, and has to be a whole number from 1")
    if version > VERSIONS[kind]:
        raise Malformed(
            f"this {kind} has version {shortened(version)}, from a newer polyacc. "
            f"This one reads up to version {VERSIONS[kind]}"
        )


def read_text(path: FilePath, kind: str) -> str:
    if (content := read_bytes(path, _MOST_BYTES[kind])).startswith(b"PK"):
        raise wrong_kind(content[:400], kind)
    return decoded(content)
