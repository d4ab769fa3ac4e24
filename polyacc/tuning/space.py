"""The settings that are worth trying: a fixed list to pick from, and the moves of the guided search."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..abi.chip import Chip
from ..abi.settings import Settings, Value

Change = dict[str, Value]

_FIELDS = {each.name: each for each in fields(Settings)}
_TILE = ("op_class", "cta_m", "cta_n", "cta_k", "stages")
_LISTED: dict[str, Sequence[Value]] = {
    "cta_m": (32, 64, 128),
    "cta_n": (32, 64, 128),
    "cta_k": (16, 32),
    "stages": (2, 3),
    "split_k_slices": (1, 2, 4, 8, 16, 32),
    "threads": (64, 128, 256, 512, 1024),
    "time_steps": (2, 4, 8, 16),
}
_LISTED_FOR_CPU = {**_LISTED, **dict.fromkeys(("cta_m", "cta_n", "cta_k"), (64, 256, 1024))}
_SCALED = ("time_steps", "cta_m", "cta_n", "split_k_slices", "threads", "cta_k")
"""Those that tend to matter most come first."""
_MIDDLE: dict[str, Any] = {"time_steps": 8, "cta_m": 64, "cta_n": 64, "split_k_slices": 4, "threads": 256, "cta_k": 16}
_KERNEL_SWITCHES = ("tiles", "shared_histograms")
_GPU_KERNEL_SWITCHES = (*_KERNEL_SWITCHES, "teams", "transposition", "plane_streaming")
_FUNCTION_SWITCHES = ("time_tiles", "one_block", "one_pass", "wavefronts", "blocking", "fusion", "index_set_splitting")
_REGISTER_BYTES = 128 << 10
"""Half of a multiprocessor's, which is what the sums of a tile may take."""


@dataclass(frozen=True)
class BuiltKernel:
    """A kernel as it was compiled. Two that are equal do the same work in the same way."""

    name: str
    summary: str
    launch: tuple[int | None, ...]
    settings: tuple[tuple[str, Value | None], ...]
    """The settings that apply to it. None stands for a value that differs from launch to launch."""
    itemsize: int
    """The bytes of an element of the narrowest array that it may use."""


@dataclass(frozen=True)
class Space:
    chip: Chip | None
    """None for the CPU."""

    def fits(self, kernel: BuiltKernel, change: Change) -> bool:
        """Whether the device has room for the tile. The compiler would only cut down one that it has not."""
        tile: dict[str, Any] = {**dict(kernel.settings), **change}
        if not self.chip or not all(map(tile.get, _TILE)):
            return True
        rows, columns = tile["cta_m"], tile["cta_n"]
        staged = tile["stages"] * tile["cta_k"] * (rows + columns) * kernel.itemsize
        return bool(staged <= self.chip.shared_bytes and rows * columns * max(kernel.itemsize, 4) <= _REGISTER_BYTES)

    def listed(self, kernel: BuiltKernel) -> Iterator[Change]:
        """All combinations of a tile's settings, and each other setting by itself."""
        has = dict(kernel.settings)
        classes = list(dict.fromkeys((has.get("op_class") or "simt", "simt")))  # tensor cores are the default, if any
        values = {**(_LISTED if self.chip else _LISTED_FOR_CPU), "op_class": classes}
        tile = [name for name in _TILE if name in has]
        changes = [dict(zip(tile, each, strict=True)) for each in itertools.product(*(values[name] for name in tile))]
        changes += ({name: value} for name in values if name in has and name not in tile for value in values[name])
        changes += ({name: False} for name in _GPU_KERNEL_SWITCHES if has.get(name))
        return (change for change in changes if change and self.fits(kernel, change))

    def moves(self, kernel: BuiltKernel) -> Iterator[tuple[str, Change]]:
        """The kernel's neighbours, coarse steps before fine ones. Each has a label for the direction that it takes."""
        return ((label, change) for label, change in self._moves(dict(kernel.settings)) if self.fits(kernel, change))

    def _moves(self, has: Mapping[str, Any]) -> Iterator[tuple[str, Change]]:
        if has.get("tiles") and not self.chip:  # the CPU's register tiles are of one size, which thin shapes waste
            yield "tiles", {"tiles": False}
        for factor, name in itertools.product((1 / 4, 4, 1 / 2, 2), filter(has.__contains__, _SCALED)):
            yield from _scaled(has, {name: factor})
        if "cta_m" in has and "cta_n" in has:
            for rows, columns in itertools.product((1 / 2, 2), repeat=2):
                yield from _scaled(has, {"cta_m": rows, "cta_n": columns})
        for name in (name for name in _SCALED if has.get(name, 0) is None):
            yield "middle", {name: _MIDDLE[name]}
        for step in (1, -1):
            if has.get("stages") and has["stages"] + step in _FIELDS["stages"].metadata["values"]:
                yield f"stages {step}", {"stages": has["stages"] + step}
        if has.get("op_class") == "tensorop":
            yield "simt", {"op_class": "simt"}
        for name in _GPU_KERNEL_SWITCHES if self.chip else _KERNEL_SWITCHES:
            yield name, {name: False}


def _scaled(has: Mapping[str, Any], factors: Mapping[str, float]) -> Iterator[tuple[str, Change]]:
    change: Change = {}
    for name, factor in factors.items():
        wanted = (has[name] or _MIDDLE[name]) * factor
        change[name] = min(_FIELDS[name].metadata["values"], key=lambda value: abs(value - wanted))
    if all(value != has[name] for name, value in change.items()):
        yield str(factors), change


def restructurings() -> list[Change]:
    """The switches that decide which kernels there are."""
    return [{name: on} for name in _FUNCTION_SWITCHES for on in (False, True) if on != _FIELDS[name].default]


def settings_of(config: Mapping[str, Any], kernel: str) -> dict[str, Any]:
    """The settings that apply to one kernel: the function's, and its own."""
    return {**{name: value for name, value in config.items() if name in _FIELDS}, **config.get(kernel, {})}


def overruled(config: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two configurations. Where they differ, `fixed` wins."""
    joined = {**config, **fixed}
    for kernel in (name for name in config if name not in _FIELDS):
        free = {name: value for name, value in config[kernel].items() if name not in fixed}
        joined[kernel] = {**free, **fixed.get(kernel, {})}
    return {name: value for name, value in joined.items() if value != {}}
