"""From the forms of a call's operands to its loop nest. NumPy and numba choose the types, and raise what they raise.

To that end each call is first rehearsed with empty arrays, which also makes numba compile a loop that it lacks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype

from ..runtime.views import packed_strides
from ..scop.rejection import Unsupported
from .nests import Axis, Elementwise, Generalised, Nest, Operand, Reduction, Scan
from .operands import Form, Misfit
from .shapes import Broadcast, Cores, Shape, core_places, loop_order, normalised

_NUMBERS = frozenset(map(np.dtype, "?bBhHiIlLqQfdFD"))

_Forms = Sequence[Form | None]
_Dtypes = tuple[np.dtype[Any], ...]


class Layout(NamedTuple):
    """Of an output that is to be made."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape


@dataclass(frozen=True)
class Plan:
    nest: Nest
    signature: Any
    """numba's, of the body."""
    extents: Mapping[Axis, int]
    read_only: frozenset[int] = frozenset()
    """The arrays that the body gets, and must not write."""

    @property
    def size(self) -> int:
        return math.prod(self.extents.values())

    def layout(self, operand: Operand) -> Layout:
        """As the nest would make it."""
        shape, order = tuple(self.extents.get(axis, 1) for axis in operand.axes), operand.memory_order(self.nest.order)
        strides = packed_strides(tuple(shape[axis] for axis in order), operand.dtype.itemsize)
        return Layout(shape, operand.dtype, tuple(strides[order.index(axis)] for axis in range(len(shape))))


