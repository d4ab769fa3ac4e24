"""The regions of a typed function as files hold them, and whether one of them is all that the function does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core import ir, types
from numba.core.compiler_lock import global_compiler_lock

from ..formats.function import Call, Parameter, Returned, Routine
from ..formats.kinds import Array, Kind, Number
from ..formats.spelling import Names
from ..jit.call.specialization import Specialization
from ..jit.call.variants import COMPILING
from ..jit.frontend.cfg import new_label, split_statements
from ..jit.frontend.finder import Candidate, Finder
from ..jit.frontend.lowering.region import Lowered, is_passable, lower_region
from ..jit.frontend.lowering.scalars import is_phantom, is_plain
from ..jit.frontend.lowering.variables import describe, user_name
from ..scop import reader
from ..scop.effects import prune
from ..scop.rejection import Unsupported


class NotWhole(Exception):
    """Says what else the function does."""


def kind_of(type: Any) -> Kind:
    type = types.unliteral(type)
    if isinstance(type, types.BaseTuple):
        return tuple(map(kind_of, type))
    if isinstance(type, types.Array):
        return Array(Number(str(type.dtype)), type.ndim, type.layout)
    return Number(str(type))


class Outline:
    """Finds the regions again, as the decorator keeps only their models."""

    def __init__(self, compiled: Specialization) -> None:
        assert compiled.code
        typemap = dict(compiled.code.typemap)
        self._code = replace(compiled.code, typemap=typemap, blocks=split_statements(compiled.code.blocks, typemap))
        self._compiled, options = compiled, compiled.options
        self._finder = Finder(compiled.name, self._code, options.exact, False, options.script is not None)
        with global_compiler_lock, COMPILING.held:
            self._finder.run()
        self.regions = [found for found in self._finder.regions if found.has_loops]
        self.constants: dict[str, Any] = {}
        """The global arrays of the routines that were made last."""

    def alone(self, found: Candidate) -> Routine:
        """With the names that the source has for its inputs and outputs."""
        self.constants, names, outputs = {}, Names(), Names()
        inputs = {name: names.new(user_name(name) or "value") for name in found.lowered.inputs}
        results = {name: outputs.new(user_name(name) or "value") for name in found.outputs}
        return self._routine(found.lowered, inputs, results, names)

    def _routine(
        self, lowered: Lowered, inputs: Mapping[str, str], outputs: Mapping[str, str], names: Names
    ) -> Routine:
        """`inputs` and `outputs` have the file's name for each of numba's variables."""
        source, typemap = lowered.source, self._code.typemap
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

    def whole(self, defaults: Mapping[str, Any]) -> tuple[Routine, Call]:
        """Raises `NotWhole`."""
        if len(self.regions) != 1:
            raise NotWhole(f"it has {len(self.regions)} regions")
        for rejection in self._finder.rejections:
            raise NotWhole(f"the loop in line {rejection.line} stays with numba, as {rejection.reason}")
        (found,), flow = self.regions, self._finder.structure.flow
        after = _reachable(flow.successors, found.piece.exit)
        before = flow.reaching([found.piece.entry]) - found.piece.blocks
        if after & found.piece.blocks:
            raise NotWhole("its region is inside a loop")
        variables = dict(self._arguments(before))
        parameters = {name: self._parameter(name, defaults) for name in variables.values()}
        self.constants, names = {}, Names(parameters)
        outputs = {name: names.new(user_name(name) or "value") for name in found.outputs}
        region = self._routine(found.lowered, variables, outputs, names)
        variables |= {name: variables[origin] for name, origin in found.aliases.items()} | outputs
        return region, Call(parameters, *self._ending(found.piece.exit, after, variables, names))

    def _statements(self, labels: Iterable[int]) -> Iterator[Any]:
        for label in sorted(labels, key=self._finder.structure.flow.rank.__getitem__):
            yield from (each for each in self._code.blocks[label].body if not isinstance(each, ir.Jump | ir.Del))

    def _arguments(self, before: Iterable[int]) -> Iterator[tuple[str, str]]:
        for statement in self._statements(before):
            if not isinstance(statement, ir.Assign) or not isinstance(statement.value, ir.Arg):
                raise NotWhole(f"line {statement.loc.line} runs before its region, as numba's own")
            yield statement.target.name, statement.value.name

    def _parameter(self, name: str, defaults: Mapping[str, Any]) -> Parameter:
        type, default = self._code.typemap[f"arg.{name}"], defaults.get(name, ...)
        if is_fixed := isinstance(type, types.Omitted):
            type = self._code.context.typing_context.resolve_value_type(type.value)
        if type != types.none and not is_passable(type):
            raise NotWhole(f"`{name}` is {describe(type)}, which a file cannot hold")
        if (plain := _plain(default)) is ... and is_fixed:
            raise NotWhole(f"the default of `{name}` is no plain number, and so has to be given")
        return Parameter(None if type == types.none else kind_of(type), None if plain is ... else (plain,), is_fixed)

    def _ending(
        self, entry: int, labels: set[int], variables: dict[str, str], names: Names
    ) -> tuple[Routine | None, Returned]:
        """The code after the region, unless it only returns what is there."""
        statements = list(self._statements(labels))
        returns = [each for each in statements if isinstance(each, ir.Return)]
        if len(returns) != 1:
            raise NotWhole("it does not end in one `return`")
        computed: dict[str, str] = {}
        returned = self._returned(returns[0].value.name, statements, variables, computed, names)
        if not computed and all(map(_only_passes_on, statements)):
            return None, returned
        blocks = {label: block.copy() for label, block in self._code.blocks.items()}
        for block in (blocks[label] for label in labels if isinstance(blocks[label].terminator, ir.Return)):
            block.body[-1] = ir.Jump(end := new_label(blocks), block.loc)
        blocks[end] = ir.Block(returns[0].value.scope, returns[0].loc)
        blocks[end].body = [returns[0]]
        inputs, line = sorted(self._finder.structure.live[entry] & variables.keys()), statements[0].loc.line
        try:
            with global_compiler_lock:
                code, exact = replace(self._code, blocks=blocks), self._compiled.options.exact
                lowered = lower_region(self._compiled.name, line, code, entry, labels, inputs, [*computed], {}, exact)
            return self._routine(lowered, variables, computed, names), returned
        except Unsupported as refusal:
            raise NotWhole(f"line {refusal.line} runs after its region, as numba's own") from None

    def _returned(
        self, name: str, statements: Sequence[Any], known: Mapping[str, str], computed: dict[str, str], names: Names
    ) -> Returned:
        """Adds to `computed` the numbers in the result that the region does not give."""
        typemap = self._code.typemap
        values = [each.value for each in statements if isinstance(each, ir.Assign) and each.target.name == name]
        value = values[0] if len(values) == 1 and name not in known else None
        source = value.value if getattr(value, "op", None) == "cast" else value  # type: ignore[union-attr]
        if typemap[name] == types.none:
            return None
        if name in known and not values:
            return known[name]
        if isinstance(source, ir.Var) and types.unliteral(typemap[source.name]) == types.unliteral(typemap[name]):
            return self._returned(source.name, statements, known, computed, names)
        if isinstance(value, ir.Expr) and value.op == "build_tuple":
            return tuple(self._returned(item.name, statements, known, computed, names) for item in value.items)
        if not is_plain(typemap[name]) or is_phantom(typemap[name]):
            raise NotWhole(f"it returns {describe(typemap[name])} that is none of its arguments")
        return computed.get(name) or computed.setdefault(name, names.new("result"))


def _reachable(successors: Mapping[int, Iterable[int]], start: int) -> set[int]:
    found, todo = set(), [start]
    while todo:
        if (label := todo.pop()) not in found:
            found.add(label)
            todo += successors[label]
    return found


def _only_passes_on(statement: Any) -> bool:
    if not isinstance(statement, ir.Assign):
        return isinstance(statement, ir.Return)
    value = statement.value
    return isinstance(value, ir.Var | ir.Const) or getattr(value, "op", None) in ("cast", "build_tuple")


def _plain(default: Any) -> Any:
    """The same as Python's own numbers, or `...` if it has no literal."""
    if isinstance(default, tuple):
        items = tuple(map(_plain, default))
        return ... if ... in items else items
    default = default.item() if isinstance(default, np.generic) else default
    return default if default is None or (type(default) in (bool, int, float, complex) and default == default) else ...
