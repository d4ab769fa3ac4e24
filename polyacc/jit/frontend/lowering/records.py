"""Structured arrays, as a structure of arrays: each field is a buffer of its own, with the strides of the records.

    p[i].x += p[i].vx   ->   p.x[i] += p.vx[i]

A record is a reference, as in numba, and so a view without axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype

from ....scop.interface import Buffer
from ....scop.rejection import BeginsAnew
from ...call.members import Field, Member
from .arrays import LOWERINGS, ArrayCall, as_elements
from .compounds import Compound, Inputs, Subscript
from .markers import Int, Markers, Storage, is_element
from .scalars import ScalarLowering
from .settings import Settings
from .subscripts import basic_subscripts
from .values import Axis, Elements, Typed, View, constant

_MAKERS = ("empty", "empty_like", "zeros", "zeros_like", "copy")


def has_records(type: Any) -> bool:
    return isinstance(type, types.Record) or (type.__class__ is types.Array and isinstance(type.dtype, types.Record))


def field_type(step: Field, rank: int) -> Any:
    """The type of a field as an array, given the rank of the records."""
    return types.Array(numba.from_dtype(np.dtype(step.dtype)), rank + len(step.shape), "A")


def _as_field(type: Any, offset: int) -> Field | None:
    element, shape = (type.dtype, tuple(type.shape)) if isinstance(type, types.NestedArray) else (type, ())
    return Field(offset, as_dtype(element).str, shape) if is_element(element) else None


def _size(step: Field) -> int:
    return np.dtype(step.dtype).itemsize * math.prod(step.shape)


def _numbers(record: Any, start: int, name: str) -> Iterator[tuple[Field, str]]:
    for label in record.fields:
        type, offset = record.typeof(label), start + record.offset(label)
        if isinstance(type, types.Record):
            yield from _numbers(type, offset, f"{name}.{label}")
        elif (found := _as_field(type, offset)) and _size(found):
            yield found, f"{name}.{label}"


def _words(start: int, stop: int, size: int) -> Field:
    """Some bytes as unsigned integers, which are aligned in an array of records of that `size`."""
    word = math.gcd(8, start, stop, size)
    return Field(start, f"<u{word}", () if stop - start == word else ((stop - start) // word,))


def _whole(size: int) -> Field:
    word = math.gcd(8, size)
    return Field(0, f"<u{word}", (size // word,))


def _all_bytes(record: Any, start: int, name: str, size: int) -> Iterator[tuple[Field, str]]:
    """Its fields of numbers, and what lies between them: numba copies padding and strings with a record."""
    done = start
    for step, label in [*sorted(_numbers(record, start, name)), (Field(start + record.size, "u1", (0,)), "")]:
        if done < step.offset:
            yield _words(done, step.offset, size), f"{name}.(bytes from {done})"
        if _size(step):
            yield step, label
        done = max(done, step.offset + _size(step))


@dataclass(eq=False)
class Records(Compound):
    """An array of records or a view of one, down to one record. It may also be a field that is itself a record."""

    markers: Markers
    name: str
    dtype: Any
    positions: View
    """Which of the records it has. Its own storage is never accessed."""
    storage_of: Callable[[Field, str], Storage]
    """That of a field in all the records."""
    size: int
    """Of the outermost record."""
    offset: int = 0
    settings: Settings | None = None
    """If its numbers are read from there."""
    given_as: Member | None = field(default=None, init=False)
    """If it is all of an input."""
    _fields: dict[Field, View] = field(default_factory=dict, init=False)

    @staticmethod
    def whole(
        markers: Markers, name: str, dtype: Any, shape: Sequence[Int], storage_of: Callable[[Field, str], Storage]
    ) -> Records:
        positions = View.whole(markers, Storage(Buffer(name, "i8", len(shape)), dtype), shape)
        return Records(markers, name, dtype, positions, storage_of, dtype.size)

    @staticmethod
    def given(inputs: Inputs, member: Member, name: str, type: Any, settings: Settings | None) -> Records:
        markers, rank = inputs.markers, getattr(type, "ndim", 0)
        extents = (
            inputs.fetch(member.then("shape"), f"{name}.shape", types.UniTuple(types.intp, rank)) if rank else None
        )
        shape = [markers.int(markers.builder.extract_value(extents, k)) for k in range(rank)]
        taken: dict[Field, str] = {}

        def storage_of(step: Field, label: str) -> Storage:
            view: View = inputs.fetch(member.then(step), label, field_type(step, rank))
            for other in (other for other in taken if step not in taken and _share_bytes(step, other)):
                inputs.note_sharing(taken[other], view.name)
            taken[step] = view.name
            return view.storage

        records = Records.whole(markers, name, type.dtype if isinstance(type, types.Array) else type, shape, storage_of)
        records.given_as, records.settings = member, settings
        return records

    @property
    def description(self) -> str:
        return f"the {'array of records' if self.positions.axes else 'record'} `{self.name}`"

    @property
    def length(self) -> Int:
        return self.positions.shape[0] if self.positions.axes else super().length

    def at(self, position: Int) -> Records:
        return replace(self, positions=self.positions.row(position))

    def view_of(self, step: Field, label: str) -> View:
        if step not in self._fields:
            outer, number = self.positions, self.markers.int
            inner = (Axis(number(n), k, number(1), whole=True) for k, n in enumerate(step.shape, len(outer.origin)))
            origin = outer.origin + (number(0),) * len(step.shape)
            self._fields[step] = View(self.markers, self.storage_of(step, label), origin, (*outer.axes, *inner))
        return self._fields[step]

    def bytes(self) -> list[View]:
        return [self.view_of(*each) for each in _all_bytes(self.dtype, self.offset, self.name, self.size)]

    def words(self) -> View:
        """Whole records, with one more axis."""
        if self.size != self.dtype.size:
            raise self.refusal("a copy of")
        return self.view_of(_whole(self.size), f"{self.name}.(bytes)")

    def copy(self, name: str) -> NewRecords:
        return NewRecords(self.markers, self.words().copy(name))

    def selected(self, select: Callable[[View], Elements]) -> NewRecords:
        return NewRecords(self.markers, select(self.words()).view())

    def _field(self, name: str) -> View | Records:
        type, offset, label = self.dtype.typeof(name), self.offset + self.dtype.offset(name), f"{self.name}.{name}"
        if isinstance(type, types.Record):
            return replace(self, name=label, dtype=type, offset=offset)
        if not (step := _as_field(type, offset)):
            raise self.markers.unsupported(f"`{label}` is of type {type}, and kernels work on numbers")
        return self.view_of(step, label)

    def _value(self, scalars: ScalarLowering, name: str, type: Any) -> Any:
        kind = self.dtype.typeof(name)
        if self.settings and is_element(kind) and (step := _as_field(kind, self.offset + self.dtype.offset(name))):
            return scalars.convert(self.settings.number(step, f"{self.name}.{name}"), kind, type)
        found = self._field(name)
        if isinstance(found, Records) or isinstance(type, types.Array):
            return found
        return scalars.convert(found.read([]), found.dtype, type)

    def attribute(self, scalars: ScalarLowering, name: str, type: Any) -> Any:
        """For an array, numba prefers the attributes that every array has."""
        if self.positions.axes and name in ("shape", "size", "ndim"):
            shape = self.positions.shape
            values = {"size": self.positions.size.value, "ndim": self.markers.int(len(shape)).value}
            return values[name] if name in values else scalars.pack([(n.value, types.intp) for n in shape], type)
        if self.positions.axes and name == "T":
            return replace(self, positions=self.positions.transposed())
        if name not in self.dtype.fields or (self.positions.axes and not self._is_field_of_array(name, type)):
            return super().attribute(scalars, name, type)
        return self._value(scalars, name, type)

    def _is_field_of_array(self, name: str, type: Any) -> bool:
        kind = self.dtype.typeof(name)
        return isinstance(type, types.Array) and type.dtype == (kind.dtype if isinstance(kind, types.Array) else kind)

    def set_attribute(self, scalars: ScalarLowering, name: str, value: Typed) -> None:
        if self.positions.axes:
            raise self.refusal(f"assigning `{name}` of")
        target, (given, type) = self._field(name), value
        if isinstance(target, Records):
            target.assign(given)
        elif not target.axes:
            target.write([], scalars.cast(value, target.dtype))
        elif given is not target:  # which it is in the second half of `q.position += step`
            if not isinstance(given, Elements) or (type.dtype, type.layout) != (target.dtype, "C"):
                raise self.refusal(f"assigning anything but a contiguous array of its type to `{name}` of")
            target.require_shape(given.shape)
            target.assign(as_elements(scalars, value))

    def _field_name(self, index: Subscript) -> str | None:
        if isinstance(index, str):
            return index
        literal = getattr(index[0][1], "literal_value", None) if len(index) == 1 else None
        if isinstance(literal, int) and not self.positions.axes:
            return str(list(self.dtype.fields)[literal])
        return literal if isinstance(literal, str) else None

    def _part(self, scalars: ScalarLowering, index: Subscript) -> Records:
        assert not isinstance(index, str)
        if not self.positions.axes and index:
            raise self.refusal("this subscript of")
        items = basic_subscripts(scalars, self.name, index)
        return replace(self, positions=self.positions.subscript(items, scalars.context.enable_boundscheck))

    def item(self, scalars: ScalarLowering, index: Subscript, type: Any) -> Any:
        name = self._field_name(index)
        return self._value(scalars, name, type) if name else self._part(scalars, index)

    def set_item(self, scalars: ScalarLowering, index: Subscript, value: Typed) -> None:
        if name := self._field_name(index):
            self.set_attribute(scalars, name, value)
        else:
            self._part(scalars, index).assign(value[0])

    def assign(self, source: Any) -> None:
        """Field by field. A single record is spread over the positions, but not along a field's own axes."""
        if not isinstance(source, Records) or source.dtype != self.dtype:
            raise self.refusal("assigning anything but records of the same type to")
        theirs, ours = source.bytes(), self.bytes()
        if [each.dtype for each in theirs] != [each.dtype for each in ours]:
            raise self.refusal("assigning a field of another kind of record to")
        for target, values in zip(ours, theirs, strict=True):
            target.assign(values)


