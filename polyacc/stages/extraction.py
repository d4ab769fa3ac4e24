"""From a Python function to what a `.scop` holds, by way of the decorator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numba.core import types
from numba.core.errors import NumbaError

from ..abi.target import TargetKind
from ..formats.common import StageError
from ..formats.function import Function, Options, Parameter, Routine, Wrapper
from ..formats.kinds import Array, Kind, Number, format_kind
from ..formats.routine_writer import format_routine
from ..formats.spelling import Names
from ..jit.call.specialization import Specialization
from ..jit.call.variants import Inputs
from ..jit.frontend.finder import Candidate
from ..jit.frontend.lowering.region import Lowered, is_passable
from ..jit.frontend.lowering.variables import describe, user_name
from ..jit.frontend.whole_function import NotWhole, SoleRegion, beyond_numbers, find_regions
from ..scop import reader
from ..scop.assumptions import FULL_TABLES
from ..scop.effects import prune
from ..scop.rejection import Unsupported
from ..tuples import map_leaves


class Extraction:
    """The regions of one signature. With `arguments`, they have the variants and tuned settings of that call."""

    def __init__(self, compiled: Specialization, arguments: Sequence[Any] | None) -> None:
        self._compiled = compiled
        self._finder = find_regions(compiled, with_sequential_loops=compiled.options.script is not None)
        self._found = [found for found in self._finder.regions if found.has_loops]
        self._constants: dict[str, Any] = {}
        """The global arrays of the routines that were made last."""
        self._values = {} if arguments is None else compiled.outline.shapes.first_values(arguments)
        self._regions = [region for region in compiled.regions if region.outline.has_loops]
        if not self._regions:
            causes = "".join(f"\n  line {each.line}: {each.reason}" for each in compiled.rejections)
            raise StageError(f"`{compiled.name}` has no loop that can be offloaded{causes and ':'}{causes}")

    @cached_property
    def whole(self) -> Function | str:
        """The function as one region, or the reason why it is not one."""
        declared = inspect.signature(self._compiled.function).parameters
        if any(each.kind is each.VAR_POSITIONAL for each in declared.values()):
            return "it takes any number of arguments"
        defaults = {name: each.default for name, each in declared.items() if each.default is not each.empty}
        try:
            return self._function(0, *self._wrapped(defaults))
        except NotWhole as why:
            return str(why)

    def function(self, number: int | None) -> Function:
        """A region that is the whole function stays so, whether or not it is asked for by `number`."""
        name = self._compiled.name
        if number is not None and not 0 <= number < len(self._regions):
            raise StageError(f"`{name}` has no region {number}. It has these:\n{self._listing()}")
        if isinstance(self.whole, Function):
            return self.whole
        if number is None:
            advice = "Choose one with --region N"
            raise StageError(f"`{name}` is not one region: {self.whole}. {advice}:\n{self._listing()}")
        if drawings := self._found[number].lowered.drawings:
            raise StageError(f"line {drawings[0].line} of `{name}` draws random numbers, and a file holds no generator")
        return self._function(number, self._alone(self._found[number]), None)

    def _listing(self) -> str:
        rows = []
        for number, found in enumerate(self._found):
            routine = self._alone(found)
            inputs = {k: kind for k, kind in routine.parameters.items() if k not in self._constants}
            takes = ", ".join(f"{name}: {format_kind(kind)}" for name, kind in inputs.items())
            gives = f"; gives {', '.join(routine.results)}" if routine.results else ""
            rows.append(f"  region {number}, at line {routine.source.line}: takes {takes or 'nothing'}{gives}")
        return "\n".join(rows)

    def _function(self, number: int, routine: Routine, call: Wrapper | None) -> Function:
        compiled, region = self._compiled, self._regions[number]
        known = region.outline.sources.known_inputs(region.outline.source.interface, self._values)
        winner = compiled.choices.winner(region, TargetKind.CUDA, known) if self._values else None
        target, config = compiled.target(TargetKind.CUDA), winner.config if winner else compiled.options.config
        earlier = compiled.regions[: compiled.regions.index(region)]
        first_kernel = sum(other.variants.kernel_count(target) for other in earlier)
        options = Options(target.exact, target.math, config, target.source_file, region.variants.script)
        variant, constants = region.variants.variant_for(Inputs(known.copy)), dict(self._constants)
        if not self._values:  # many tables are short, and a binary has no other variant to turn to
            keys = {assumption.key for assumption in region.outline.assumptions}
            variant = replace(variant, dropped=variant.dropped | ({FULL_TABLES} & keys))
        return Function(compiled.name, first_kernel, options, variant, constants, routine, call)

    def _alone(self, found: Candidate) -> Routine:
        """One region by itself. Its inputs and outputs keep the source's names."""
        self._constants, names, outputs = {}, Names(), Names()
        inputs = {name: names.new(user_name(name) or "value") for name in found.lowered.inputs}
        results = {name: outputs.new(user_name(name) or "value") for name in found.outputs}
        return self._routine(found.lowered, inputs, results, names)

    def _routine(
        self, lowered: Lowered, inputs: Mapping[str, str], outputs: Mapping[str, str], names: Names
    ) -> Routine:
        """`inputs` and `outputs` have the file's name for each of numba's variables."""
        source, typemap = lowered.source, self._finder.code.typemap
        kinds = [*(typemap[name] for name in (*lowered.inputs, *outputs)), *(type for _, type in lowered.constants)]
        if (other := beyond_numbers([*kinds, *lowered.dtypes.values()])) is not None:
            raise StageError(f"line {source.line} uses {describe(other)}, which a file cannot hold")
        parameters = {inputs[name]: _kind_of(typemap[name]) for name in lowered.inputs}
        if len(parameters) < len(lowered.inputs):
            raise NotWhole("it has two names for one array after its loops")
        given = [buffer for buffer in source.interface.buffers if not buffer.is_new]
        for buffer, (value, type) in zip(given[len(given) - len(lowered.constants) :], lowered.constants, strict=True):
            self._constants[name := names.new(buffer.name)], parameters[name] = np.asarray(value), _kind_of(type)
        for buffer in source.interface.buffers[len(given) :]:
            parameters[names.new(buffer.name)] = Array(Number(str(lowered.dtypes[buffer.name])), buffer.rank, "C")
        effects, values = reader.read(source, {b.name: b.name for b in (*source.interface.buffers, *source.locals)})
        effects = prune(effects, {name for value in values for name in value.free})
        results = {label: kind for name, label in outputs.items() if (kind := _numbers_in(typemap[name]))}
        if layouts := [each.layout for each in lowered.escapes if each.layout is not None]:
            results[Names(results).new("views")] = (Number("int64"),) * (len(values) - min(layouts))
        buffers = tuple(replace(buffer, is_new=False) for buffer in source.interface.buffers)
        source = replace(source, llvm="", notes=(), interface=replace(source.interface, buffers=buffers))
        return Routine(parameters, results, source, effects, values)

    def _wrapped(self, defaults: Mapping[str, Any]) -> tuple[Routine, Wrapper]:
        """The only region, and what makes it the function. Raises `NotWhole`."""
        sole = SoleRegion(self._finder)
        variables = dict(sole.parameters)
        parameters = {name: self._parameter(name, defaults) for name in variables.values()}
        self._constants, names = {}, Names(parameters)
        outputs = {name: names.new(user_name(name) or "value") for name in sole.found.outputs}
        region = self._routine(sole.found.lowered, variables, outputs, names)
        variables |= {name: variables[origin] for name, origin in sole.found.aliases.items()} | outputs
        try:
            epilogue = sole.epilogue()
            results = {name: names.new("result") for name in epilogue.outputs}
            finish = self._routine(epilogue.lowered, variables, results, names) if epilogue.lowered else None
        except Unsupported as refusal:
            raise NotWhole(f"line {refusal.line} runs after its region, as numba's own") from None
        variables |= results
        return region, Wrapper(parameters, finish, map_leaves(lambda name: name and variables[name], epilogue.returned))

    def _parameter(self, name: str, defaults: Mapping[str, Any]) -> Parameter:
        type, default = self._finder.code.typemap[f"arg.{name}"], defaults.get(name, ...)
        is_fixed = isinstance(type, types.Omitted)  # numba has compiled for the default's value
        if is_fixed:
            type = self._finder.code.context.typing_context.resolve_value_type(type.value)
        if type != types.none and (not is_passable(type) or beyond_numbers([type]) is not None):
            raise NotWhole(f"`{name}` is {describe(type)}, which a file cannot hold")
        if (plain := _plain(default)) is ... and is_fixed:
            raise NotWhole(f"the default of `{name}` is no plain number, and so has to be given")
        return Parameter(None if type == types.none else _kind_of(type), None if plain is ... else (plain,), is_fixed)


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


def _kind_of(type: Any) -> Kind:
    type = types.unliteral(type)
    if isinstance(type, types.BaseTuple):
        return tuple(map(_kind_of, type))
    if isinstance(type, types.Array):
        return Array(Number(str(type.dtype)), type.ndim, type.layout)
    return Number("int64" if isinstance(type, types.List | types.ListType) else str(type))  # of a list, its length


def _numbers_in(type: Any) -> Kind:
    """Without its arrays. In a file, one that the region makes is a parameter."""
    if isinstance(type, types.BaseTuple):
        return tuple(filter(None, map(_numbers_in, type)))
    return None if isinstance(type, types.Array | types.NoneType) else _kind_of(type)


def _plain(default: Any) -> Any:
    """A default as Python's own numbers, or `...` if no literal can spell it."""
    if isinstance(default, tuple):
        items = tuple(map(_plain, default))
        return ... if ... in items else items
    default = default.item() if isinstance(default, np.generic) else default
    return default if default is None or (type(default) in (bool, int, float, complex) and default == default) else ...
