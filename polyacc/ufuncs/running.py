"""Run a call of a ufunc as a jitted loop nest, or else leave it to numba and count why."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numba import TypingError, njit

from ..errors import OffloadWarning
from ..jit.dispatcher import Function
from ..jit.frontend.recompiling import snapshot_of
from ..scop.rejection import Unsupported
from .offloading import Bound, Offloading
from .operands import Call, Form, Keywords, Misfit
from .planning import Layout, Plan, Planner
from .tallies import Tally

_LEAST_SIZE = 1 << 16
"""Smaller calls on NumPy arrays are numba's. It adds so many doubles in 18 µs, and the way to a nest takes 8 µs."""
_QUIET = frozenset({"ignore", "warn"})
_SMALL = "the call is too small to gain"


@dataclass
class _Way:
    """How to make the calls whose operands have the same forms."""

    nest: Function
    size: int
    numbers: list[tuple[int, Any]]
    """The operands that are numbers, each with the class that it is converted to."""
    new: list[tuple[int, Layout]]
    is_tried: bool = False
    refusal: str | None = None


class Running(Offloading):
    ufunc: Any
    _dispatcher: Any
    _numbas: Callable[..., Any]
    """numba's own `__call__`."""

    def _provide_for(self, function: Callable[..., Any], keywords: Mapping[str, Any], planner: Planner) -> None:
        self._semantics = {name: keywords[name] for name in ("fastmath", "boundscheck") if name in keywords}
        self._provide(function, keywords, error_model="numpy", nogil=True, **self._semantics)  # NumPy lets the GIL go
        self._planner, self._is_threaded = planner, keywords.get("target") == "parallel"
        is_default = self._options.policy.is_automatic or keywords.get("target") == "cpu"  # as it is in numba
        self._adapts = is_default and not self._options.strict
        self._least = _LEAST_SIZE if self._adapts else 1
        """The size from which on a call on NumPy arrays is offloaded. It grows with what a nest finds too small."""
        self._way = lru_cache(256)(self._new_way)
        self._bodies: dict[Any, Any] = {}
        self._warned: set[str] = set()
        self._tally = Tally(function, self._refusals)

    def _offer(self, method: str, numbas: Callable[..., Any], call: Call) -> Any:
        """`method` is the planner's, and `numbas` makes the same call."""
        try:
            way, operands = self._prepared(method, call)
            args = [value for value in operands if value is not None]
            made = way.nest(*args, **call.placement) if way.is_tried else self._try(way, args, call)
        except Unsupported as why:
            reason, is_misfit = why.reason, isinstance(why, Misfit)
        else:
            new = (made if type(made) is tuple else (made,)) if call.on_device else [operands[k] for k, _ in way.new]
            for (k, layout), array in zip(way.new, new, strict=False):
                is_number = not layout.shape and (method == "reduce" or not call.on_device)
                operands[k] = array[()] if is_number else array
            results = operands[self._planner.inputs if method == "call" else -1 :]
            return results[0] if len(results) == 1 else tuple(results)
        if self._options.strict and not is_misfit:
            raise self._not_offloaded(reason)
        return self._left_to(numbas, call, reason)

    def _left_to(self, function: Callable[..., Any], call: Call, reason: str) -> Any:
        """Make a call of numba's, on copies of any device arrays."""
        function = partial(self._tally.timed, self._dispatcher, function)
        result, fetched = call.on_copies(function) if call.on_device else (function(*call.args, **call.kwargs), 0)
        self._numbas_calls += 1
        if reason != _SMALL:
            self._refusals[reason] += 1
        if fetched and reason not in self._warned:
            self._warned.add(reason)
            code = self.__wrapped__.__code__
            message = f"`{self.__name__}`: this call copied {fetched:,} bytes from the GPU to the host, as {reason}."
            warnings.warn_explicit(message, OffloadWarning, code.co_filename, code.co_firstlineno)
        return result

    def _prepared(self, method: str, call: Call) -> tuple[_Way, list[Any]]:
        """With the operands that its nest takes, and None for those that it makes."""
        if method == "call":
            own = self._planner
            operands, keywords = call.of_ufunc(own.inputs, len(own.cores), own.written, own.is_elementwise)
        else:
            operands, keywords = call.of_fold(method == "reduce", self.ufunc.identity)
        forms = tuple([None if value is None else call.form(value) for value in operands])
        way = self._way(method, forms, keywords, bool(call.on_device), self.ufunc.ntypes)
        if way.refusal:
            raise Unsupported(way.refusal)
        if not call.on_device:
            if not _QUIET.issuperset(np.geterr().values()):
                raise Unsupported("`np.errstate` asks for floating-point errors, which kernels do not notice")
            if way.size < self._least:
                raise Unsupported(_SMALL)
            for k, layout in way.new:  # NumPy's allocator asks for huge pages, and its arrays own their memory
                operands[k] = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
        for k, convert in way.numbers:
            operands[k] = convert(operands[k])
        return way, operands

    def _new_way(self, method: str, forms: Sequence[Form | None], keywords: Keywords, on_device: bool, _: int) -> _Way:
        """The last argument counts the ufunc's loops, since one that has more may choose another."""
        rehearse = self._numbas if method == "call" else getattr(self.ufunc, method)
        plan = getattr(self._planner, method)(rehearse, forms, dict(keywords))
        operands = list(enumerate(plan.nest.operands))
        numbers = [(k, each.inner.type) for k, each in operands if each.is_number]
        new = [(k, plan.layout(each)) for k, each in operands if each.is_new]
        nest = plan.nest if on_device else plan.nest.taking_its_outputs()
        function = self._nest((nest, plan.read_only), lambda: nest.function(self.__wrapped__, self._body(plan)))
        return _Way(function, plan.size, numbers, new)

    def _body(self, plan: Plan) -> Any:
        if (key := (plan.signature, plan.read_only)) not in self._bodies:
            self._bodies[key] = self._helper(*key)
        if isinstance(body := self._bodies[key], str):
            raise Unsupported(body)
        return body

    def _helper(self, signature: Any, read_only: Set[int]) -> Any:
        """The body as a function for a nest to call, with the globals that numba's loop has. Or else, why not."""
        snapshot = snapshot_of(self._dispatcher, self._dispatcher.overloads[signature])
        if not snapshot or snapshot.lost():
            return "it was compiled when its globals had other values"
        args = (each.copy(readonly=True) if k in read_only else each for k, each in enumerate(signature.args))
        decorate = njit([signature.return_type(*args)], error_model="numpy", no_cfunc_wrapper=True, **self._semantics)
        try:
            return decorate(snapshot.restored())
        except TypingError:
            if not read_only:
                raise
            return "an operand is read-only, and the function needs one that it could write"

    def _try(self, way: _Way, args: Sequence[Any], call: Call) -> Any:
        """The first call of a way. If the nest runs numba's loops, numba's ufunc takes such calls from now on."""
        adapts, before = self._adapts and not call.on_device, way.nest.stats
        try:
            if adapts and self._is_threaded and (refused := way.nest.explain(*args).rejections):
                way.refusal = refused[0].reason
                raise Unsupported(way.refusal)
            made = way.nest(*args, **call.placement)
        except TypingError:
            way.refusal = "a signature asks for contiguous arrays, which numba cannot tell these to be"
            raise Unsupported(way.refusal) from None
        if adapts and (after := way.nest.stats).calls["numba"] > before.calls["numba"]:
            way.refusal = next((why for why, count in after.fallbacks.items() if count > before.fallbacks[why]), None)
            self._least = self._least if way.refusal else max(self._least, way.size + 1)
        way.is_tried = True
        return made

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        way, operands = self._prepared("call", call := Call(args, kwargs))
        return Bound(way.nest, [value for value in operands if value is not None], call.placement)
