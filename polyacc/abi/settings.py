"""The choices that the compiler makes for a kernel, as far as the user has made them instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Value = int | bool | str


def _one_of(values: Sequence[Value], help: str, default: bool | None = None, per_kernel: bool = True) -> Any:
    return field(default=default, metadata={"values": values, "help": help, "per_kernel": per_kernel})


def _power_of_two(least: int, most: int, help: str) -> Any:
    return _one_of(tuple(1 << k for k in range(least.bit_length() - 1, most.bit_length())), help)


def _up_to(most: int, help: str) -> Any:
    return _one_of(range(1, most + 1), help)


def _switch(help: str, per_kernel: bool = True) -> Any:
    return _one_of((True, False), help, default=True, per_kernel=per_kernel)


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the compiler. A mapping replaces a value that does not fit by the nearest that does."""

    cta_m: int | None = _power_of_two(4, 1024, "the rows of a tile")
    cta_n: int | None = _power_of_two(4, 4096, "the columns of a tile")
    cta_k: int | None = _power_of_two(4, 1024, "the iterations of the inner loop that are staged at a time")
    stages: int | None = _up_to(8, "the chunks of operands that are in shared memory or on their way")
    split_k_slices: int | None = _up_to(1024, "the blocks that share each reduction")
    op_class: str | None = _one_of(("simt", "tensorop"), "simt, or tensorop for tensor cores")
    threads: int | None = _power_of_two(32, 1024, "the threads of a block that has no tile")
    time_steps: int | None = _up_to(64, "the steps of a stencil in one time tile")

    tiles: bool = _switch("compute products and the like in tiles")
    transposition: bool = _switch("pass strided accesses through shared memory")
    teams: bool = _switch("let several threads share an inner loop")
    shared_histograms: bool = _switch("give each block or task a copy of a histogram")
    plane_streaming: bool = _switch("keep a stencil's neighbouring planes in registers")
    narrow_indices: bool = _switch("compute indices in 32 bits where they fit")
    graphs: bool = _switch("replay recurring launches as CUDA graphs")

    # These decide which kernels there are, or lie around them, so they hold for a whole function.
    fusion: bool = _switch("merge neighbouring kernels", per_kernel=False)
    one_pass: bool | None = _one_of(
        (True, False), "do several sweeps over a matrix in one; true does so at any size", per_kernel=False
    )
    index_set_splitting: bool = _switch("cut a statement into pieces that are each parallel", per_kernel=False)
    blocking: bool = _switch("run the steps of a factorisation 32 at a time", per_kernel=False)
    one_block: bool = _switch("run many steps of short loops in a single block", per_kernel=False)
    time_tiles: bool = _switch("run several time steps on each tile of a stencil", per_kernel=False)
    wavefronts: bool = _switch("run diagonals of tiles where no loop is parallel", per_kernel=False)
    pinned_staging: bool = _switch("make large copies through pinned memory", per_kernel=False)
    partial_copies: bool = _switch("copy only the part of an array that is touched", per_kernel=False)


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
