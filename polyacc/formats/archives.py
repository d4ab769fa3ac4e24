"""Zip files, which hold both binaries and arrays."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from struct import error as struct_error

from .files import FilePath, Malformed, wrong_kind

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, struct_error, UnicodeError)


@contextmanager
def opened(path: FilePath, kind: str) -> Iterator[zipfile.ZipFile]:
    """A member's checksum is tested when it has been read to its end."""
    with open(path, "rb") as file:
        start = file.read(400)
        if not start.startswith(b"PK"):
            raise wrong_kind(start, kind)
        try:
            with zipfile.ZipFile(file) as archive:
                if ("manifest.json" in archive.namelist()) != (kind == "binary"):
                    raise wrong_kind(start, kind)
                yield archive
        except (*_DAMAGE, OSError, ValueError):
            raise Malformed("the file is truncated or damaged") from None
