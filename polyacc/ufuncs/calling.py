"""What `vectorize` and `guvectorize` return: numba's ufuncs, which hand their larger calls to jitted loop nests."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import numba
import numpy as np
from numba.np.ufunc import dufunc, gufunc, parallel

from ..errors import OffloadWarning
from ..jit.call.foreign import foreign_among
from ..jit.dispatcher import Function
from ..jit.frontend.recompiling import snapshot_of
from ..jit.options import OWN
from ..runtime import meter
from ..scop.rejection import Unsupported
from .offloading import Bound, Offloading
from .operands import PLACEMENT, WEAK, Call, Form, Misfit
from .planning import Layout, Planner, layout_of
from .shapes import size_of
from .tallies import Tally

_LEAST_SIZE = 1 << 16
"""Smaller calls on NumPy arrays are numba's. Its cheapest loop takes 25 µs here, a few times the way to a nest."""
_PLAIN = frozenset({*WEAK, bool, str, type, type(None), *np.sctypeDict.values()})
"""Arguments of these classes are no arrays, and override nothing."""
_QUIET = frozenset({"ignore", "warn"})
_SMALL = "the call is too small to gain"

_Keywords = tuple[tuple[str, Any], ...]


@dataclass
class _Plan:
    """How to make the calls whose operands have the same forms."""

    nest: Function
    size: int
    numbers: list[tuple[int, Any]]
    """The operands that are numbers, each with the class that it is converted to."""
    new: list[tuple[int, Layout]]
    is_tried: bool = False
    refusal: str | None = None


