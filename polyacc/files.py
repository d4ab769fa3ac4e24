"""Reading a file of bounded size, and writing a file atomically."""

from __future__ import annotations

import hashlib
import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 20
_LONGEST_CAUSE = 450


class Malformed(Exception):
    """A fault in a file, found by code that does not know the file's name."""

    def __init__(self, cause: str, line: int = 0) -> None:
        if len(cause) > _LONGEST_CAUSE:  # it quotes a name, which may have any length
            cause = f"{cause[: _LONGEST_CAUSE // 2]}...{cause[-_LONGEST_CAUSE // 2 :]}"
        super().__init__(cause, line)
        self.cause, self.line = cause, line


def shortened(value: object, most: int = 60) -> str:
    """A value from a file, on one line and short enough to quote in a message."""
    text = " ".join(str(value).split(maxsplit=most)[:most])
    return text if len(text) <= most else text[: most - 3] + "..."


def too_large(most: int, of_what: str = "") -> Malformed:
    return Malformed(f"the file is too large: the limit is {most >> 20} MiB{of_what}")


def read_bytes(path: FilePath, most: int) -> bytes:
    """Raises `Malformed` if the file has more than `most` bytes. It may be an endless pipe."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= most:
            content = io.BytesIO()
            while content.tell() <= most:
                if not content.write(file.read(_CHUNK_BYTES)):
                    return content.getvalue()
    raise too_large(most)


def decoded(content: bytes) -> str:
    """The text as any editor saves it, with Unix line ends and without a final Ctrl-Z.

    Latin-1 accepts any bytes, so a file that is not text is left for its parser to refuse.
    """
    from bs4 import UnicodeDammit  # slow to import

    if not content:  # for which it would log a warning
        return ""
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup
    if text is None:  # it swallows every exception, and Latin-1 can fail in no other way
        raise MemoryError
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def writing(path: FilePath, *, sync: bool = True) -> Iterator[BinaryIO]:
    """The file appears whole when the block ends, or stays as it was. A pipe or a terminal is written directly.

    Without `sync`, a power failure may leave the file damaged.
    """
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if mode is not None and not stat.S_ISREG(mode):
        with open(path, "wb") as stream:
            yield stream
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".polyacc-{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if mode is not None:
            os.chmod(temporary, stat.S_IMODE(mode))
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def write(path: FilePath, content: str | bytes, *, sync: bool = True) -> None:
    with writing(path, sync=sync) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@cache
def source_digest(*patterns: str) -> str:
    """Of those of polyacc's own source files that match the glob patterns."""
    paths = sorted(path for pattern in patterns for path in Path(__file__).parent.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.suffix in (".py", ".ll"))).hexdigest()
