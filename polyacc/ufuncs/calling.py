"""What `vectorize` and `guvectorize` return: numba's ufuncs, which hand their larger calls to jitted loop nests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numba.np.ufunc import dufunc, gufunc, parallel

from ..jit.call.foreign import foreign_among
from ..jit.options import OWN
from ..runtime import meter
from .operands import PLACEMENT, WEAK, Call
from .planning import Planner
from .running import Running
from .shapes import size_of

_PLAIN = frozenset({*WEAK, bool, *np.sctypeDict.values()})
"""Arguments of these classes are no arrays, and override nothing."""
_ARRAY = np.ndarray


class _Calling(Running):
    _direct: Callable[..., Any]
    """The same as `_numbas`, or quicker, for arguments that do not override it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """numba's own `__call__` is in Python too, and a small call runs this one in its place."""
        most, shape, is_plain = 0, None, True
        for value in args:
            if type(value) is _ARRAY:
                if (own := value.shape) != shape:
                    most, shape = (most or 1) * value.size, own
            elif type(value) not in _PLAIN:
                is_plain = False
        if kwargs and (len(kwargs) > 1 or type(kwargs.get("out")) is not _ARRAY):
            is_plain = False
        if (most < self._least or self._is_small(args, kwargs)) and (is_plain or _is_on_host(args, kwargs)):
            call = self._direct if is_plain else self._numbas
            self._numbas_calls += 1
            if meter.total:
                return self._tally.timed(self._dispatcher, call, *args, **kwargs)
            return call(*args, **kwargs) if kwargs else call(*args)
        return self._offer("call", self._numbas, Call(args, kwargs))

    def _is_small(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """By the shapes of the positional arguments, where those tell."""
        shapes = tuple([value.shape if type(value) is _ARRAY else () for value in args])
        return 1 < size_of(self._planner.cores, shapes) < self._least and "axes" not in kwargs and "axis" not in kwargs


def _is_on_host(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call surely has no device arrays, and names no device or stream."""
    return not foreign_among((*args, *kwargs.values())) and PLACEMENT.isdisjoint(kwargs)


def _for_numba(keywords: Mapping[str, Any], *taken: str) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in (*OWN, "identity", *taken)}


class UFunc(_Calling, dufunc.DUFunc):
    """What `vectorize` returns."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        identity, cache = keywords.get("identity"), keywords.get("cache", False)
        dufunc.DUFunc.__init__(self, function, identity, cache, _for_numba(keywords))
        self._numbas, self._direct = partial(dufunc.DUFunc.__call__, self), super(dufunc.DUFunc, self).__call__
        self._chosen = self.ufunc
        cores, signatures = ((),) * self.nargs, self._dispatcher.overloads
        planner = Planner(cores, self.nin, frozenset({self.nin}), True, signatures, lambda: self._chosen)
        self._provide_for(function, keywords, planner)

    def declared(self, signatures: Sequence[Any], is_final: bool) -> Self:
        for signature in signatures:
            self.add(signature)
        if is_final:
            self.disable_compile()
            if self._is_threaded:
                builder = parallel.ParallelUFuncBuilder(self.__wrapped__, self._keywords.get("identity"))
                builder._cres, builder._sigs = dict(self._dispatcher.overloads), list(self._dispatcher.overloads)
                self._chosen = builder.build_ufunc()
                self._numbas = partial(self._chosen)
            self._direct = self._chosen
        return self

    def _recipe(self) -> tuple[tuple[Any, ...], list[Any], bool]:
        return (), list(self._dispatcher.overloads), self._frozen

    def outer(self, *args: Any, **kwargs: Any) -> Any:
        """The function of each pair of an element of one array and one of another."""
        if len(args) == self.nin == 2 and all(map(Call(args, {}).is_array, args)) and hasattr(args[0], "__getitem__"):
            return self(args[0][(..., *[None] * len(args[1].shape))], args[1], **kwargs)
        return self._numbas_method("outer", args, kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        """Combine the elements along some axes."""
        return self._fold("reduce", args, kwargs)

    def accumulate(self, *args: Any, **kwargs: Any) -> Any:
        """Combine the elements along an axis, and keep each step."""
        return self._fold("accumulate", args, kwargs)

    def reduceat(self, *args: Any, **kwargs: Any) -> Any:
        """numba's own, on copies of any device arrays."""
        return self._numbas_method("reduceat", args, kwargs)

    def at(self, *args: Any, **kwargs: Any) -> Any:
        """numba's own, on copies of any device arrays."""
        return self._numbas_method("at", args, kwargs)

    def _fold(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if args and (args[0].size >= self._least if type(args[0]) is _ARRAY else foreign_among(args)):
            return self._offer(name, self._own(name), Call(args, kwargs))
        return self._numbas_method(name, args, kwargs)

    def _own(self, name: str) -> Callable[..., Any]:
        return partial(getattr(dufunc.DUFunc, name), self)

    def _numbas_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not _is_on_host(args, kwargs):
            return self._left_to(self._own(name), Call(args, kwargs), f"`{name}` is not offloaded")
        self._numbas_calls += 1
        if meter.total:
            return self._tally.timed(self._dispatcher, self._own(name), *args, **kwargs)
        return getattr(dufunc.DUFunc, name)(self, *args, **kwargs)


class GUFunc(_Calling, gufunc.GUFunc):
    """What `guvectorize` returns."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any], layout: str) -> None:
        identity, cache = keywords.get("identity"), keywords.get("cache", False)
        options, writable = _for_numba(keywords, "is_dynamic", "writable_args"), keywords.get("writable_args", ())
        gufunc.GUFunc.__init__(self, function, layout, identity, cache, keywords["is_dynamic"], options, writable)
        if keywords.get("target") == "parallel":
            self.gufunc_builder = parallel.ParallelGUFuncBuilder(function, layout, identity, cache, options, writable)
            self._dispatcher = self.gufunc_builder.nb_func
        builder, signatures = self.gufunc_builder, self._dispatcher.overloads
        cores = tuple(map(tuple, (*builder.sin, *builder.sout)))
        written = frozenset({*builder.writable_args, *range(self.nin, self.nargs)})
        self._provide_for(function, keywords, Planner(cores, self.nin, written, False, signatures, lambda: self.ufunc))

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
