"""The arguments of a problem, which every call finds as they were made."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..jit.call.arguments import snapshot
from ..jit.call.generators import snapshot_of_random
from ..runtime.dtypes import storable
from .verification import Values, is_numeric, named_parts

FORMAT_VERSION = 1


class Workspace:
    """Calls work on the arguments themselves, so that strides and overlaps are those that the maker gave."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments
        names = list(inspect.signature(function).parameters)
        names += (f"argument{number}" for number in range(len(names), len(arguments)))
        self._named = dict(zip(names, arguments, strict=False))
        self._restorers = [*snapshot(arguments), *snapshot_of_random()]

    def _leaves(self) -> Values:
        return dict(leaf for pair in self._named.items() for leaf in named_parts(*pair))

    @property
    def dtypes(self) -> set[np.dtype[Any]]:
        return {value.dtype for value in self._leaves().values() if isinstance(value, np.ndarray)}

    def reset(self) -> None:
        for restore in self._restorers:
            restore()

    def results(self, returned: Any) -> Values:
        """A copy of all that a call could have changed, with what it returned."""
        values = {name: value for name, value in self._leaves().items() if _is_writable(value)}
        values |= {name: value for name, value in named_parts("result", returned) if value is not None}
        return {name: _copy(value) for name, value in values.items()}

    def save(self, path: Path, outcomes: Mapping[str, Values]) -> None:
        """An `.npz` file with the keys `input_A`, and `OUTCOME_A` for each of the outcomes. It resets the arguments."""
        self.reset()
        groups = {"input": self._leaves(), **outcomes}
        arrays = {f"{group}_{name}": value for group, values in groups.items() for name, value in values.items()}
        plain: dict[str, Any] = {name: storable(value) for name, value in arrays.items() if is_numeric(value)}
        np.savez(path, format_version=FORMAT_VERSION, **plain)


def _is_writable(value: Any) -> bool:
    return value.flags.writeable if isinstance(value, np.ndarray) else isinstance(value, list)


def _copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, np.ndarray | list) else value
