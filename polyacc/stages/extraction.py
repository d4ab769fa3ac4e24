"""From a Python function to what a `.scop` holds, by way of the decorator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from numba.core.errors import NumbaError

from ..formats.common import StageError
from ..formats.function import Function, Options, Routine, Wrapper
from ..formats.kinds import format_kind
from ..formats.routine_writer import format_routine
from ..jit.call.specialization import Specialization
from ..jit.call.variants import Inputs
from ..jit.frontend.whole_function import NotWhole
from .routines import Routines


class Extraction:
    """The regions of one signature. With `arguments`, they have the variants and tuned settings of that call."""

    def __init__(self, compiled: Specialization, arguments: Sequence[Any] | None) -> None:
        self._compiled, self._routines = compiled, Routines(compiled)
        self._values = {} if arguments is None else compiled.outline.shapes.first_values(arguments)
        self._regions = [region for region in compiled.regions if region.outline.has_loops]
        if not self._regions:
            causes = "".join(f"\n  line {each.line}: {each.reason}" for each in compiled.rejections)
            raise StageError(f"`{compiled.name}` has no loop that can be offloaded{causes and ':'}{causes}")

    def __len__(self) -> int:
        return len(self._regions)

    @cached_property
    def whole(self) -> Function | str:
        """The function as one region, or the reason why it is not one."""
        declared = inspect.signature(self._compiled.function).parameters
        if any(each.kind is each.VAR_POSITIONAL for each in declared.values()):
            return "it takes any number of arguments"
        defaults = {name: each.default for name, each in declared.items() if each.default is not each.empty}
        try:
            return self._function(0, *self._routines.whole(defaults))
        except NotWhole as why:
            return str(why)

    def function(self, number: int | None) -> Function:
        """A region that is the whole function stays so, whether or not it is asked for by `number`."""
        name = self._compiled.name
        if number is not None and not 0 <= number < len(self):
            raise StageError(f"`{name}` has no region {number}. It has these:\n{self._listing()}")
        if isinstance(self.whole, Function):
            return self.whole
        if number is None:
            advice = "Choose one with --region N"
            raise StageError(f"`{name}` is not one region: {self.whole}. {advice}:\n{self._listing()}")
        return self._function(number, self._routines.alone(self._routines.regions[number]), None)

    def _listing(self) -> str:
        rows = []
        for number, found in enumerate(self._routines.regions):
            routine = self._routines.alone(found)
            inputs = {k: kind for k, kind in routine.parameters.items() if k not in self._routines.constants}
            takes = ", ".join(f"{name}: {format_kind(kind)}" for name, kind in inputs.items())
            gives = f"; gives {', '.join(routine.results)}" if routine.results else ""
            rows.append(f"  region {number}, at line {routine.source.line}: takes {takes or 'nothing'}{gives}")
        return "\n".join(rows)

    def _function(self, number: int, routine: Routine, call: Wrapper | None) -> Function:
        compiled, region = self._compiled, self._regions[number]
        known = region.outline.sources.known_inputs(region.outline.source.interface, self._values)
        winner = compiled.choices.winner(region, "cuda", known) if self._values else None
        target, config = compiled.target("cuda"), winner.config if winner else compiled.options.config
        earlier = compiled.regions[: compiled.regions.index(region)]
        first_kernel = sum(other.variants.kernel_count(target) for other in earlier)
        options = Options(target.exact, target.math, config, target.source_file, region.variants.script)
        variant, constants = region.variants.variant_for(Inputs(known.copy)), dict(self._routines.constants)
        return Function(compiled.name, first_kernel, options, variant, constants, routine, call)


def with_free_defaults(function: Function, general: Callable[[], Function | str]) -> Function:
    """numba compiles for the value of an omitted argument. `general` compiles for the type of that value instead.

    If both give the same code, the result accepts other values than the default.
    """
    with suppress(NumbaError, StageError):  # the function may need the value in order to be typed
        if isinstance(other := general(), Function) and _code(other) == _code(function):
            return replace(function, call=other.call)
    return function


def _code(function: Function) -> Mapping[str, str]:
    return {name: format_routine(name, routine) for name, routine in function.routines.items()}
