"""The typed IR of the functions that a region calls, which are lowered again as part of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numba
from numba.core import registry, types, typing

from .iteration import Typed
from .markers import Markers
from .scalars import Code

_LIBRARIES = ("builtins", "cmath", "math", "numba", "numpy", "operator", "random")


def dispatcher_of(callee: Any, signature: Any) -> Any:
    """What compiles an `njit` function, or the user's own `register_jitable` or `overload`. Else None."""
    if isinstance(callee, types.Dispatcher):
        return callee.dispatcher
    module = getattr(getattr(callee, "typing_key", None), "__module__", None) or "builtins"
    if not isinstance(callee, types.Function) or module.split(".")[0].lstrip("_") in _LIBRARIES:
        return None
    chosen = callee.get_impl_key(signature)
    for template in callee.templates:
        for dispatcher, _ in getattr(template, "_impl_cache", {}).values():
            if dispatcher and any(each.entry_point is chosen for each in dispatcher.overloads.values()):
                return dispatcher
    return None


def code_of(markers: Markers, dispatcher: Any, signature: Any) -> Code:
    """From the IR that numba kept when it compiled the function."""
    if not isinstance(dispatcher, registry.CPUDispatcher) or not dispatcher.targetoptions.get("nopython", True):
        raise markers.unsupported("object mode needs the Python interpreter")
    name = dispatcher.py_func.__name__
    if isinstance(signature.return_type, types.Generator):
        raise markers.unsupported(f"`{name}` is a generator")
    compiled = dispatcher.get_compile_result(signature)
    if ours := (compiled.metadata or {}).get("polyacc"):
        if ours.options.exact and not markers.exact:
            raise markers.unsupported(f"`{name}` is exact, and its caller is not")
        return ours.code  # type: ignore[no-any-return]
    if dispatcher.targetoptions.get("parallel"):
        raise markers.unsupported(f"`{name}` has numba's parallel=True; without it, it can be part of a kernel")
    if isinstance(compiled.type_annotation, str):  # it came from numba's disk cache, without its IR
        again = numba.jit(dispatcher.py_func, locals=dispatcher.locals, **dispatcher.targetoptions)
        compiled = again.get_compile_result(compiled.signature)
    typed = compiled.type_annotation
    return Code(typed.blocks, typed.typemap, typed.calltypes, compiled.target_context)


def by_position(signature: Any, args: Sequence[Typed], keywords: dict[str, Typed]) -> Sequence[Typed]:
    """One argument for each parameter. A default is left in its type, as `Omitted`."""

    def gathered(position: int, parameter: Any, items: Sequence[Typed]) -> Typed:
        return tuple(value for value, _ in items), types.Tuple([kind for _, kind in items])

    return tuple(
        typing.fold_arguments(
            signature.pysig,
            list(args),
            keywords,
            lambda position, parameter, item: item,
            lambda position, parameter, default: (None, types.Omitted(default)),
            gathered,
        )
    )
