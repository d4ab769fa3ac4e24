"""Calls of `@vectorize`, `@guvectorize` and `@stencil` functions, as the loops that numba puts around their bodies."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import reduce
from itertools import combinations
from typing import Any
from weakref import WeakKeyDictionary

from numba.core import types
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc, raise_if_incompatible_array_sizes

from . import helpers
from .arrays import ArrayCall, apply_into, elementwise, lowers
from .markers import Int
from .scalars import Code
from .values import Elements, Typed, View

Decorated = DUFunc | GUFunc | StencilFunc

_STENCILS: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
"""For each stencil, the compile results of its loops by the types of the arguments."""


def lower(call: ArrayCall, function: Any, signature: Any) -> Any:
    if isinstance(function, StencilFunc):
        return _stencil(call, function, signature)
    if isinstance(function, GUFunc):
        return _gufunc(call, function)
    return _ufunc(call, function)


def _ufunc(call: ArrayCall, function: Any) -> Any:
    scalars = call.scalars
    if len(call.args) > function.nin:
        return apply_into(scalars, function, call.args[:-1], call.elements(-1).view())
    operands = [call.elements(k) for k in range(function.nin)]
    dtype = getattr(call.result, "dtype", call.result)
    result = elementwise(scalars, dtype, operands, lambda *items: scalars.apply(function, items))
    return result if isinstance(call.result, types.Array) else result.read([])


def _gufunc(call: ArrayCall, function: Any) -> None:
    """The first output's leading axes are the loops, and the body gets the remaining, core axes of each argument."""
    markers, builder = call.markers, function.gufunc_builder
    cores = [*builder.sin, *builder.sout]
    if len(call.args) != len(cores) or not builder.sout:
        raise call.refusal()
    operands = [
        call.elements(k).view() if isinstance(value, Elements) else None for k, (value, _) in enumerate(call.args)
    ]
    arrays = [(view, core) for view, core in zip(operands, cores, strict=True) if view]
    loops = _loop_axes(call.elements(function.nin), builder.sout[0])
    if any(len(_loop_axes(*each)) > len(loops) for each in arrays):
        raise call.refusal()
    for (one, core), (other, same) in combinations(arrays, 2):
        if core and core == same:
            _require_equal(one.shape[-len(core) :], other.shape[-len(core) :])
    for view, core in arrays:
        if own := _loop_axes(view, core):  # numba compares them with the first loops, and indexes them with the last
            _require_equal(own, loops[: len(own)])
            _require_equal(own, loops[-len(own) :])
    signature, _ = function.find_ewise_function(tuple(getattr(t, "dtype", types.unliteral(t)) for _, t in call.args))
    layouts = [getattr(type, "layout", None) for _, type in call.args]

    def argument(k: int, position: Sequence[Int]) -> Typed:
        view, wanted = operands[k], signature.args[k]
        rank = len(cores[k]) or int(k >= function.nin)
        if getattr(wanted, "ndim", 0) != rank or (rank and (not view or view.dtype != wanted.dtype)):
            raise call.refusal()
        if not view:
            return call.args[k]
        part = reduce(View.row, position[len(loops) - len(_loop_axes(view, cores[k])) :], view)
        if not rank:
            return part.read([]), part.dtype
        return part if cores[k] else part.subscript([None], check_bounds=False), wanted

    was_in_loop, markers.in_loop = markers.in_loop, markers.in_loop or bool(loops)
    with markers.nest(loops, "F" if layouts.count("F") > layouts.count("C") else "C") as position:
        args = [argument(k, position) for k in range(len(cores))]
        call.scalars.inline(call.name, function._dispatcher, signature, args, types.none)
    markers.in_loop = was_in_loop


def _loop_axes(array: Elements, core: Sequence[str]) -> Sequence[Int]:
    return array.shape[: len(array.shape) - len(core)]


def _require_equal(shape: Sequence[Int], other: Sequence[Int]) -> None:
    for extent, wanted in zip(shape, other, strict=True):
        if extent is not wanted:
            extent.markers.trap_if(~extent.equals(wanted))


def _stencil(call: ArrayCall, function: Any, signature: Any) -> Any:
    """numba writes a function with the loops and the border for each caller, and that is lowered like a helper."""
    known = _STENCILS.setdefault(function, {})
    if signature.args not in known:
        known[signature.args] = _unshared(function, signature).compile_for_argtys(
            signature.args, {}, signature.return_type, None
        )
    compiled = known[signature.args]
    code = Code.kept_by(compiled)
    if not code or compiled.signature.return_type.dtype != signature.return_type.dtype:
        raise call.refusal()
    args = helpers.by_position(signature, call.args, call.keywords)
    return call.scalars.inline_code(function.kernel_ir.func_id.func_name, code, compiled.signature, args)


def _unshared(stencil: Any, signature: Any) -> Any:
    """Compiling a stencil adds to its map of types, and numba fails if it finds the additions there next time."""
    own = copy(stencil)
    *first, typemap, calltypes = stencil._type_cache[signature.args]
    own._type_cache = {signature.args: (*first, dict(typemap), calltypes)}
    return own


@lowers(raise_if_incompatible_array_sizes, required=None)
def _check_stencil_inputs(call: ArrayCall) -> None:
    first, *others = (call.elements(k) for k in range(len(call.args)))
    for other in others:
        if len(other.shape) != len(first.shape):
            raise call.refusal()
        for extent, needed in zip(other.shape, first.shape, strict=True):
            call.markers.trap_if(extent < needed)
