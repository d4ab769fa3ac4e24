"""Compile a signature with as much of polyacc as works for it. A bug of ours ends in numba's code and a warning."""

from __future__ import annotations

import traceback
import warnings
from typing import Any

from numba.core import errors

from ...errors import BugWarning, DeviceError, ScheduleError, pass_on_interrupt
from ..call.executor import Executor
from ..call.handover import is_offered
from ..call.specialization import Specialization
from ..call.state import FunctionState
from .narrow.passes import Compiler
from .numba_pipeline import Attempt, Pipeline
from .parfors import NoParfors, ParforsFailed


class Attempts:
    """Takes the place of numba's pipeline class, and gets the same arguments after `state`."""

    def __init__(self, state: FunctionState, *arguments: Any) -> None:
        self._state = state
        *self._contexts, self._flags, self._locals = arguments

    def compile_extra(self, function: Any) -> Any:
        attempt = Attempt(self._state, has_pranges=self._flags.auto_parallel.prange)
        try:
            return self._with_regions(function, attempt)
        except (Warning, ScheduleError, DeviceError):  # a warning is raised if a filter has made it an error
            raise
        except Exception as error:
            pass_on_interrupt(error)
            if not attempt.is_typed:
                raise
            bug = traceback.format_exc()
        return self._without_regions(function, bug)

    def _run(self, function: Any, attempt: Attempt, parfors: bool = True) -> Any:
        flags = self._flags.copy()
        if not parfors:
            flags.auto_parallel = False
        result = Pipeline.of(attempt)(*self._contexts, flags, self._locals).compile_extra(function)
        Executor(result.metadata["polyacc"])
        return result

    def _with_regions(self, function: Any, attempt: Attempt) -> Any:
        """If numba's parallel loops cannot be had beside the kernels, the kernels are kept."""
        try:
            return self._run(function, attempt)
        except NoParfors:
            cause = None
        except ParforsFailed as failure:
            if not attempt.has_regions:
                raise
            cause = failure.__cause__
        result = self._run(function, attempt, parfors=False)
        if cause:
            compiled = result.metadata["polyacc"]
            message = f"`{compiled.name}`: the loops that are not offloaded run on one thread, as parallel=True failed"
            message += f" with {type(cause).__name__}: {cause}"
            warnings.warn_explicit(message, errors.NumbaWarning, compiled.filename, compiled.line)
        return result

    def _without_regions(self, function: Any, bug: str) -> Any:
        """An error that numba's own pipeline has too is no bug of ours, and is raised as numba raises it."""
        try:
            return self._run(function, Attempt(self._state, bug))
        except Warning:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            failure = error
        result = Compiler(*self._contexts, self._flags, self._locals).compile_extra(function)
        self._state.asks = False
        if is_offered(self._state):  # nothing would fetch its arguments
            raise failure
        compiled = result.metadata["polyacc"] = Specialization.after_bug(self._state, bug)
        message = f"it runs as numba's own, and its calls are not counted, because of a bug in polyacc:\n{bug}"
        self._state.warn(BugWarning, compiled.rejections[0].reason, compiled.line, message)
        return result
