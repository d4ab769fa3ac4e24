"""A compiled function as a whole, for what needs more than its separate regions: counting work, files and Dask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
from numba.core import ir, types
from numba.core.compiler_lock import global_compiler_lock

from ...scop.model import Scop
from ..call.shape_eval import Sources
from ..call.specialization import Specialization
from ..call.variants import COMPILING
from . import exceptions
from .cfg import new_label, split_statements
from .finder import Candidate, Finder
from .lowering.function import FunctionLowering
from .lowering.region import Lowered, lower_region
from .lowering.scalars import Code, is_phantom, is_plain
from .lowering.variables import describe
from .lowering.whole import Extras, LazyNumber, WholeLowering, WholeRegion, assignments

Returned: TypeAlias = "str | tuple[Returned, ...] | None"
"""The variables that a function returns."""


class NotWhole(Exception):
    """The function does more than run one region. The message says what."""


class WholeFunction:
    """Works on a copy of the typed IR, since a compilation keeps only the models of its regions."""

    def __init__(self, compiled: Specialization) -> None:
        assert compiled.code
        self._name, self._exact, typemap = compiled.name, compiled.options.exact, dict(compiled.code.typemap)
        self.code = replace(compiled.code, blocks=split_statements(compiled.code.blocks, typemap), typemap=typemap)

    def parameter_type(self, name: str) -> tuple[Any, bool]:
        """With whether the argument was omitted, so that the code is compiled for the default's value."""
        if isinstance(type := self.code.typemap[f"arg.{name}"], types.Omitted):
            return self.code.context.typing_context.resolve_value_type(type.value), True
        return type, False

    def find_regions(self, with_sequential_loops: bool) -> Finder:
        finder = Finder(self._name, self.code, self._exact, keep_scalar_code=False, by_hand=with_sequential_loops)
        with global_compiler_lock, COMPILING.held:
            finder.run()
        return finder

    def lower(
        self,
        code: Code,
        line: int,
        entry: int,
        labels: set[int],
        inputs: Sequence[str],
        outputs: Sequence[str] = (),
        lowering: Callable[..., FunctionLowering] = FunctionLowering,
    ) -> Lowered:
        """Raises `Unsupported`."""
        with global_compiler_lock:
            return lower_region(self._name, line, code, entry, labels, inputs, outputs, {}, self._exact, lowering)


def whole_model(compiled: Specialization) -> list[tuple[Scop, Sources]] | None:
    """Regions that cover all the loops, sequential ones too, and run once each. None if there are no such."""
    if not compiled.rejections:
        once = not any(region.outline.repeats for region in compiled.regions)
        return [(region.variants.scop, region.outline.sources) for region in compiled.regions] if once else None
    if not compiled.code:
        return None
    finder = WholeFunction(compiled).find_regions(with_sequential_loops=True)
    return None if finder.rejections or not finder.regions else [(each.scop, each.sources) for each in finder.regions]


@lru_cache(64)
def whole_region(compiled: Specialization, lazy_numbers: frozenset[str]) -> WholeRegion:
    """All the function's statements as one region. Raises `Unsupported`."""
    function, extras = WholeFunction(compiled), Extras()
    code = function.code
    parameters = {each.target.name: each.value.name for each in assignments(code) if isinstance(each.value, ir.Arg)}
    passed = [
        variable
        for variable, name in parameters.items()
        if name not in lazy_numbers and not isinstance(code.typemap[f"arg.{name}"], types.Omitted)
    ]
    lowering = partial(WholeLowering, extras, lazy_numbers)
    lowered = function.lower(code, compiled.line, min(code.blocks), set(code.blocks), passed, (), lowering)
    frozen = tuple((each if isinstance(each, LazyNumber) else np.array(each), type) for each, type in lowered.constants)
    return WholeRegion(
        replace(lowered, constants=frozen),
        {parameters[variable]: code.typemap[variable] for variable in lowered.inputs},
        extras,
        exceptions.raises(code.blocks, code.typemap),
        exceptions.divisions(code.blocks, code.typemap),
    )


@dataclass(frozen=True)
class Epilogue:
    """The scalar code between a region and the `return`."""

    lowered: Lowered | None
    """None if it only returns values that exist."""
    outputs: Sequence[str]
    returned: Returned


