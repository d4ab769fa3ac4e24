"""From the forms of a call's operands to its loop nest. NumPy and numba choose the types, and raise what they raise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype

from ..runtime.views import packed_strides
from ..scop.rejection import Unsupported
from .nests import Nest, Operand
from .operands import Form, Misfit
from .shapes import Cores, Extents, Shape, extents_of, loop_order, loop_part

_KEYWORDS = frozenset({"casting", "dtype", "order", "signature", "subok"})
_NUMBERS = frozenset(map(np.dtype, "?bBhHiIlLqQfdFD"))


@dataclass(frozen=True)
class Layout:
    """Of an output that is to be made."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape


@dataclass(frozen=True)
class Planner:
    """What is known of a ufunc before any call."""

    cores: Cores
    inputs: int
    writable: frozenset[int]
    """The inputs that the body has declared to write."""
    is_elementwise: bool

    def extents(self, forms: Sequence[Form | None]) -> Extents:
        extents = extents_of(self.cores, [form.shape if form else None for form in forms])
        for k, form in enumerate(forms):
            if form and self.is_written(k) and not form.is_writable:
                raise Misfit("an operand that it writes is no writable array")
            if form and k >= self.inputs and loop_part(form.shape, self.cores[k]) != extents.loops:
                raise Misfit("an output does not have the shape that the operands are broadcast to")
        return extents

    def is_written(self, position: int) -> bool:
        return position >= self.inputs or position in self.writable

    def rehearse(self, call: Callable[..., Any], forms: Sequence[Form | None], keywords: Mapping[str, Any]) -> None:
        """Make numba's call with empty arrays. It compiles what it lacks, or raises."""
        for name in keywords.keys() - _KEYWORDS:
            raise Unsupported(f"`{name}=` is not offloaded")
        if np.lib.NumpyVersion(np.__version__) < "2.0.0":
            raise Unsupported("NumPy before version 2 chooses types by the values of numbers")
        _check_numbers([form.dtype for form in forms if form])
        empty = [form and _empty(form, core) for form, core in zip(forms, self.cores, strict=True)]
        while empty[-1] is None:
            empty.pop()
        call(*empty, **keywords)

    def loop(self, ufunc: Any, forms: Sequence[Form | None], keywords: Mapping[str, Any]) -> tuple[np.dtype[Any], ...]:
        """The types of the inner loop that NumPy would run."""
        given = {name: keywords[name] for name in ("signature", "casting") if name in keywords}
        if keywords.get("dtype") is not None:
            given["signature"] = (None,) * self.inputs + (keywords["dtype"],) * (len(forms) - self.inputs)
        dtypes = tuple(form and (form.weak or form.dtype) for form in forms)
        loop: tuple[np.dtype[Any], ...] = ufunc.resolve_dtypes(dtypes, **given)
        _check_numbers(loop)
        for k, (form, inner) in enumerate(zip(forms, loop, strict=True)):
            kinds = {form.dtype.kind == "c", inner.kind == "c"} if form else set()
            if len(kinds) == 2 and (inner.kind != "c" or self.is_written(k)):
                raise Unsupported("an operand is cast between complex and real numbers")
        return loop

    def nest(self, forms: Sequence[Form | None], extents: Extents, signature: Any, order: Any) -> Nest:
        loops, operands = extents.loops, []
        if order not in ("K", "C") and not self.is_elementwise:
            raise Unsupported(f"`order={order!r}` is not offloaded")
        for k, (form, core, type) in enumerate(zip(forms, self.cores, self.types(signature), strict=True)):
            inner, rank = as_dtype(getattr(type, "dtype", type)), getattr(type, "ndim", 0)
            if rank != len(core) and (core or rank != 1):
                raise Unsupported("a signature has other dimensions than the layout")
            if not rank and self.is_written(k) and not self.is_elementwise:
                raise Unsupported("a signature has a number in the place of an array that is written")
            own = loop_part(form.shape, core) if form else loops
            axes = tuple(axis if n == loops[axis] else None for axis, n in enumerate(own, len(loops) - len(own)))
            is_number = bool(form and form.is_number)
            dtype = form.dtype if form and not is_number else inner
            operands.append(Operand(dtype, inner, axes, core, bool(rank), is_number, not form, self.is_written(k)))
        return Nest(tuple(operands), loop_order(self.cores, forms, order), self.is_elementwise)

    def types(self, signature: Any) -> list[Any]:
        """numba's, of each operand in the body."""
        return [*signature.args, types.unliteral(signature.return_type)] if self.is_elementwise else [*signature.args]

    def dtypes(self, signature: Any) -> tuple[np.dtype[Any], ...]:
        return tuple(as_dtype(getattr(type, "dtype", type)) for type in self.types(signature))


def layout_of(operand: Operand, order: Shape, extents: Extents) -> Layout:
    """As the nest would make it."""
    shape = (*extents.loops, *(extents.cores[name] for name in operand.core))
    axes = (*order, *range(len(order), len(shape)))
    strides = packed_strides(tuple(shape[axis] for axis in axes), operand.dtype.itemsize)
    return Layout(shape, operand.dtype, tuple(strides[axes.index(axis)] for axis in range(len(shape))))


def _empty(form: Form, core: Sequence[str]) -> Any:
    if form.is_number:
        return (form.weak or form.dtype.type)(0)
    return np.empty((0,) + (1,) * len(core), form.dtype)


def _check_numbers(dtypes: Sequence[np.dtype[Any]]) -> None:
    for dtype in dtypes:
        if dtype not in _NUMBERS:
            raise Unsupported(f"elements of the type {dtype} are not offloaded")
