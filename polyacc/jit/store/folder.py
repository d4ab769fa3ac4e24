"""The files of the cache. Any fault in one of them, or in the folder, counts as a miss.

    "polyacc\\0" | format version, 4 bytes, little-endian | SHA-256 of the key and the payload | payload

The file's name follows from the key too, so the checksum also exposes a sound entry under a wrong name.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ... import files, timing

VERSION = 1
MOST_BYTES = 256 << 20
MOST_FILES = 2000

_OURS = re.compile(r"[0-9a-f]{32}\.polyacc|\.polyacc-[0-9a-f]{16}")
"""An entry, or one that is being written. No other file is ever removed."""
_T = TypeVar("_T")


@dataclass(frozen=True)
class Folder:
    path: Path

    @staticmethod
    def configured() -> Folder:
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "polyacc")
        return Folder(Path(os.path.abspath(os.path.expanduser(os.environ.get("POLYACC_CACHE_DIR") or default))))

    def _file(self, key: str) -> Path:
        return self.path / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.polyacc"

    def read(self, key: str) -> bytes | None:
        file = self._file(key)
        try:
            content = files.read_bytes(file, MOST_BYTES)
        except (OSError, files.Malformed, MemoryError):
            return None
        payload = memoryview(content)[len(_header(key, b"")) :]
        if not content.startswith(_header(key, payload)):
            return None
        with suppress(OSError):
            os.utime(file)
        return bytes(payload)

    def write(self, key: str, payload: bytes) -> None:
        with suppress(OSError):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            files.write(self._file(key), _header(key, payload) + payload, sync=False)  # the checksum exposes any damage
            self._evict()

    def _evict(self) -> None:
        """Remove the least recently used files until the rest are within the limits."""
        entries = []
        for entry in os.scandir(self.path):
            with suppress(OSError):
                if _OURS.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = 0
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if count > MOST_FILES or total > MOST_BYTES:
                with suppress(OSError):
                    os.unlink(path)


def _header(key: str, payload: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(hashlib.sha256(key.encode()).digest())
    checksum.update(payload)
    return b"polyacc\0" + VERSION.to_bytes(4, "little") + checksum.digest()


@dataclass
class CacheNamespace:
    """The entries of one owner. Without a folder it keeps nothing."""

    owner: str
    folder: Folder | None = None

    def fetch(self, label: str, make: Callable[[], _T], lasting: Callable[[_T], bool] = lambda value: True) -> _T:
        """What was stored under `label`, or else what `make` gives, which is stored if it is `lasting`."""
        if not (folder := self.folder):
            return make()
        key = f"{self.owner} {label}"
        with timing.stage("cache"):
            if payload := folder.read(key):
                stored: _T = pickle.loads(payload)
                return stored
        if lasting(value := make()):
            with timing.stage("cache"):
                folder.write(key, pickle.dumps(value))
        return value
