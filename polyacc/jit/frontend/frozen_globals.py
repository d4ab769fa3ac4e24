"""The globals, closure variables and module attributes that numba has frozen into a compiled function.

A region lowers its helpers again, and has to use these values. numba keeps no record of them: its IR refers to the
arrays and modules themselves, which may have changed since. So a snapshot is taken whenever numba compiles a function.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba.core import event, ir, registry
from numba.np.ufunc.ufunc_base import UfuncBase
from numba.stencils.stencil import StencilFunc

from .captures import captured, frozen, is_library, names_in, references

_LARGEST_COPY = 10**6
"""Bytes, from numba's `make_constant_array`. Of a larger array, or one with gaps, it freezes only the address."""
_DEFAULTS = "<defaults>"

_Place = tuple[Any, str]
"""A function or a module, and a name in it."""

SNAPSHOTS: WeakKeyDictionary[Any, Snapshot] = WeakKeyDictionary()
"""By the library of a compilation."""


class Snapshot:
    def __init__(self, function: Any, with_helpers: bool = False) -> None:
        """Inlined helpers are always covered. Code from a cache needs `with_helpers`, as its others have none."""
        self._function, self._frozen = function, frozen(function)
        self._values = {place: _copied(_read(place)) for place in _places(function)}
        self._restorable = {place for place in self._values if place[1] != _DEFAULTS}
        todo, seen = list(self._values.values()), {function}
        while todo:
            for helper in set(helpers_in(todo.pop(), with_helpers)) - seen:
                seen.add(helper)
                values = {place: _copied(_read(place)) for place in _places(helper)}
                self._values |= values
                self._restorable -= values.keys()
                todo += values.values()

    @property
    def has_data(self) -> bool:
        """Whether the function takes more from outside than modules and other functions."""
        values = (value for (_, name), value in self._values.items() if name != _DEFAULTS or _has_memory(value))
        return not all(callable(value) or isinstance(value, ModuleType) for value in values)

    def changes(self) -> list[str]:
        """What has another value now, as a message would name it."""
        return list(map(_described, self._changed()))

    def lost(self) -> list[str]:
        """Those of them that `restored` cannot bring back."""
        return [_described(place) for place in self._changed() if place not in self._restorable]

    def spoils_ir(self) -> bool:
        """Whether a change reaches the kept IR, which refers to arrays and modules but not to the globals' names."""
        return any(isinstance(place[0], ModuleType) or _has_memory(self._values[place]) for place in self._changed())

    def _changed(self) -> list[_Place]:
        return [place for place, value in self._values.items() if not _is_same(_read(place), value)]

    def restored(self) -> Any:
        """A copy of the function that has the values of the snapshot."""
        modules = {owner: ModuleType(owner.__name__) for owner, _ in self._values if isinstance(owner, ModuleType)}
        own = {}
        for (owner, name), value in self._values.items():
            value = modules.get(value, value) if isinstance(value, ModuleType) else value
            if owner in modules:
                vars(modules[owner]).update({name: value, "__getattr__": partial(getattr, owner)})
            elif owner is self._function:
                own[name] = value
        return frozen(self._frozen, own)


def _places(function: Any) -> Iterator[_Place]:
    """A module may be passed around as a value, so any name in the code may be one of its attributes."""
    names = names_in(function.__code__)
    used = {path.partition(".")[0] for path, _ in references(function)} & captured(function).keys()
    todo: list[_Place] = [(function, name) for name in (*sorted(used), _DEFAULTS)]
    modules = set()
    while todo:
        yield (place := todo.pop())
        if isinstance(module := _read(place), ModuleType) and not is_library(module.__name__) and module not in modules:
            modules.add(module)
            todo += [(module, name) for name in sorted(names & vars(module).keys())]


def _read(place: _Place) -> Any:
    owner, name = place
    if name == _DEFAULTS:
        return owner.__defaults__
    return (vars(owner) if isinstance(owner, ModuleType) else captured(owner)).get(name)


def _described(place: _Place) -> str:
    owner, name = place
    if name == _DEFAULTS:
        return f"a default of `{owner.__name__}`"
    return f"`{owner.__name__}.{name}`" if isinstance(owner, ModuleType) else f"`{name}`"


def helpers_in(value: Any, all_of_them: bool) -> Iterator[Any]:
    """The user's functions that a call of `value` may inline, or else compile."""
    if isinstance(value, registry.CPUDispatcher):
        if all_of_them or value.targetoptions.get("inline", "never") != "never":
            yield value.py_func
    elif isinstance(value, UfuncBase) and all_of_them:
        yield value._dispatcher.py_func
    elif isinstance(value, StencilFunc):
        yield frozen(value.kernel_ir.func_id.func, stencil_globals(value))
    elif isinstance(value, FunctionType) and not is_library(value.__module__):
        known = registry.cpu_target.typing_context._get_global_type(value)
        for template in (each for each in getattr(known, "templates", ()) if hasattr(each, "_impl_cache")):
            if all_of_them or not template._inline.is_never_inline:
                yield from (entry[0].py_func for entry in template._impl_cache.values() if entry[0])
        if all_of_them:
            yield value


def stencil_globals(stencil: Any) -> dict[str, Any]:
    """A stencil keeps the objects that its globals named when it was decorated, and is compiled with each caller."""
    values = (each.value for block in stencil.kernel_ir.blocks.values() for each in block.find_insts(ir.Assign))
    return {value.name: value.value for value in values if isinstance(value, ir.Global | ir.FreeVar)}


def _has_memory(value: object) -> bool:
    return any(map(_has_memory, value)) if isinstance(value, tuple) else isinstance(value, np.ndarray | np.void)


def _copied(value: Any) -> Any:
    if isinstance(value, tuple) and _has_memory(value):
        return getattr(value, "_make", tuple)(map(_copied, value))
    if _has_memory(value) and value.flags.forc and value.nbytes <= _LARGEST_COPY:
        return value.copy("K")
    return value


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple):
        return len(now) == len(then) and all(map(_is_same, now, then))
    if isinstance(now, float | complex | np.ndarray | np.generic):
        now, then = np.asarray(now), np.asarray(then)
        return (now.dtype, now.shape) == (then.dtype, then.shape) and now.tobytes() == then.tobytes()
    return isinstance(now, int | str | bytes) and now == then


class _Listener(event.Listener):
    def on_start(self, _: Any) -> None:
        pass

    def on_end(self, happening: Any) -> None:
        """This runs in every compilation of the process, and must not fail one. `recompiling` can do without it."""
        with suppress(Exception):
            dispatcher, arguments = happening.data["dispatcher"], tuple(happening.data["args"])
            if not is_library(dispatcher.py_func.__globals__.get("__name__")):
                SNAPSHOTS[dispatcher.overloads[arguments].library] = Snapshot(dispatcher.py_func)


event.register("numba:compile", _Listener())
