"""The options of the decorator."""

from __future__ import annotations

import difflib
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ..abi.kernel_names import kernel_name
from ..abi.settings import Config, Settings, Value
from ..abi.target import TargetPolicy
from ..arrays.places import UserStream, checked_device, checked_stream
from ..schedules.script import Script
from . import numba_options

TARGETS = tuple(map(str, TargetPolicy))
MATHS = ("tf32", "f16", "bf16")
_SETTINGS = {each.name: each.metadata for each in fields(Settings)}
OWN = ("target", "exact", "strict", "math", "config", "cache", "lineinfo", "device", "stream")
_KERNEL = re.compile(r"\w+_kernel_(\d+)")


@dataclass(frozen=True)
class Options:
    """Plain data. A new field needs a plain default, which is what older pickles then have."""

    target: str = "auto"
    exact: bool = False
    strict: bool = False
    math: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    cache: bool = False
    lineinfo: bool = False
    script: Script | None = None
    """From `with_schedule`, and no option of the decorator."""
    numba: numba_options.Given = ()
    device: int | None = None
    stream: UserStream | None = None

    @staticmethod
    def checked(**keywords: Any) -> Options:
        """From the decorator's keywords, which are polyacc's own, numba's, or mistakes."""
        given = Options(**{name: keywords[name] for name in OWN if name in keywords})
        others = {name: value for name, value in keywords.items() if name not in OWN}
        for name in others:
            if name not in numba_options.CHECKS:
                known = [*OWN, *(each for each in numba_options.CHECKS if not each.startswith("_"))]
                raise TypeError(f"polyacc.jit has no option `{name}`{_suggestion(name, known)}")
        source, target = "target", keywords.get("target")
        if target is None:
            source, target = "POLYACC_TARGET", os.environ.get("POLYACC_TARGET", "").strip().lower() or "auto"
        if not isinstance(target, str) or target not in TARGETS:
            raise ValueError(f"{source} cannot be {target!r}{_suggestion(str(target), TARGETS)}")
        for name in ("exact", "strict", "cache", "lineinfo"):
            if not isinstance(value := getattr(given, name), bool):
                raise TypeError(f"`{name}` must be True or False, not {value!r}")
        math, config = given.math, keywords.get("config")
        if math is not None and (not isinstance(math, str) or math not in MATHS):
            raise ValueError(f"math cannot be {math!r}. The choices are {', '.join(MATHS)}.")
        if math and given.exact:
            raise ValueError(f'math="{math}" rounds the factors of products, so it cannot go with exact=True')
        shared = numba_options.checked(others)
        if given.exact and dict(shared).get("fastmath"):
            raise ValueError("fastmath lets floating-point operations be rewritten, so it cannot go with exact=True")
        config = checked_config({} if config is None else config)
        device, stream = checked_device(given.device), checked_stream(given.stream)
        return replace(given, target=target, config=config, numba=shared, device=device, stream=stream)

    @property
    def policy(self) -> TargetPolicy:
        return TargetPolicy(self.target)

    def as_key(self) -> str:
        """The same for options that lead to the same code. A fingerprint takes numba's from the dispatcher."""
        relevant = replace(self, config={}, cache=False, numba=(), device=None, stream=None)
        return repr((relevant, Config.of(self.config)))

    def check_kernels(self, function: str) -> None:
        """Raise if `config` has a kernel of another function."""
        for name in self.config:
            if (match := _KERNEL.fullmatch(name)) and name != (ours := kernel_name(function, int(match[1]))):
                raise ValueError(f"config names `{name}`, which is no kernel of `{function}`. Did you mean `{ours}`?")


def checked_config(config: object, kernel: str = "") -> dict[str, Any]:
    where = f"the config of `{kernel}`" if kernel else "config"
    if not isinstance(config, Mapping):
        raise TypeError(f'{where} must be a dict such as {{"stages": 2}}, not {config!r}')
    checked: dict[str, Any] = {}
    for name, value in config.items():
        if not kernel and isinstance(name, str) and _KERNEL.fullmatch(name):
            checked[name] = checked_config(value, name)
        elif name not in _SETTINGS:
            raise ValueError(f"{where} has no setting `{name}`{_suggestion(str(name), list(_SETTINGS))}")
        elif kernel and not _SETTINGS[name].get("per_kernel", True):
            raise ValueError(f"`{name}` holds for a whole function, so it cannot be in {where}")
        elif value is not None:
            checked[name] = _checked_setting(name, value)
    return checked


def _checked_setting(name: str, value: object) -> Value:
    allowed: Sequence[Value] = _SETTINGS[name]["values"]
    if isinstance(value, bool | np.bool_):
        value = bool(value)
    elif isinstance(value, numbers.Integral):
        value = int(value)
    if type(value) is type(allowed[0]) and value in allowed:
        return allowed[allowed.index(value)]
    choices = f"1 to {allowed[-1]}" if isinstance(allowed, range) else ", ".join(map(str, allowed))
    raise ValueError(f"`{name}` cannot be {value!r}. The choices are {choices}.")


def _suggestion(given: str, known: Sequence[str]) -> str:
    near = difflib.get_close_matches(given.lower().replace("gpu", "cuda"), known, 1)
    return f". Did you mean `{near[0]}`?" if near else f". The choices are {', '.join(known)}."
