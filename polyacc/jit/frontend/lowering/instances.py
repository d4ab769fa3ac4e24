"""Instances of a `jitclass`, by scalar replacement: each field that a region uses is an input of its own.

A number that it assigns is a variable while it runs, and then an output that host code stores in the instance.
Methods and properties are inlined.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations
from typing import Any

from numba.core import cgutils, types, utils

from ...call.members import Member, Part
from .compounds import Compound, Inputs, Subscript
from .scalars import ScalarLowering, is_plain
from .values import Typed


class Instance(Compound):
    def __init__(self, inputs: Inputs, member: Member, name: str, type: Any) -> None:
        self.markers, self._inputs, self._member, self._name, self._type = inputs.markers, inputs, member, name, type
        self._numbers: dict[str, Any] = {}
        """The variable for each plain field that is used."""
        self._assigned: set[str] = set()

    @property
    def description(self) -> str:
        return f"the instance `{self._name}`"

    def _given(self, name: str) -> Any:
        """A tuple named `shape` must not be taken for the extents of an array, which are never negative."""
        label = f"{self._name}.{name}"
        return self._inputs.fetch(self._member.then(name), label.replace(".shape", ". shape"), self._type.struct[name])

    def _variable(self, name: str) -> Any:
        if name not in self._numbers:
            value, builder = self._given(name), self.markers.builder
            self._numbers[name] = cgutils.alloca_once(builder, value.type, name=name)
            with builder.goto_entry_block():
                builder.store(value, self._numbers[name])
        return self._numbers[name]

    def attribute(self, scalars: ScalarLowering, name: str, type: Any) -> Any:
        if name not in self._type.struct:
            return self._run(scalars, self._type.jit_props[name]["get"], [(self, self._type)], type)
        kind = self._type.struct[name]
        value = self.markers.builder.load(self._variable(name)) if is_plain(kind) else self._given(name)
        return scalars.convert(value, kind, type)

    def set_attribute(self, scalars: ScalarLowering, name: str, value: Typed) -> None:
        if name not in self._type.struct:
            self._run(scalars, self._type.jit_props[name]["set"], [(self, self._type), value], None)
        elif is_plain(kind := self._type.struct[name]):
            self._assigned.add(name)
            self.markers.builder.store(scalars.cast(value, kind), self._variable(name))
        elif value[0] is not self._given(name):  # which it is in the second half of `self.u += step`
            raise self.markers.unsupported(f"`{self._name}.{name}` is not always the same object")

    def item(self, scalars: ScalarLowering, index: Subscript, type: Any) -> Any:
        if isinstance(index, str) or len(index) != 1 or "__getitem__" not in self._type.jit_methods:
            return super().item(scalars, index, type)
        subscript = index[0][0], types.unliteral(index[0][1])
        return self._run(scalars, self._type.jit_methods["__getitem__"], [(self, self._type), subscript], type)

    def call(self, scalars: ScalarLowering, name: str, args: Sequence[Typed], signature: Any, type: Any) -> Any:
        """A method, with an argument for each parameter."""
        if name in self._type.jit_static_methods:
            return scalars.inline(name, self._type.jit_static_methods[name], signature.replace(recvr=None), args, type)
        method = self._type.jit_methods[name]
        signature = signature.as_function().replace(pysig=utils.pysignature(method.py_func))
        return scalars.inline(name, method, signature, [(self, self._type), *args], type)

    @staticmethod
    def _run(scalars: ScalarLowering, method: Any, args: Sequence[Typed], type: Any) -> Any:
        kinds = tuple(kind for _, kind in args)
        signature = types.Dispatcher(method).get_call_type(scalars.context.typing_context, kinds, {})
        return scalars.inline(method.py_func.__name__, method, signature, args, type or signature.return_type)

    def _identity(self) -> Any:
        identity = self._inputs.fetch(self._member.then(Part.IDENTITY), f"id({self._name})", types.intp)
        return self.markers.int(identity)

    @staticmethod
    def hand_back(instances: Sequence[Instance]) -> None:
        """The end of a region. Its variables are right only if no assigned field is also reached by another name."""
        for first, second in permutations(instances, 2):
            if first._type == second._type and not first._assigned.isdisjoint(second._numbers):
                reason = f"`{first._name}` and `{second._name}` are one instance"
                first.markers.decline_if(first._identity().equals(second._identity()), reason)
        for each in instances:
            for name in sorted(each._assigned):
                value = each.markers.builder.load(each._numbers[name])
                each._inputs.update(each._member.then(name), f"{each._name}.{name}", value)
