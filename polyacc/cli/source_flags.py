"""From `FILE.py:NAME` and `--inputs` to a decorated function and its arguments."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from ..errors import ScheduleError
from ..files import Malformed
from ..formats import npz
from ..formats.common import blaming
from ..formats.function import Options
from ..jit.dispatcher import Function
from ..jit.redecorating import options_of, with_options
from ..profiler.operations.user import load
from ..schedules.replay import check_target
from ..stages.values import check_names
from ..usage import UsageError
from .stage_flags import tuned

OPERAND = "FILE.py:NAME"


def decorated(flags: argparse.Namespace, target: str | None) -> Function:
    """Without a `target`, it keeps its own."""
    given = load(flags.operand)
    if not inspect.isfunction(python := getattr(given, "py_func", given)):
        raise UsageError(f"{flags.operand} is not a Python function")
    own = options_of(given)
    new = tuned(Options(own.exact, own.math, own.config, script=own.script), flags, python.__name__)
    with compiling():
        if new.script:
            check_target(new.script, target or own.target)
        return with_options(
            given, target=target or own.target, exact=new.exact, math=new.math, config=new.config, script=new.script
        )


@contextmanager
def compiling() -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        raise UsageError(str(error)) from None
    except NumbaError as error:
        raise UsageError(f"numba cannot compile the function for these arguments:\n{str(error).strip()}") from None


def read_arguments(function: Function, path: str) -> inspect.BoundArguments:
    signature = inspect.signature(function.py_func)
    with blaming(path):
        values = {name: _as_passed(value) for name, value in npz.read_values(path).items()}
        bound = inspect.BoundArguments(signature, {k: values[k] for k in signature.parameters if k in values})
        try:
            check_names(function.__name__, values, {k: p.default is p.empty for k, p in signature.parameters.items()})
            with compiling():
                function._compiled_for(bound.args, bound.kwargs)
        except TypeError as error:
            raise Malformed(str(error)) from None
    return bound


def _as_passed(value: Any) -> Any:
    """An array without axes is a number."""
    if isinstance(value, tuple):
        return tuple(map(_as_passed, value))
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value
