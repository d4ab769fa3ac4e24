"""Steps as data, applied to a tree and checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..abi.target import TargetKind
from ..errors import ScheduleError
from ..scop import limits
from ..scop.budget import TooIntricate, operation_limit
from ..scop.model import Scop
from . import marking, reductions, reshaping
from .checks import Checked
from .names import listed
from .script import Argument, Script, ScriptStep
from .source import as_written
from .tree import Tree, walk

_MOST_DEPTH = 2 * limits.NEST_DEPTH
_STEPS: dict[str, Callable[..., Tree]] = {
    step.__name__: step
    for step in (
        *(reshaping.split, reshaping.tile, reshaping.reorder, reshaping.fuse, reshaping.fission, reshaping.skew),
        *(marking.unroll, marking.vectorize, marking.parallel, marking.bind, marking.cache_read, marking.cache_write),
        *(reductions.decompose_reduction, reductions.rfactor, marking.auto),
    )
}
_KINDS: dict[str, tuple[type, bool, str]] = {
    "str": (str, False, "a name"),
    "int": (int, False, "an integer"),
    "Sequence[str]": (str, True, "a tuple of names"),
    "Sequence[int]": (int, True, "a tuple of integers"),
}
"""For each annotation of a step's parameter: the type, whether it comes as a tuple, and what to call that."""


@contextmanager
def bounded() -> Iterator[None]:
    try:
        with operation_limit(limits.STEP_OPERATIONS):
            yield
    except TooIntricate:
        raise ScheduleError("the loops are too intricate to analyse") from None


def start(scop: Scop, exact: bool) -> Tree:
    with bounded():
        return as_written(scop, exact)


def apply(tree: Tree, call: ScriptStep) -> Tree:
    """Raises `ScheduleError`."""
    try:
        if call.name not in _STEPS:
            raise ScheduleError(f"there is no such step. The steps are {listed(_STEPS)}")
        if tree.automatic:
            raise ScheduleError("`auto` has finished this schedule, so no step can follow it")
        _check_arguments(_STEPS[call.name], call)
        with bounded():
            tree = _STEPS[call.name](tree, *call.args, **dict(call.options))
            if any(len(path) > _MOST_DEPTH for _, path in walk(tree.body)):
                raise ScheduleError(f"loops would be nested more than {_MOST_DEPTH} deep")
            return Checked(tree).tree
    except ScheduleError as error:
        raise ScheduleError(f"{call}: {error}.") from None


def _check_arguments(step: Callable[..., Any], call: ScriptStep) -> None:
    signature = inspect.signature(step)
    try:
        given = signature.bind(None, *call.args, **dict(call.options)).arguments
    except TypeError as error:
        raise ScheduleError(str(error)) from None
    for name, value in list(given.items())[1:]:
        parameter = signature.parameters[name]
        kind, is_tuple, description = _KINDS[parameter.annotation.removesuffix(" | None")]
        is_tuple = is_tuple or parameter.kind == parameter.VAR_POSITIONAL
        items: tuple[Argument, ...] = value if isinstance(value, tuple) else (value,)
        if isinstance(value, tuple) != is_tuple or not all(type(item) is kind for item in items):
            raise ScheduleError(f"`{name}` has to be {description}")


def replay(scop: Scop, script: Script, exact: bool) -> Tree:
    """Raises `ScheduleError`."""
    tree = start(scop, exact)
    for call in script.steps:
        tree = apply(tree, call)
    return tree


def intended_kind(script: Script) -> TargetKind | None:
    """Where `target="auto"` runs a schedule if it can, or None if the steps leave that to the compiler."""
    names = {call.name for call in script.steps}
    return TargetKind.CUDA if "bind" in names else None if "auto" in names else TargetKind.CPU


def check_target(script: Script, kind: TargetKind) -> None:
    """Raises `ScheduleError`."""
    if not kind.has_device and intended_kind(script) is TargetKind.CUDA:
        step = next(call for call in script.steps if call.name == "bind")
        raise ScheduleError(
            f'{step} needs a GPU\'s grid, and the target is "cpu". Use `parallel` in its place, '
            'or the target "cuda", "emulate" or "auto".'
        )
