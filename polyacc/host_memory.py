"""How much memory this machine has."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_QUOTAS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def host_memory() -> int:
    """In bytes. A container may allow less than the machine has."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for quota in _QUOTAS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(quota).read_text()))
    return min(limits)