@dataclass(frozen=True)
class Planner:
    """What is known of a ufunc before any call. Its methods raise `Unsupported` for a call that is left to numba."""

    cores: Cores
    inputs: int
    written: frozenset[int]
    """The outputs, and the inputs that the body has declared to write."""
    is_elementwise: bool
    signatures: Mapping[Any, Any]
    """Those that numba has compiled so far."""
    ufunc: Callable[[], Any]
    """Gives NumPy's object, which numba may replace."""

    def call(self, rehearse: Callable[..., Any], forms: _Forms, keywords: Mapping[str, Any]) -> Plan:
        _check(forms, keywords, {"axes", "axis", "casting", "dtype", "order", "signature", "subok"})
        shapes = [form.shape if form else None for form in forms]
        broadcast = Broadcast(self.cores, shapes, core_places(self.cores, self.inputs, keywords))
        axes = list(map(broadcast.axes, range(len(forms))))
        for k in self.written:
            if (form := forms[k]) and not form.is_writable:
                raise Misfit("an operand that it writes is no writable array")
            if k >= self.inputs and not set(axes[k]).issuperset(range(len(broadcast.loops))):
                raise Misfit("an output does not have the shape that the operands are broadcast to")
        signature = self._signature(self._loop(rehearse, forms, keywords))
        if (order := keywords.get("order", "K")) not in (("K", "C", "F") if self.is_elementwise else ("K", "C")):
            raise Unsupported(f"`order={order!r}` is not offloaded")
        operands = (self._operand(k, forms[k], axes[k], type) for k, type in enumerate(self._types(signature)))
        loops = loop_order(broadcast.loops, [(form, axes[k]) for k, form in enumerate(forms) if form], order)
        nest = (Elementwise if self.is_elementwise else Generalised)(tuple(operands), loops)
        arrays = (k for k, each in enumerate(nest.operands) if each.is_array_inside and not each.is_number)
        read_only = (k for k in arrays if (form := forms[k]) and not form.is_writable)
        return Plan(nest, signature, broadcast.extents, frozenset(read_only))

    def _loop(self, rehearse: Callable[..., Any], forms: _Forms, keywords: Mapping[str, Any]) -> _Dtypes:
        """The types of the inner loop that NumPy would run."""
        empty = [form and _empty(form, len(core)) for form, core in zip(forms, self.cores, strict=True)]
        while empty[-1] is None:
            empty.pop()
        rehearse(*empty, **{name: value for name, value in keywords.items() if name not in ("axes", "axis")})
        given = {name: keywords[name] for name in ("signature", "casting") if name in keywords}
        if keywords.get("dtype") is not None:
            given["signature"] = (None,) * self.inputs + (keywords["dtype"],) * (len(forms) - self.inputs)
        return tuple(self.ufunc().resolve_dtypes(tuple(form and (form.weak or form.dtype) for form in forms), **given))

    def _operand(self, position: int, form: Form | None, axes: tuple[Axis, ...], type: Any) -> Operand:
        inner, rank = _dtype(type), getattr(type, "ndim", 0)
        core, is_written = self.cores[position], position in self.written
        if rank != len(core) and (core or rank != 1):
            raise Unsupported("a signature has other dimensions than the layout")
        if is_written and not (rank or self.is_elementwise):
            raise Unsupported("a signature has a number in the place of an array that is written")
        if form and not (is_written and self.is_elementwise):
            _check_cast(form.dtype, inner)
        if form and is_written:
            _check_cast(inner, form.dtype)
        is_number = bool(form and form.is_number)
        dtype = form.dtype if form and not is_number else inner
        return Operand(dtype, inner, axes, bool(rank), is_number, not form, is_written)

    def reduce(self, rehearse: Callable[..., Any], forms: _Forms, keywords: Mapping[str, Any]) -> Plan:
        """The operands are the array, any initial value, and the output."""
        _check(forms, keywords, {"axis", "dtype", "keepdims"})
        assert forms[0]
        rank, given = len(forms[0].shape), keywords.get("axis", 0)
        reduced = normalised(range(rank) if given is None else given if type(given) is tuple else [given], rank)
        array, order, signature = self._folded(rehearse, forms[0], reduced, keywords)
        dtype = _dtype(signature.return_type)
        axes = [None if axis in reduced else axis for axis in range(rank)]
        kept = tuple(axis for axis in axes if axis is not None or keywords.get("keepdims"))
        initial = [Operand(dtype, dtype, is_number=True) for _ in forms[1:-1]]
        nest = Reduction((array, *initial, Operand(dtype, dtype, kept, is_new=True)), order)
        return Plan(nest, signature, dict(enumerate(forms[0].shape)))

    def accumulate(self, rehearse: Callable[..., Any], forms: _Forms, keywords: Mapping[str, Any]) -> Plan:
        _check(forms, keywords, {"axis", "dtype"})
        assert forms[0]
        scanned = normalised([keywords.get("axis", 0)], len(forms[0].shape))
        array, order, signature = self._folded(rehearse, forms[0], scanned, keywords)
        nest = Scan((array, Operand(array.inner, array.inner, array.axes, is_new=True)), order, *scanned)
        return Plan(nest, signature, dict(enumerate(forms[0].shape)))

    def _folded(
        self, rehearse: Callable[..., Any], form: Form, along: Shape, keywords: Mapping[str, Any]
    ) -> tuple[Operand, Shape, Any]:
        """The operand of a reduction or a scan, the order of the loops, and the signature of the body."""
        if not along or not all(form.shape[axis] for axis in along):
            raise Unsupported("there are no elements to combine")
        rehearse(_empty(form, len(form.shape)), **{**keywords, "axis": tuple(axis + 1 for axis in along)})
        given = {"reduction": True, "casting": "unsafe", "signature": (keywords.get("dtype"), None, None)}
        loop = self.ufunc().resolve_dtypes((None, form.dtype, None), **given)
        for inner in loop:
            _check_cast(form.dtype, inner)
        axes = tuple(range(len(form.shape)))
        return Operand(form.dtype, loop[1], axes), loop_order(form.shape, [(form, axes)], "K"), self._signature(loop)

    def _signature(self, loop: _Dtypes) -> Any:
        _check_numbers(loop)
        for signature in list(self.signatures):
            if tuple(map(_dtype, self._types(signature))) == loop:
                return signature
        raise Unsupported("its loop for these types was not compiled from the function")

    def _types(self, signature: Any) -> list[Any]:
        """numba's, of each operand in the body."""
        return [*signature.args, signature.return_type] if self.is_elementwise else [*signature.args]


def _dtype(type: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = as_dtype(types.unliteral(getattr(type, "dtype", type)))
    return dtype


def _empty(form: Form, rank: int) -> Any:
    """It has one axis more, which has no elements."""
    return (form.weak or form.dtype.type)(0) if form.is_number else np.empty((0,) + (1,) * rank, form.dtype)


def _check(forms: _Forms, keywords: Mapping[str, Any], known: Set[str]) -> None:
    for name in keywords.keys() - known:
        raise Unsupported(f"`{name}=` is not offloaded")
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        raise Unsupported("NumPy before version 2 chooses types by the values of numbers")
    _check_numbers(form.dtype for form in forms if form)


def _check_numbers(dtypes: Iterable[np.dtype[Any]]) -> None:
    for dtype in dtypes:
        if dtype not in _NUMBERS:
            raise Unsupported(f"elements of the type {dtype} are not offloaded")


def _check_cast(source: np.dtype[Any], target: np.dtype[Any]) -> None:
    if source.kind == "c" and target.kind != "c":
        raise Unsupported("complex numbers would be cast to real ones")
