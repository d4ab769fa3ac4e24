"""The arguments of a problem, which every call finds as they were made."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

FORMAT_VERSION = 1

Values: TypeAlias = dict[str, Any]
"""The arrays among the arguments and the parts of the result, by name."""


class Workspace:
    """Calls work on the arguments themselves, so that strides and overlaps are those that the maker gave."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments
        names = list(inspect.signature(function).parameters)
        names += (f"argument{number}" for number in range(len(names), len(arguments)))
        self._leaves = dict(leaf for pair in zip(names, arguments, strict=False) for leaf in _leaves(*pair))
        self._initial = {name: _copy(value) for name, value in self._leaves.items() if _is_writable(value)}

    @property
    def dtypes(self) -> set[np.dtype[Any]]:
        return {value.dtype for value in self._leaves.values() if isinstance(value, np.ndarray)}

    def reset(self) -> None:
        for name, value in self._initial.items():
            self._leaves[name][... if isinstance(value, np.ndarray) else slice(None)] = value

    def results(self, returned: Any) -> Values:
        """A copy of all that a call could have changed, with what it returned."""
        values = {name: self._leaves[name] for name in self._initial}
        values |= {name: value for name, value in _leaves("result", returned) if value is not None}
        return {name: _copy(value) for name, value in values.items()}

    def save(self, path: Path, outcomes: Mapping[str, Values]) -> None:
        """An `.npz` file with the keys `input_A`, and `OUTCOME_A` for each of the outcomes."""
        groups = {"input": self._leaves | self._initial, **outcomes}
        arrays = {f"{group}_{name}": value for group, values in groups.items() for name, value in values.items()}
        plain: dict[str, Any] = {name: value for name, value in arrays.items() if is_numeric(value)}
        np.savez(path, format_version=FORMAT_VERSION, **plain)


def is_numeric(value: Any) -> bool:
    """Whether NumPy can hold it without objects."""
    try:
        return not np.asarray(value).dtype.hasobject
    except ValueError:
        return False


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple) or (isinstance(value, list) and value and isinstance(value[0], np.ndarray)):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    else:
        yield name, value


def _is_writable(value: Any) -> bool:
    return value.flags.writeable if isinstance(value, np.ndarray) else isinstance(value, list)


def _copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, np.ndarray | list) else value
