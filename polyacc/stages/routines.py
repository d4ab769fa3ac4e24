"""The regions of a compiled function as the routines that files hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core import types

from ..formats.function import Parameter, Returned, Routine, Wrapper
from ..formats.kinds import Array, Kind, Number
from ..formats.spelling import Names
from ..jit.call.specialization import Specialization
from ..jit.frontend.finder import Candidate
from ..jit.frontend.lowering.region import Lowered, is_passable
from ..jit.frontend.lowering.variables import describe, user_name
from ..jit.frontend.whole_function import NotWhole, SoleRegion, find_regions
from ..scop import reader
from ..scop.effects import prune
from ..scop.rejection import Unsupported


def kind_of(type: Any) -> Kind:
    type = types.unliteral(type)
    if isinstance(type, types.BaseTuple):
        return tuple(map(kind_of, type))
    if isinstance(type, types.Array):
        return Array(Number(str(type.dtype)), type.ndim, type.layout)
    return Number(str(type))


class Routines:
    def __init__(self, compiled: Specialization) -> None:
        self._finder = find_regions(compiled, with_sequential_loops=compiled.options.script is not None)
        self.regions = [found for found in self._finder.regions if found.has_loops]
        self.constants: dict[str, Any] = {}
        """The global arrays of the routines that were made last."""

    def alone(self, found: Candidate) -> Routine:
        """One region by itself. Its inputs and outputs keep the source's names."""
        self.constants, names, outputs = {}, Names(), Names()
        inputs = {name: names.new(user_name(name) or "value") for name in found.lowered.inputs}
        results = {name: outputs.new(user_name(name) or "value") for name in found.outputs}
        return self._routine(found.lowered, inputs, results, names)

    def _routine(
        self, lowered: Lowered, inputs: Mapping[str, str], outputs: Mapping[str, str], names: Names
    ) -> Routine:
        """`inputs` and `outputs` have the file's name for each of numba's variables."""
        source, typemap = lowered.source, self._finder.code.typemap
        parameters = {inputs[name]: kind_of(typemap[name]) for name in lowered.inputs}
        if len(parameters) < len(lowered.inputs):
            raise NotWhole("it has two names for one array after its loops")
        buffers = source.interface.buffers[len(source.interface.buffers) - len(lowered.constants) :]
        for buffer, (value, type) in zip(buffers, lowered.constants, strict=True):
            self.constants[name := names.new(buffer.name)], parameters[name] = np.asarray(value), kind_of(type)
        effects, values = reader.read(source, {b.name: b.name for b in (*source.interface.buffers, *source.locals)})
        effects = prune(effects, {name for value in values for name in value.free})
        results = {label: kind_of(typemap[name]) for name, label in outputs.items()}
        return Routine(parameters, results, replace(source, llvm="", notes=()), effects, values)

    def whole(self, defaults: Mapping[str, Any]) -> tuple[Routine, Wrapper]:
        """The only region, and what makes it the function. Raises `NotWhole`."""
        sole = SoleRegion(self._finder)
        variables = dict(sole.parameters)
        parameters = {name: self._parameter(name, defaults) for name in variables.values()}
        self.constants, names = {}, Names(parameters)
        outputs = {name: names.new(user_name(name) or "value") for name in sole.found.outputs}
        region = self._routine(sole.found.lowered, variables, outputs, names)
        variables |= {name: variables[origin] for name, origin in sole.found.aliases.items()} | outputs
        try:
            epilogue = sole.epilogue()
            results = {name: names.new("result") for name in epilogue.outputs}
            finish = self._routine(epilogue.lowered, variables, results, names) if epilogue.lowered else None
        except Unsupported as refusal:
            raise NotWhole(f"line {refusal.line} runs after its region, as numba's own") from None
        return region, Wrapper(parameters, finish, _renamed(epilogue.returned, variables | results))

    def _parameter(self, name: str, defaults: Mapping[str, Any]) -> Parameter:
        type, default = self._finder.code.typemap[f"arg.{name}"], defaults.get(name, ...)
        is_fixed = isinstance(type, types.Omitted)  # numba has compiled for the default's value
        if is_fixed:
            type = self._finder.code.context.typing_context.resolve_value_type(type.value)
        if type != types.none and not is_passable(type):
            raise NotWhole(f"`{name}` is {describe(type)}, which a file cannot hold")
        if (plain := _plain(default)) is ... and is_fixed:
            raise NotWhole(f"the default of `{name}` is no plain number, and so has to be given")
        return Parameter(None if type == types.none else kind_of(type), None if plain is ... else (plain,), is_fixed)


def _renamed(returned: Returned, names: Mapping[str, str]) -> Returned:
    if isinstance(returned, tuple):
        return tuple(_renamed(item, names) for item in returned)
    return returned and names[returned]


def _plain(default: Any) -> Any:
    """A default as Python's own numbers, or `...` if no literal can spell it."""
    if isinstance(default, tuple):
        items = tuple(map(_plain, default))
        return ... if ... in items else items
    default = default.item() if isinstance(default, np.generic) else default
    return default if default is None or (type(default) in (bool, int, float, complex) and default == default) else ...