def _share_bytes(first: Field, second: Field) -> bool:
    return first.offset < second.offset + _size(second) and second.offset < first.offset + _size(first)


@dataclass(frozen=True, eq=False)
class NewRecords(Compound):
    """An array that a region only makes and yields, as words. A later region takes its fields as inputs."""

    markers: Markers
    words: View
    """With one more axis."""

    @property
    def description(self) -> str:
        return f"the new array of records `{self.words.name}`"

    def refusal(self, what: str) -> BeginsAnew:
        return BeginsAnew(super().refusal(what).reason, self.markers.line)


def are_involved(call: ArrayCall) -> bool:
    """Whether a call of NumPy's or Python's takes or gives records, an instance or a list of arrays."""
    return has_records(call.result) or any(isinstance(value, Compound) for value, _ in call.args)


def lower(usual: Callable[[ArrayCall], Any], call: ArrayCall) -> Any:
    """Such a call, given how it is lowered for arrays of numbers."""
    model = call.args[0][0] if call.args else None
    if usual in map(LOWERINGS.get, (len, enumerate, zip)):
        return usual(call)
    if usual not in map(LOWERINGS.get, _MAKERS) or not has_records(call.result):
        raise model.refusal(f"`{call.name}` of") if isinstance(model, Compound) else call.refusal()
    if call.name not in _MAKERS or call.result.layout != "C" or not call.result.dtype.size:
        raise call.refusal()
    if call.name in ("empty", "zeros"):
        shape = replace(call, args=call.args[:1]).new_shape()
    elif isinstance(model, NewRecords):
        raise model.refusal(f"`{call.name}` of")
    else:
        shape = list((model.positions if isinstance(model, Records) else call.elements(0)).shape)
    return _scratch(call, shape) if call.markers.in_loop else _new(call, shape)