class _Ufunc(Offloading):
    ufunc: Any
    _dispatcher: Any
    _frozen: bool
    _numbas: Callable[..., Any]
    """numba's own `__call__`."""
    _direct: Callable[..., Any]
    """The same, or quicker, for arguments that do not override it."""

    def _provide_for(self, function: Callable[..., Any], keywords: Mapping[str, Any], planner: Planner) -> None:
        self._semantics = {name: keywords[name] for name in ("fastmath", "boundscheck") if name in keywords}
        self._provide(function, keywords, error_model="numpy", nogil=True, **self._semantics)  # NumPy lets the GIL go
        self._planner, self._is_threaded = planner, keywords.get("target") == "parallel"
        is_default = self._options.policy.is_automatic or keywords.get("target") == "cpu"  # as in numba
        self._adapts = is_default and not self._options.strict
        self._least = _LEAST_SIZE if self._adapts else 1
        """The size from which on a call on NumPy arrays is offloaded. It grows with what a nest leaves to numba."""
        self._plan = lru_cache(256)(self._new_plan)
        self._bodies: dict[Any, Any] = {}
        self._warned: set[str] = set()
        self._tally = Tally(function, self._refusals)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        bound, shape, call = 0, None, self._direct
        for value in values:
            if (kind := type(value)) is np.ndarray:
                if value.shape != shape:
                    bound, shape = (bound or 1) * value.size, value.shape
            elif kind not in _PLAIN:
                call = self._numbas
        if (
            (bound < self._least or self._size(args) < self._least)
            and (call is self._direct or not foreign_among(values))
            and (not kwargs or PLACEMENT.isdisjoint(kwargs))
        ):
            self._numbas_calls += 1
            return self._tally.timed(self._dispatcher, call, *args, **kwargs) if meter.total else call(*args, **kwargs)
        return self._call(Call(args, kwargs))

    def _size(self, args: Sequence[Any]) -> int:
        shapes = [value.shape if type(value) is np.ndarray else _shape_of(value) for value in args]
        return size_of(self._planner.cores, tuple(shapes))

    def _call(self, call: Call) -> Any:
        try:
            plan, operands = self._planned(call)
            return self._run(plan, operands, call)
        except Unsupported as why:
            reason, is_misfit = why.reason, isinstance(why, Misfit)
        if self._options.strict and not is_misfit:
            raise self._not_offloaded(reason)
        return self._left_to(self._numbas, call, reason)

    def _left_to(self, function: Callable[..., Any], call: Call, reason: str) -> Any:
        """Make a call of numba's, on copies of any device arrays."""
        function = partial(self._tally.timed, self._dispatcher, function)
        result, fetched = call.on_copies(function) if call.on_device else (function(*call.args, **call.kwargs), 0)
        self._numbas_calls += 1
        if reason != _SMALL:
            self._refusals[reason] += 1
        if fetched and reason not in self._warned:
            self._warned.add(reason)
            code = self.py_func.__code__
            message = f"`{self.__name__}`: this call copied {fetched:,} bytes from the GPU to the host, as {reason}."
            warnings.warn_explicit(message, OffloadWarning, code.co_filename, code.co_firstlineno)
        return result

    def _planned(self, call: Call) -> tuple[_Plan, list[Any]]:
        """With the operands that its nest takes, and None for those that it makes."""
        planner = self._planner
        operands = call.operands(planner.inputs, len(planner.cores) - planner.inputs)
        if written := [value for k, value in enumerate(operands) if value is not None and planner.is_written(k)]:
            operands = [v if planner.is_written(k) else call.apart_from(v, written) for k, v in enumerate(operands)]
        forms = tuple(None if value is None else call.form(value) for value in operands)
        keywords = _hashable(call.kwargs) if call.kwargs else ()
        plan = self._plan(forms, keywords, bool(call.on_device), self.ufunc.ntypes)
        if plan.refusal:
            raise Unsupported(plan.refusal)
        if not call.on_device:
            if plan.size < self._least:
                raise Unsupported(_SMALL)
            if not _QUIET.issuperset(np.geterr().values()):
                raise Unsupported("`np.errstate` asks for floating-point errors, which kernels do not notice")
        for k, convert in plan.numbers:
            operands[k] = convert(operands[k])
        if not call.on_device:  # NumPy's allocator asks for huge pages, and its arrays own their memory
            for k, layout in plan.new:
                operands[k] = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
        return plan, operands

    def _new_plan(self, forms: Sequence[Form | None], given: _Keywords, on_device: bool, _loops: int) -> _Plan:
        """A ufunc with more `_loops` may choose another."""
        planner, keywords = self._planner, dict(given)
        if "axes" in keywords or "axis" in keywords or "keepdims" in keywords:
            raise Unsupported("`axes=`, `axis=` and `keepdims=` are not offloaded")
        extents = planner.extents(forms)
        planner.rehearse(self._numbas, forms, keywords)
        loop = planner.loop(self._direct if isinstance(self._direct, np.ufunc) else self.ufunc, forms, keywords)
        signature = next(each for each in list(self._dispatcher.overloads) if planner.dtypes(each) == loop)
        nest = planner.nest(forms, extents, signature, keywords.get("order", "K"))
        numbers = [(k, each.inner.type) for k, each in enumerate(nest.operands) if each.is_number]
        new = [(k, layout_of(each, nest.order, extents)) for k, each in enumerate(nest.operands) if each.is_new]
        if not on_device:
            nest = replace(nest, operands=tuple(replace(each, is_new=False) for each in nest.operands))
        function = self._nest(nest, lambda: nest.function(self.py_func, self._body(signature)))
        return _Plan(function, extents.size, numbers, new)

    def _body(self, signature: Any) -> Any:
        """As a helper, with the globals that numba's loop has. Arrays keep their own layouts and may be read-only."""
        if signature not in self._bodies:
            snapshot = snapshot_of(self._dispatcher, self._dispatcher.overloads[signature])
            if not snapshot or snapshot.lost():
                raise Unsupported("it was compiled when its globals had other values")
            declared = [signature] if self._planner.is_elementwise else None
            options = {"error_model": "numpy", "no_cfunc_wrapper": True, **self._semantics}
            self._bodies[signature] = numba.njit(declared, **options)(snapshot.restored())
        return self._bodies[signature]

    def _run(self, plan: _Plan, operands: list[Any], call: Call) -> Any:
        args = [value for value in operands if value is not None]
        made = plan.nest(*args, **call.placement) if plan.is_tried else self._try(plan, args, call)
        for (k, _), array in zip(plan.new, made if type(made) is tuple else (made,), strict=False):
            if call.on_device:
                operands[k] = array
        for k, layout in plan.new:
            if not layout.shape and not call.on_device:
                operands[k] = operands[k][()]
        results = operands[self._planner.inputs :]
        return results[0] if len(results) == 1 else tuple(results)

    def _try(self, plan: _Plan, args: Sequence[Any], call: Call) -> Any:
        """The first call of a plan. If the nest runs numba's loops, numba's ufunc takes such calls from now on."""
        adapts = self._adapts and not call.on_device
        try:
            if adapts and self._is_threaded and (refused := plan.nest.explain(*args).rejections):
                plan.refusal = refused[0].reason
                raise Unsupported(plan.refusal)
            before = plan.nest.stats.calls["numba"]
            made = plan.nest(*args, **call.placement)
        except numba.TypingError:
            plan.refusal = "its body does not compile for the operands as they are, one of which may be read-only"
            raise Unsupported(plan.refusal) from None
        if adapts and plan.nest.stats.calls["numba"] > before:
            self._least = max(self._least, plan.size + 1)
        plan.is_tried = True
        return made

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        plan, operands = self._planned(call := Call(args, kwargs))
        return Bound(plan.nest, [value for value in operands if value is not None], call.placement)


