"""Configurations of a function, and their names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..abi.kernel_names import kernel_name
from ..abi.settings import Settings

_PREFIXES = {
    "op_class": "",
    "cta_m": "m",
    "cta_n": "n",
    "cta_k": "k",
    "stages": "stages",
    "split_k_slices": "splitk",
    "threads": "threads",
    "time_steps": "steps",
}
_ORDER = list(dict.fromkeys([*_PREFIXES, *(each.name for each in fields(Settings))]))


@dataclass(frozen=True)
class Variant:
    name: str
    config: dict[str, Any]
    """As `jit(config=...)` takes it."""

    @staticmethod
    def of(function: str, config: Mapping[str, Any]) -> Variant:
        """The name spells out the settings, as `gemm_simt_m128_k16` and `f_no_fusion_kernel1_threads64` do."""
        own = {int(name.rsplit("_", 1)[1]): value for name, value in config.items() if isinstance(value, Mapping)}
        words = list(_words(config))
        for number in sorted(number for number in own if own[number]):
            words += [f"kernel{number}", *_words(own[number])]
        stem = kernel_name(function, 0).removesuffix("_kernel_0")
        return Variant("_".join([stem, *(words or ["default"])]), dict(config))


def _words(settings: Mapping[str, Any]) -> Iterator[str]:
    for name in filter(settings.__contains__, _ORDER):
        value = settings[name]
        yield "no_" * (not value) + name if isinstance(value, bool) else f"{_PREFIXES.get(name, name)}{value}"


def settings_of(config: Mapping[str, Any], kernel: str) -> dict[str, Any]:
    """Those that are given for one kernel."""
    return {**{name: value for name, value in config.items() if name in _ORDER}, **config.get(kernel, {})}


def overruled(config: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Both together. Wherever `fixed` says something, that holds."""
    joined = {**config, **fixed}
    for kernel in (name for name in config if name not in _ORDER):
        free = {name: value for name, value in config[kernel].items() if name not in fixed}
        joined[kernel] = {**free, **fixed.get(kernel, {})}
    return {name: value for name, value in joined.items() if value != {}}
