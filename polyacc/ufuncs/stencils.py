"""What `stencil` returns. A call from Python is that of a jitted function which only calls numba's stencil."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
from numba.core import compiler
from numba.stencils.stencil import StencilFunc

from ..jit.call.foreign import Foreign
from ..jit.options import OWN
from .offloading import Bound, Offloading
from .operands import PLACEMENT
from .writing import parameters_of, written


class Stencil(Offloading, StencilFunc):
    """numba compiles its own stencil again for every call from Python, so not even a small call is left to it."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        numbas = {name: value for name, value in keywords.items() if name not in OWN}
        functools.update_wrapper(self, function)
        StencilFunc.__init__(self, compiler.run_frontend(function), "constant", numbas)
        self._provide(function, keywords)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        nest, given, placement = self._bound(args, kwargs)
        try:
            return nest(*given, **placement)
        except numba.TypingError as error:
            failure = error
        StencilFunc.__call__(self, *Foreign(nest.py_func, given, {}).for_questions()[0][: len(args)])
        raise failure  # numba's own call has a clearer error, unless `out` is the cause

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        for name in kwargs.keys() - PLACEMENT - {"out"}:
            raise TypeError(f"{self.__name__}() got an unexpected keyword argument {name!r}")
        if len(args) != (count := self.kernel_ir.arg_count):
            raise TypeError(f"{self.__name__}() takes {count} positional arguments, and was given {len(args)}")
        out = kwargs.get("out")
        nest = self._nest(out is None, lambda: self._write(out is not None))
        placement = {name: kwargs[name] for name in kwargs.keys() & PLACEMENT}
        return Bound(nest, args if out is None else (*args, out), placement)

    def _write(self, has_out: bool) -> Callable[..., Any]:
        """numba fails to compile one stencil twice for the same types, so each nest has its own."""
        names = parameters_of(self.__wrapped__)
        body = StencilFunc(self.kernel_ir, self.mode, self.options)
        parameters, arguments = ([*names, "out"], [*names, "out=out"]) if has_out else (names, names)
        return written(self.__wrapped__, parameters, [f"return body({', '.join(arguments)})"], {"body": body})
