"""The arguments of a call: short errors for wrong ones, and a way to put them back as they were."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any

import numpy as np
from numba.core import errors, types

from ...arrays.protocols import speaks_a_protocol
from ..narrow_types import is_narrow, type_of


class ArgumentError(errors.TypingError, TypeError):
    """Whoever catches what numba would have raised catches this too."""


def bind(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[dict[str, Any], set[str]]:
    """The value of each parameter, and the parameters that have their default."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}(): {error}") from None
    optional = {name for name, parameter in signature.parameters.items() if parameter.default is not parameter.empty}
    omitted = optional - set(bound.arguments)
    bound.apply_defaults()
    return dict(bound.arguments), omitted


def check_types(function: Callable[..., Any], values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if problem := _problem(value):
            raise ArgumentError(f"{function.__name__}(): `{name}` is {problem}") from None


def _problem(value: object) -> str | None:
    """What a value is, if numba cannot compile for it."""
    try:
        kind = type_of(value)
    except (ValueError, errors.NumbaError):
        kind = None
    if isinstance(value, list) and value and is_narrow(value[0]):
        return f"a list with elements of {getattr(value[0], 'dtype', 'a narrow float')}. Pass a tuple or an array."
    if kind is not None and getattr(kind, "dtype", None) not in (types.pyobject, types.float16):
        return None
    if type(value) is np.ndarray:
        return f"an array of {value.dtype}, which numba cannot compile for. Convert it with `astype`."
    if isinstance(value, list) and any(speaks_a_protocol(item) and type(item) is not np.ndarray for item in value):
        return "a list of another library's arrays. Pass a tuple of them."
    advice = " Pass `np.asarray` of it." if hasattr(value, "__array__") or isinstance(value, list) else ""
    return f"of type {type(value).__name__}, and numba cannot compile for this value.{advice}"


def mismatch(dispatcher: Any, kinds: Sequence[Any]) -> TypeError:
    """The error for arguments that fit none of the declared signatures. It is about the one that fits best."""
    function, converts = dispatcher.py_func, dispatcher.typingctx.can_convert

    def complaints(declared: Sequence[Any]) -> list[str]:
        triples = zip(inspect.signature(function).parameters, kinds, declared, strict=False)
        return [f"`{name}` is {given}, not {wanted}" for name, given, wanted in triples if not converts(given, wanted)]

    fewest = min(map(complaints, dispatcher.signatures), key=len, default=[])
    return TypeError("; ".join([f"{function.__name__}() has no signature for these arguments", *fewest]))


def snapshot(value: object) -> Iterator[Callable[[], object]]:
    """Copy what a compiled function could change in `value`. Calling the results puts it back."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            yield partial(operator.setitem, value, ..., value.copy())
        return
    if isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, MutableMapping):
        yield value.clear
        yield partial(value.update, dict(value))
        value = tuple(value.values())
    elif isinstance(value, MutableSequence):
        yield value.clear
        yield from (partial(value.append, item) for item in value)
        value = tuple(value)
    if isinstance(value, tuple):
        for item in value:
            yield from snapshot(item)
