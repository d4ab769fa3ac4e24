"""The arguments of a call, and the function as numba types it for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
from numba.core import errors, registry

from ..jit.call.specialization import Specialization
from ..jit.redecorating import as_function, compiled_with_ir, host_values
from ..tuples import named_leaves
from .errors import DistributionError


@dataclass(frozen=True)
class TypedCall:
    compiled: Specialization
    values: Mapping[str, Any]
    """By parameter."""
    lazy_numbers: frozenset[str]
    """The parameters that are Dask arrays with no axis, and that the function takes for numbers."""


def typed_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TypedCall:
    if not inspect.isfunction(function) and not isinstance(function, registry.CPUDispatcher):
        raise TypeError(f"polyacc.distribute takes a Python function, or one that is decorated, not {function!r}")
    decorated = as_function(function)
    values, omitted = host_values(decorated, args, kwargs)
    for name, value in values.items():
        for path, leaf in named_leaves(name, value):
            _check(decorated.__name__, path, leaf)

    def compiled(as_numbers: bool) -> Specialization:
        given = {name: _stand_in(value, as_numbers) for name, value in values.items() if name not in omitted}
        bound = inspect.BoundArguments(inspect.signature(decorated.py_func), given)
        return compiled_with_ir(decorated, bound.args, bound.kwargs)

    if numbers := frozenset(name for name, value in values.items() if isinstance(value, da.Array) and not value.ndim):
        with suppress(errors.TypingError, TypeError):
            return TypedCall(compiled(as_numbers=True), values, numbers)
    return TypedCall(compiled(as_numbers=False), values, frozenset())


def _stand_in(value: Any, as_number: bool = False) -> Any:
    """Something of the numba type that a Dask array would have once it was computed."""
    if isinstance(value, da.Array):
        array = np.zeros((1,) * value.ndim, value.dtype)
        return array[()] if as_number and not value.ndim else array
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_stand_in, value))
    return value


def _check(function: str, name: str, value: object) -> None:
    if isinstance(value, da.Array):
        if np.isnan(value.shape).any():
            raise DistributionError(
                f"{function}(): the chunks of `{name}` have unknown sizes. Call its `compute_chunk_sizes()` first"
            )
        if value.ndim and type(value._meta) is not np.ndarray:
            kind = type(value._meta).__name__
            raise DistributionError(
                f"{function}(): the chunks of `{name}` are of type {kind}. Make NumPy arrays of them with `map_blocks`"
            )
    elif dask.is_dask_collection(value):
        raise DistributionError(f"{function}(): `{name}` is a {type(value).__name__}. Make a Dask array of it")