class SoleRegion:
    """The one region of a function that otherwise only takes its arguments and returns. Raises `NotWhole`."""

    def __init__(self, function: WholeFunction, finder: Finder) -> None:
        regions = [found for found in finder.regions if found.has_loops]
        if len(regions) != 1:
            raise NotWhole(f"it has {len(regions)} regions")
        for rejection in finder.rejections:
            raise NotWhole(f"the loop in line {rejection.line} stays with numba, as {rejection.reason}")
        self.found: Candidate = regions[0]
        self._function, self._code, self._structure = function, function.code, finder.structure
        piece, flow = self.found.piece, finder.structure.flow
        self._after = flow.reachable(piece.exit)
        if self._after & piece.blocks:
            raise NotWhole("its region is inside a loop")
        self.parameters: dict[str, str] = {}
        """The parameter that each variable receives, in the order of the signature."""
        for statement in self._statements(flow.reaching([piece.entry]) - piece.blocks):
            if not isinstance(statement, ir.Assign) or not isinstance(statement.value, ir.Arg):
                raise NotWhole(f"line {statement.loc.line} runs before its region, as numba's own")
            self.parameters[statement.target.name] = statement.value.name
        self._known = {*self.parameters, *self.found.aliases, *self.found.outputs}

    def _statements(self, labels: Iterable[int]) -> Iterator[Any]:
        for label in sorted(labels, key=self._structure.flow.rank.__getitem__):
            yield from (each for each in self._code.blocks[label].body if not isinstance(each, ir.Jump | ir.Del))

    def epilogue(self) -> Epilogue:
        """Raises `NotWhole`, or `Unsupported` if it cannot be lowered."""
        statements, entry = list(self._statements(self._after)), self.found.piece.exit
        returns = [each for each in statements if isinstance(each, ir.Return)]
        if len(returns) != 1:
            raise NotWhole("it does not end in one `return`")
        outputs: list[str] = []
        returned = self._returned(returns[0].value.name, statements, outputs)
        if not outputs and all(map(_only_passes_on, statements)):
            return Epilogue(None, outputs, returned)
        blocks = {label: block.copy() for label, block in self._code.blocks.items()}
        for block in (blocks[label] for label in self._after if isinstance(blocks[label].terminator, ir.Return)):
            block.body[-1] = ir.Jump(end := new_label(blocks), block.loc)
        blocks[end] = ir.Block(returns[0].value.scope, returns[0].loc)
        blocks[end].body = [returns[0]]
        code, inputs = replace(self._code, blocks=blocks), sorted(self._structure.live[entry] & self._known)
        lowered = self._function.lower(code, statements[0].loc.line, entry, self._after, inputs, outputs)
        return Epilogue(lowered, outputs, returned)

    def _returned(self, name: str, statements: Sequence[Any], outputs: list[str]) -> Returned:
        """Adds to `outputs` the returned numbers that the region does not compute."""
        typemap = self._code.typemap
        values = [each.value for each in statements if isinstance(each, ir.Assign) and each.target.name == name]
        value: Any = values[0] if len(values) == 1 and name not in self._known else None
        source = value.value if getattr(value, "op", None) == "cast" else value
        if typemap[name] == types.none:
            return None
        if name in self._known and not values:
            return name
        if isinstance(source, ir.Var) and types.unliteral(typemap[source.name]) == types.unliteral(typemap[name]):
            return self._returned(source.name, statements, outputs)
        if isinstance(value, ir.Expr) and value.op == "build_tuple":
            return tuple(self._returned(item.name, statements, outputs) for item in value.items)
        if not is_plain(typemap[name]) or is_phantom(typemap[name]):
            raise NotWhole(f"it returns {describe(typemap[name])} that is none of its arguments")
        if name not in outputs:
            outputs.append(name)
        return name


def _only_passes_on(statement: Any) -> bool:
    if not isinstance(statement, ir.Assign):
        return isinstance(statement, ir.Return)
    value = statement.value
    return isinstance(value, ir.Var | ir.Const) or getattr(value, "op", None) in ("cast", "build_tuple")