def _shape_of(value: Any) -> tuple[int, ...]:
    return np.shape(value) if type(value) in (list, tuple) else ()


def _hashable(kwargs: Mapping[str, Any]) -> _Keywords:
    keywords = tuple(item for item in kwargs.items() if item[0] != "out")
    for name, value in keywords:
        if not isinstance(value, str | int | type | np.dtype | tuple | None):
            raise Unsupported(f"`{name}=` is not offloaded")
    return keywords


def _for_numba(keywords: Mapping[str, Any], *taken: str) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in (*OWN, "identity", *taken)}


def _numbas_method(name: str) -> Callable[..., Any]:
    def method(self: UFunc, *args: Any, **kwargs: Any) -> Any:
        own = getattr(dufunc.DUFunc, name)
        if not foreign_among((*args, *kwargs.values())):
            return own(self, *args, **kwargs)
        return self._left_to(partial(own, self), Call(args, kwargs), f"`{name}` is not offloaded")

    method.__name__, method.__doc__ = name, "numba's own, on copies of any device arrays."
    return method


class UFunc(_Ufunc, dufunc.DUFunc):
    """What `vectorize` returns."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        identity, cache = keywords.get("identity"), keywords.get("cache", False)
        dufunc.DUFunc.__init__(self, function, identity, cache, _for_numba(keywords))
        self._provide_for(function, keywords, Planner(((),) * self.nargs, self.nin, frozenset(), True))
        self._numbas = partial(dufunc.DUFunc.__call__, self)
        self._direct = super(dufunc.DUFunc, self).__call__

    def declared(self, signatures: Sequence[Any], is_final: bool) -> Self:
        for signature in signatures:
            self.add(signature)
        if is_final:
            self.disable_compile()
            self._direct = self.ufunc
        if is_final and self._is_threaded:
            builder = parallel.ParallelUFuncBuilder(self.py_func, self._keywords.get("identity"))
            builder._cres, builder._sigs = dict(self._dispatcher.overloads), list(self._dispatcher.overloads)
            self._direct = builder.build_ufunc()
            self._numbas = partial(self._direct)
        return self

    def _recipe(self) -> tuple[tuple[Any, ...], list[Any], bool]:
        return (), list(self._dispatcher.overloads), self._frozen

    accumulate, at, outer, reduce, reduceat = map(_numbas_method, ("accumulate", "at", "outer", "reduce", "reduceat"))


class GUFunc(_Ufunc, gufunc.GUFunc):
    """What `guvectorize` returns."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any], layout: str) -> None:
        identity, cache = keywords.get("identity"), keywords.get("cache", False)
        options, writable = _for_numba(keywords, "is_dynamic", "writable_args"), keywords.get("writable_args", ())
        gufunc.GUFunc.__init__(self, function, layout, identity, cache, keywords["is_dynamic"], options, writable)
        if keywords.get("target") == "parallel":
            self.gufunc_builder = parallel.ParallelGUFuncBuilder(function, layout, identity, cache, options, writable)
            self._dispatcher = self.gufunc_builder.nb_func
        builder = self.gufunc_builder
        cores = tuple(map(tuple, (*builder.sin, *builder.sout)))
        self._provide_for(function, keywords, Planner(cores, self.nin, frozenset(builder.writable_args), False))

    def build_ufunc(self) -> Self:
        gufunc.GUFunc.build_ufunc(self)
        self._numbas = partial(gufunc.GUFunc.__call__, self)
        self._direct = self.ufunc if self._frozen else partial(self._numbas)
        return self

    def declared(self, signatures: Sequence[Any], is_final: bool) -> Self:
        for signature in signatures:
            self.add(signature)
        if is_final:
            self.disable_compile()
        return self.build_ufunc()

    def _recipe(self) -> tuple[tuple[Any, ...], list[Any], bool]:
        return (self.gufunc_builder.signature,), list(self.gufunc_builder._sigs), self._frozen
