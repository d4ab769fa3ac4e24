"""numba's dispatcher with polyacc's pipeline: from the arguments of a call to the code that runs it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import sigutils, typeinfer, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import OmittedArg

from .. import timing
from . import hooks
from .cache.host_code import HostCodeCache
from .call.arguments import bind, check_types, mismatch
from .call.call_fallback import EXPECTED, CallFallback
from .call.foreign import check_defaults, foreign_among
from .call.handover import THREAD, is_offered
from .call.placement import Placed
from .call.shape_eval import sizes_in
from .call.specialization import Specialization
from .call.state import FunctionState
from .call.timeline import Timeline, holding, printed_afterwards, would_print
from .frontend.attempts import Attempts
from .frontend.callers import lower_calls_of
from .frontend.narrow import passes as narrow
from .narrow_types import array_type_of, declared
from .numba_options import for_dispatcher
from .options import Options
from .report.dry_run import build_ahead

_NO_KEYWORDS: Mapping[str, Any] = {}


class Dispatcher(narrow.Dispatcher, CallFallback):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._state = FunctionState(function, options)
        pipeline = partial(Attempts, self._state)
        super().__init__(function, pipeline_class=pipeline, **for_dispatcher(options.numba, options.exact))
        self._options = options
        self._declared: list[Any] | None = None
        numba.typeof(np.empty(0))  # imports `numpy.ma`, which a first call would do before any stage could begin
        if options.cache:
            self.enable_caching()

    def enable_caching(self) -> None:
        self._cache = HostCodeCache(self)

    def compile(self, signature: Any) -> Any:
        """numba's own, as the first episode of the signature's timeline."""
        kinds = tuple(sigutils.normalize_signature(declared(signature))[0])
        if kinds in self.overloads:
            return super().compile(signature)
        with printed_afterwards():
            with timing.recording(f"`{self.__name__}`") as episode, holding(global_compiler_lock):
                is_new = kinds not in self.overloads
                with timing.stage("numba's start"):
                    self._compilation_chain_init_hook()
                entry_point = super().compile(signature)
            if is_new:
                timeline = self._timeline_of(entry_point)
                timeline.title = f"{self.__name__}({', '.join(map(str, kinds))})"
                timeline.add(episode)
        return entry_point

    def add_overload(self, result: Any) -> None:
        super().add_overload(result)
        if self._state.asks and not isinstance(result.signature.return_type, types.Generator):
            lower_calls_of(result, self.targetctx)

    def _declare(self, signatures: list[Any]) -> None:
        """Compile these now, and no others later."""
        with typeinfer.register_dispatcher(self):
            for signature in signatures:
                self.compile(signature)
        self.disable_compile()
        self._declared = signatures

    def _specialization(self, entry_point: Any) -> Specialization:
        results = (each for each in list(self.overloads.values()) if each.entry_point is entry_point)
        compiled: Specialization = next(results).metadata["polyacc"]
        return compiled

    def _timeline_of(self, entry_point: Any) -> Timeline:
        return self._specialization(entry_point).timeline

    def typeof_pyval(self, value: object) -> Any:
        """numba asks this of what it does not know. The `TypeError` leads to `_call_fallback`."""
        if type(value) is np.ndarray and (kind := array_type_of(value)) is not None:  # the same, in a tenth of the time
            return kind
        if foreign_among((value,)):
            EXPECTED.value = None if isinstance(value, tuple) else id(type(value))
            raise TypeError
        return super().typeof_pyval(value)

    def _call_fallback(self, args: Sequence[Any], kwargs: Mapping[str, Any] = _NO_KEYWORDS) -> Any:
        """Make a call that numba cannot, or return `NotImplemented` if it is no such call."""
        placed = Placed(self, args, kwargs)
        return NotImplemented if placed.is_usual else placed.run()

    def _compiled_for(self, args: Any, kwargs: Any) -> tuple[Specialization, list[Any]]:
        if not (placed := Placed(self, args, kwargs)).is_usual:
            with placed.current():
                return self._compiled_for(*placed.foreign.for_questions())
        values, omitted = bind(self.py_func, args, kwargs)
        checking = self._check({name: value for name, value in values.items() if name not in omitted})
        kinds = tuple(
            types.Omitted(value) if name in omitted else self.typeof_pyval(value) for name, value in values.items()
        )
        if not self._can_compile:
            chosen = self.typingctx.resolve_overload(self.py_func, self.nopython_signatures, kinds, {})
            if not chosen:
                raise mismatch(self, kinds)
            kinds = tuple(chosen.args)
        elif kinds not in self.overloads:
            with printed_afterwards():
                kinds = self._compile_with_literals(kinds, list(values.values()))
                self._timeline_of(self.overloads[kinds].entry_point).add(checking)
        return self.overloads[kinds].metadata["polyacc"], list(values.values())

    def _compile_with_literals(self, kinds: tuple[Any, ...], values: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the types that it was compiled for: `numba.literally` asks for those of some values."""
        try:
            self.compile(kinds)
        except numba.ForceLiteralArg as request:
            literals = tuple(
                types.literal(values[k]) if k in request.requested_args else t for k, t in enumerate(kinds)
            )
            if literals == kinds:
                raise
            return self._compile_with_literals(literals, values)
        return kinds

    def _check(self, values: Mapping[str, object]) -> timing.Span:
        """Raise if numba has no type for a value. In a new process this takes time, as numba loads its extensions."""
        with timing.recording(f"`{self.__name__}`") as episode, timing.stage("numba's start"):
            self._compilation_chain_init_hook()
            check_types(self.py_func, values)
        return episode

    def _compile_for_args(self, *args: Any) -> Any:
        """numba calls this when no signature fits, with one value for each parameter, and then calls the result."""
        if foreign_among(args):  # one that has told numba its type, or has a buffer
            raise TypeError
        check_defaults(self.py_func, args)
        if would_print():  # the table is to have the kernels of that call too
            return printed_afterwards()(lambda *values: self._compile_for_args(*args)(*values))
        values = zip(inspect.signature(self.py_func).parameters, args, strict=False)
        checking = self._check(given := {name: value for name, value in values if not isinstance(value, OmittedArg)})
        with printed_afterwards():
            try:
                THREAD.first_call = (
                    self._state,
                    partial(build_ahead, [a.value if isinstance(a, OmittedArg) else a for a in args]),
                )
                entry_point = super()._compile_for_args(*args)
            finally:
                THREAD.first_call = None
            self._timeline_of(entry_point).add(checking)
        self._specialization(entry_point).sizes = [sizes_in(a.value if isinstance(a, OmittedArg) else a) for a in args]
        self._dump((), given)
        return entry_point

    def _dump(self, args: Any, kwargs: Any) -> None:
        if os.environ.get("POLYACC_DUMP") and not is_offered(self._state):
            hooks.dump(self, *Placed(self, args, kwargs).foreign.for_questions(with_values=True))

    def _explain_matching_error(self, *args: Any) -> None:
        """numba calls this in place of `_compile_for_args` if the signatures were declared."""
        raise mismatch(
            self, [types.Omitted(a.value) if isinstance(a, OmittedArg) else self.typeof_pyval(a) for a in args]
        )
