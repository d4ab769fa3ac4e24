"""The variables and constants of one function while it is being lowered."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numba.core import cgutils, types

from ...scop.rejection import Unsupported
from .iteration import Typed
from .markers import Markers
from .scalars import Code, ScalarLowering, is_phantom, is_plain
from .values import Lazy, Slice, View

ConstantArray = Callable[[str, Any, Any], View]
"""Gives the view of a global array, from its name, its value and its type."""

_KINDS = {
    types.List | types.ListType | types.LiteralList: "a list",
    types.DictType | types.LiteralStrKeyDict: "a dictionary",
    types.Set: "a set",
    types.UnicodeType: "a string",
    types.Optional: "a value that may be None",
    types.Record: "a record",
    types.Generator: "a generator",
    types.ClassInstanceType: "an instance of a class",
    types.NumPyRandomGeneratorType: "a generator of random numbers",
}


def user_name(variable: str) -> str | None:
    """A variable's name in the source, or None for one that numba made up."""
    return None if variable.startswith("$") else variable.split(".")[0]


def describe(type: Any) -> str:
    if isinstance(type, types.Array):
        return f"an array of {'records' if isinstance(type.dtype, types.Record) else type.dtype}"
    return next((text for kind, text in _KINDS.items() if isinstance(type, kind)), f"a value of type {type}")


class Variables(ScalarLowering):
    """A plain variable lives in memory. Any other is bound once and for all to a Python object."""

    def __init__(self, markers: Markers, code: Code, constant_array: ConstantArray) -> None:
        super().__init__(markers, code)
        self.constant_array = constant_array
        self._slots: dict[str, Any] = {}
        self._bound: dict[str, Any] = {}

    def typed(self, variable: Any) -> Typed:
        return self.loadvar(variable.name), self.typeof(variable.name)

    def loadvar(self, name: str) -> Any:
        type = self.typeof(name)
        if name in self._bound:
            return self._bound[name]
        if is_phantom(type):
            return self.context.get_dummy_value()
        if not is_plain(type):
            raise self.unsupported_value(name, type)
        if isinstance(type, types.Literal):
            return self.context.get_constant_generic(self.builder, type.literal_type, type.literal_value)
        if isinstance(type, types.BaseTuple) and not len(type):  # LLVM would leave it in memory
            return self.pack([], type)
        return self.builder.load(self._slot(name))

    def storevar(self, value: Any, name: str) -> None:
        type = self.typeof(name)
        if isinstance(type, types.BaseTuple) and not len(type):
            return
        if is_plain(type):
            self.builder.store(value, self._slot(name))
        elif not is_phantom(type):
            if isinstance(value, Lazy):
                value.layout = type.layout
            if label := user_name(name):
                value = self._keep(value, label, type)
            if self._bound.setdefault(name, value) is not value:
                what = "array" if isinstance(type, types.Array) else "object"
                raise self.markers.unsupported(
                    f"`{label}` is not always the same {what}" if label else f"this chooses between two {what}s"
                )

    def _keep(self, value: Any, label: str, type: Any) -> Any:
        """A value that may be used any number of times, at any later time."""
        if isinstance(type, types.IteratorType):
            raise self.markers.unsupported(f"the iterator `{label}` is kept in a variable")
        if isinstance(value, tuple):
            items = tuple(self._keep(item, label, kind) for item, kind in zip(value, type, strict=True))
            return value if all(map(operator.is_, items, value)) else items
        return value.view(label) if isinstance(value, Lazy) else value

    def evaluate_now(self, names: Iterable[str]) -> None:
        """Store the expressions that these variables hold, before their operands change."""
        for name in names:
            if isinstance(value := self._bound.get(name), Lazy) and value.sources:
                value.view()

    def _slot(self, name: str) -> Any:
        if name not in self._slots:
            type = self.context.get_value_type(self.typeof(name))
            self._slots[name] = cgutils.alloca_once(self.builder, type, name=user_name(name) or "")
            with self.builder.goto_entry_block():
                self.builder.store(self._slots[name].type.pointee(None), self._slots[name])
        return self._slots[name]

    def constant(self, value: Any, name: str) -> Typed:
        type = self.context.typing_context.resolve_value_type(value)
        if is_plain(type):
            return self.context.get_constant_generic(self.builder, type, value), type
        if isinstance(value, tuple):
            return tuple(self.constant(item, name)[0] for item in value), type
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return Slice(*(None if part is None else self.markers.int(int(part)) for part in parts)), type
        if isinstance(value, np.ndarray):
            return self.constant_array(name, value, type), type
        if not is_phantom(type):
            raise self.unsupported_value(name, type)
        return None, type

    def unsupported_value(self, name: str, type: Any) -> Unsupported:
        what = f"`{label}` is" if (label := user_name(name)) else "this uses"
        return self.markers.unsupported(f"{what} {describe(type)}, and kernels work on numbers and arrays of numbers")