def _clear(view: View) -> None:
    zero = view.markers.context.get_value_type(view.dtype)(None)
    view.assign(constant(view.markers, view.dtype, zero))


def _new(call: ArrayCall, shape: Sequence[Int]) -> NewRecords:
    markers, step, model = call.markers, _whole(call.result.dtype.size), call.args[0][0]
    if call.name == "copy" and isinstance(model, Records):
        return model.copy(call.target)
    words = View.allocate(markers, call.target, field_type(step, 0).dtype, [*shape, markers.int(step.shape[0])])
    if call.name.startswith("zeros"):
        _clear(words)
    return NewRecords(markers, words)


def _scratch(call: ArrayCall, shape: Sequence[Int]) -> Records:
    """One that an iteration has for itself. Its fields are local arrays."""
    markers, dtype, storages = call.markers, call.result.dtype, dict[Field, Storage]()
    for step, label in _all_bytes(dtype, 0, call.target, dtype.size):
        if any(map(partial(_share_bytes, step), storages)):
            raise call.refusal()
        extents = [*shape, *map(markers.int, step.shape)]
        storages[step] = markers.allocate(label, field_type(step, 0).dtype, extents)
        markers.scratch.discard(storages[step].buffer.name)

    def storage_of(step: Field, label: str) -> Storage:
        if step not in storages:
            raise markers.unsupported(f"this use of `{label}` is not offloaded")
        return storages[step]

    records = Records.whole(markers, call.target, dtype, shape, storage_of)
    if call.name == "copy":
        records.assign(call.args[0][0])
    for view in records.bytes() if call.name.startswith("zeros") else ():
        _clear(view)
    return records
