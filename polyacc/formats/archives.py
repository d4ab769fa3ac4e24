"""Zip files, which hold both binaries and arrays."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from struct import error as struct_error

from ..files import FilePath, Malformed, too_large
from .common import wrong_kind

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, struct_error, UnicodeError)
_MOST_DIRECTORY_BYTES = 4 << 20
"""About 70,000 members."""
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""With the others, `zipfile` unpacks any amount, however little is asked for."""


class _File(io.BufferedReader):
    """`zipfile` begins by reading the whole directory in one piece, and makes an object of each entry."""

    has_directory = False

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.has_directory and (size or 0) > _MOST_DIRECTORY_BYTES:
            raise too_large(_MOST_DIRECTORY_BYTES, " for the list of its members")
        return super().read(size)


@contextmanager
def opened(path: FilePath, kind: str) -> Iterator[zipfile.ZipFile]:
    """A member's checksum is tested when it has been read to its end."""
    with _File(io.FileIO(os.fspath(path))) as file:
        start = file.read(400)
        if not start.startswith(b"PK"):
            raise wrong_kind(start, kind)
        try:
            with zipfile.ZipFile(file) as archive:
                file.has_directory, names = True, set(archive.namelist())
                if ("manifest.json" in names) != (kind == "binary"):
                    raise wrong_kind(start, kind)
                if len(names) < len(archive.infolist()):
                    raise Malformed("two of its members have the same name")
                if any(entry.compress_type not in _METHODS for entry in archive.infolist()):
                    raise Malformed("it is compressed by another method than deflate")
                yield archive
        except (*_DAMAGE, OSError, ValueError):
            raise Malformed("the file is truncated or damaged") from None
