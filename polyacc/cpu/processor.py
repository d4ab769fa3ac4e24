"""What the mappings need to know of the host."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Processor:
    """Code that is made for one of these runs on any other, only more slowly."""

    vector_bytes: int
    registers: int
    """For vectors."""
    cores: int

    @property
    def has_quick_masks(self) -> bool:
        """With AVX-512, a masked store costs no more than a whole one."""
        return self.vector_bytes == 64


@cache
def host() -> Processor:
    features, cores = llvm.get_host_cpu_features(), os.cpu_count() or 1
    if features.get("avx512f"):
        return Processor(64, 32, cores)
    if features.get("avx"):
        return Processor(32, 16, cores)
    return Processor(16, 32 if llvm.get_process_triple().startswith(("aarch64", "arm64")) else 16, cores)
