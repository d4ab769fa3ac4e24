"""Host code that takes the members of a region's inputs, for its frame, and stores those that the region assigns."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba.core import cgutils, types
from numba.cpython.listobj import ListInstance
from numba.experimental.jitclass.base import _mangle_attr
from numba.np.arrayobj import populate_array

from ...runtime.views import packed_strides
from ..call.members import Field, Member, Part, Row, Step
from .lowering.array_lists import ROWS, elements_type
from .lowering.markers import I64
from .lowering.records import field_type
from .lowering.values import Typed

_SAMPLES = 8
"""So many arrays of a list tell the cost model how long they are. Host code may come here once for each of them."""


class Members:
    """No value gets a reference of its own."""

    def __init__(self, context: Any, builder: Any, arguments: Sequence[Typed], parameters: Set[int]) -> None:
        self._context, self._builder, self._arguments, self._parameters = context, builder, arguments, parameters

    def get(self, member: Member) -> Typed:
        """A single record has no owner. If it is a parameter it outlasts the call, as a read-only array is taken to."""
        if blank := member.blank:
            return self._context.get_constant_null(blank.type), blank.type
        value, type = self._arguments[member.argument]
        is_kept = member.argument in self._parameters and isinstance(type, types.Record)
        for step in member.path:
            value, type = self._step(value, type, step)
        return value, type.copy(readonly=True) if is_kept and isinstance(type, types.Array) else type

    def set(self, member: Member, value: Any) -> None:
        """A plain field of an instance."""
        *path, name = member.path
        setattr(self._fields(*self.get(Member(member.argument, tuple(path)))), _mangle_attr(name), value)

    def _step(self, value: Any, type: Any, step: Step) -> Typed:
        builder = self._builder
        if isinstance(step, Field):
            return self._field(value, type, step)
        if isinstance(step, int):
            return builder.extract_value(value, step), type[step]
        if isinstance(type, types.NumPyRandomGeneratorType):
            return builder.ptrtoint(self._context.make_helper(builder, type, value).parent, I64), types.intp
        if step is Part.IDENTITY:
            address = value if isinstance(type, types.Record) else self._context.make_helper(builder, type, value).data
            return builder.ptrtoint(address, I64), types.intp
        if step is Part.VALUE:
            address = self._context.make_helper(builder, type, value).data
            return self._context.unpack_value(builder, type.dtype, address, align=1), type.dtype
        if isinstance(step, Part):
            return self._rows(value, type) if step is Part.ROWS else self._elements(value, type)
        if isinstance(type, types.Array):
            return self._context.make_helper(builder, type, value).shape, types.UniTuple(types.intp, type.ndim)
        return getattr(self._fields(value, type), _mangle_attr(step)), type.struct[step]

    def _fields(self, instance: Any, type: Any) -> Any:
        """One that has never been assigned is null. The region may not come to use it, so it counts as all zeros."""
        builder, data = self._builder, self._context.make_helper(self._builder, type, instance).data
        data = builder.select(cgutils.is_null(builder, data), cgutils.alloca_once(builder, data.type.pointee), data)
        return self._context.make_data_helper(builder, type.get_data_type(), ref=data)

    def _array(self, type: Any, address: Any, shape: list[Any], strides: list[Any], base: Any = None) -> Typed:
        context, builder = self._context, self._builder
        array = context.make_array(type)(context, builder)
        populate_array(
            array,
            data=builder.inttoptr(address, array.data.type),
            shape=shape,
            strides=strides,
            itemsize=context.get_abi_sizeof(context.get_data_type(type.dtype)),
            meminfo=base and base.meminfo,
        )
        return array._getvalue(), type

    def _field(self, value: Any, type: Any, step: Field) -> Typed:
        builder, rank = self._builder, getattr(type, "ndim", 0)
        base = self._context.make_helper(builder, type, value) if isinstance(type, types.Array) else None
        shape, strides = (
            (cgutils.unpack_tuple(builder, each, rank) for each in (base.shape, base.strides)) if base else ([], [])
        )
        inner = packed_strides(step.shape, np.dtype(step.dtype).itemsize)
        address = builder.add(builder.ptrtoint(base.data if base else value, I64), I64(step.offset))
        kind = field_type(step, rank).copy(readonly=not getattr(type, "mutable", True))
        return self._array(kind, address, [*shape, *map(I64, step.shape)], [*strides, *map(I64, inner)], base)

    def _items(self, value: Any, type: Any) -> tuple[Any, Any]:
        """The address of a list's items, and how many there are."""
        builder, context = self._builder, self._context
        address, length = (cgutils.alloca_once_value(builder, I64(0)) for _ in range(2))
        with builder.if_then(cgutils.is_not_null(builder, context.make_helper(builder, type, value).meminfo)):
            if isinstance(type, types.List):
                items = ListInstance(context, builder, type, value)
                first, size = items.data, items.size
            else:
                data = context.make_helper(builder, type, value).data
                first = self._call("numba_list_base_ptr", cgutils.voidptr_t, data)
                size = self._call("numba_list_length", I64, data)
            builder.store(builder.ptrtoint(first, I64), address)
            builder.store(size, length)
        return builder.load(address), builder.load(length)

    def _call(self, name: str, result: Any, argument: Any) -> Any:
        """One of numba's C functions that only read a field of a list. LLVM can then merge the calls."""
        function = cgutils.get_or_insert_function(
            self._builder.module, llvm.FunctionType(result, [argument.type]), name
        )
        for attribute in ("readonly", "argmemonly", "nounwind"):
            function.attributes.add(attribute)
        return self._builder.call(function, [argument])

    def _rows(self, value: Any, type: Any) -> Typed:
        (address, length), words = self._items(value, type), Row(type.dtype.ndim).words
        assert self._context.get_abi_sizeof(self._context.get_data_type(type.dtype)) == 8 * words
        return self._array(ROWS, address, [length, I64(words)], [I64(8 * words), I64(8)])

    def _elements(self, value: Any, type: Any) -> Typed:
        """With an estimate of their number, and no memory yet."""
        builder, (address, length), row = self._builder, self._items(value, type), Row(type.dtype.ndim)
        total, words = cgutils.alloca_once_value(builder, I64(0)), builder.inttoptr(address, I64.as_pointer())
        with (
            builder.if_then(builder.icmp_signed(">", length, I64(0))),
            cgutils.for_range(builder, I64(_SAMPLES)) as loop,
        ):
            position = builder.udiv(builder.mul(loop.index, length), I64(_SAMPLES))
            size = builder.load(builder.gep(words, [builder.add(builder.mul(position, I64(row.words)), I64(row.size))]))
            builder.store(builder.add(builder.load(total), size), total)
        count = builder.udiv(builder.mul(builder.load(total), length), I64(_SAMPLES))
        return self._array(elements_type(type), I64(0), [length, count], [I64(0), I64(0)])
