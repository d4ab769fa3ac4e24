"""The choices that the compiler makes for a kernel, as far as the user has made them instead."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Value = int | bool | str


def _one_of(*values: Value) -> Any:
    return field(default=None, metadata={"values": values})


def _power_of_two(least: int, most: int) -> Any:
    return _one_of(*(1 << k for k in range(least.bit_length() - 1, most.bit_length())))


def _up_to(most: int) -> Any:
    return field(default=None, metadata={"values": range(1, most + 1)})


def _switch(per_kernel: bool = True, default: bool | None = True) -> Any:
    return field(default=default, metadata={"values": (True, False), "per_kernel": per_kernel})


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the compiler. A mapping replaces a value that does not fit by the nearest that does."""

    cta_m: int | None = _power_of_two(4, 1024)
    """The rows of a tile."""
    cta_n: int | None = _power_of_two(4, 4096)
    """The columns of a tile."""
    cta_k: int | None = _power_of_two(4, 1024)
    """The iterations of the inner loop that are staged or packed at a time."""
    stages: int | None = _up_to(8)
    """The chunks of operands that are in shared memory or on their way there."""
    split_k_slices: int | None = _up_to(1024)
    """The blocks that share each reduction."""
    op_class: str | None = _one_of("simt", "tensorop")
    threads: int | None = _power_of_two(32, 1024)
    """Of a block whose threads have no tile."""
    time_steps: int | None = _up_to(64)
    """Of a stencil, in one time tile."""

    tiles: bool = _switch()
    transposition: bool = _switch()
    teams: bool = _switch()
    shared_histograms: bool = _switch()
    plane_streaming: bool = _switch()
    narrow_indices: bool = _switch()
    graphs: bool = _switch()

    # These decide which kernels there are, or lie around them, so they hold for a whole function.
    fusion: bool = _switch(per_kernel=False)
    one_pass: bool | None = _switch(per_kernel=False, default=None)
    """True takes it at any size."""
    index_set_splitting: bool = _switch(per_kernel=False)
    blocking: bool = _switch(per_kernel=False)
    one_block: bool = _switch(per_kernel=False)
    time_tiles: bool = _switch(per_kernel=False)
    wavefronts: bool = _switch(per_kernel=False)
    pinned_staging: bool = _switch(per_kernel=False)
    partial_copies: bool = _switch(per_kernel=False)


@dataclass(frozen=True)
class Config:
    """The settings of one function."""

    everywhere: Settings = field(default_factory=Settings)
    kernels: tuple[tuple[str, Settings], ...] = ()
    """Those that differ, by the kernel's name."""

    @staticmethod
    def of(given: Mapping[str, Any]) -> Config:
        """From the checked form of `polyacc.jit(config=...)`."""
        everywhere = Settings(**{name: value for name, value in given.items() if not isinstance(value, Mapping)})
        own = {name: replace(everywhere, **value) for name, value in given.items() if isinstance(value, Mapping)}
        return Config(everywhere, tuple(sorted(own.items())))

    def for_kernel(self, name: str) -> Settings:
        return dict(self.kernels).get(name, self.everywhere)
