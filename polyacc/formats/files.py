"""What all the formats share: their errors, their versions, and how files are read and written."""

from __future__ import annotations

import codecs
import io
import os
import re
import secrets
import stat
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

VERSIONS = {"scop": 2, "plan": 2, "device": 1, "binary": 1}
"""The newest of each format, which is the one that is written."""

FilePath = str | os.PathLike[str]

_MOST_BYTES = {"scop": 32 << 20, "plan": 32 << 20, "device": 1 << 20}
_CHUNK_BYTES = 1 << 20
_LONGEST_CAUSE = 450
_MAKERS = {"scop": "extract", "plan": "opt", "device": "query", "binary": "translate"}
_OPENINGS = {"scop": b"polyacc scop", "plan": b"polyacc plan", "device": b"{"}
_MARKS = {
    "scop": rb"polyacc scop",
    "plan": rb"polyacc plan",
    "device": rb'\{[^{]*"polyacc device"',
    "binary": rb"PK.{28}manifest\.json",
    "npz": rb"PK.{28,200}\.npy",
}


class StageError(ValueError):
    """A file or an input is wrong, or a stage cannot do what is asked. The message needs no traceback."""


class Malformed(Exception):
    """A fault in a file, found by code that does not know the file's name."""

    def __init__(self, cause: str, line: int = 0) -> None:
        if len(cause) > _LONGEST_CAUSE:  # it quotes a name, which may have any length
            cause = f"{cause[: _LONGEST_CAUSE // 2]}...{cause[-_LONGEST_CAUSE // 2 :]}"
        super().__init__(cause, line)
        self.cause, self.line = cause, line


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Turn `Malformed` into `path:line: cause`."""
    try:
        yield
    except Malformed as fault:
        raise StageError(f"{os.fspath(path)}{f':{fault.line}' * bool(fault.line)}: {fault.cause}") from None
    except RecursionError:
        raise StageError(f"{os.fspath(path)}: something in it is nested too deeply") from None
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold what has filled the memory
        raise StageError(f"{os.fspath(path)}: it is too large for the memory that this process may have") from None


def shortened(value: object, most: int = 60) -> str:
    text = " ".join(str(value).split(maxsplit=most)[:most])
    return text if len(text) <= most else text[: most - 3] + "..."


def wrong_kind(start: bytes, wanted: str) -> Malformed:
    """The error for a file that begins with `start`."""
    if not start.strip():
        return Malformed("the file is empty")
    names = {"npz": "an .npz file of arrays", "device": "a device description"}
    found = next((kind for kind, mark in _MARKS.items() if re.match(mark, start, re.DOTALL)), None)
    name = names.get(wanted, f"a polyacc {wanted}")
    if found == wanted or _OPENINGS.get(wanted, b"PK").startswith(start.strip()):
        return Malformed("the file is truncated or damaged")
    what = f"this is {names.get(found, f'a polyacc {found}')}, not" if found else "this is not"
    return Malformed(f"{what} {name}" + (f", which `polyacc {_MAKERS[wanted]}` writes" if wanted in _MAKERS else ""))


def check_version(kind: str, version: object) -> None:
    if type(version) is not int or version < 1:
        raise Malformed(f"the version is {shortened(repr(version))}, and has to be a whole number from 1")
    if version > VERSIONS[kind]:
        raise Malformed(
            f"this {kind} has version {shortened(version)}, from a newer polyacc. "
            f"This one reads up to version {VERSIONS[kind]}"
        )


def too_large(most: int, of_what: str = "") -> Malformed:
    return Malformed(f"the file is too large: the limit is {most >> 20} MiB{of_what}")


def read_bytes(path: FilePath, most: int) -> bytes:
    """Raises `Malformed` if there are more. The file may be a pipe without end."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= most:
            content = io.BytesIO()
            while content.tell() <= most:
                if not content.write(file.read(_CHUNK_BYTES)):
                    return content.getvalue()
    raise too_large(most)


def read_text(path: FilePath, kind: str) -> str:
    """In any of the encodings of a Windows editor, and with any line ends."""
    if (content := read_bytes(path, _MOST_BYTES[kind])).startswith(b"PK"):
        raise wrong_kind(content[:400], kind)
    if (text := decoded(content)) is None:
        raise Malformed("this is truncated or damaged, or is not text")
    return text


def decoded(content: bytes) -> str | None:
    """UTF-8, UTF-16 with its mark, or else what Windows calls ANSI. A Ctrl-Z at the end is dropped."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_binary = re.search(rb"[\0-\x08]", content)
    for encoding in ["utf-16"] if is_wide else ["utf-8-sig"] + ["cp1252"] * (not is_binary):
        with suppress(UnicodeDecodeError):
            return content.decode(encoding).removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return None


@contextmanager
def writing(path: FilePath) -> Iterator[BinaryIO]:
    """The file appears whole when the block ends, or stays as it was. A pipe or a terminal is written directly."""
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if mode is not None and not stat.S_ISREG(mode):
        with open(path, "wb") as stream:
            yield stream
        return
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".polyacc-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            os.chmod(draft, stat.S_IMODE(mode))
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def write(path: FilePath, content: str | bytes) -> None:
    with writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
