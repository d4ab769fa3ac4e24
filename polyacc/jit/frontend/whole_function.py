"""A compiled function as a whole, for what needs more than its separate regions: files and Dask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
from numba.core import ir, types
from numba.core.compiler_lock import global_compiler_lock

from ...scop.rejection import Unsupported
from ..call.specialization import Specialization
from ..call.variants import COMPILING
from .cfg import add_block, split_statements
from .exceptions import divisions, raises
from .finder import Candidate, Finder
from .lowering.blocks import assignments, op_of
from .lowering.markers import is_time
from .lowering.region import Lowered, is_compound, lower_region
from .lowering.scalars import Code, is_phantom, is_plain
from .lowering.variables import describe
from .lowering.whole import Extras, LazyNumber, WholeLowering, WholeRegion
from .search import Search

Returned: TypeAlias = "str | tuple[Returned, ...] | None"
"""The variables that a function returns."""


class NotWhole(Exception):
    """The function does more than run one region. The message says what."""


def beyond_numbers(kinds: Iterable[Any]) -> Any:
    """The first of some types that has records, instances, lists or times in it, which only the decorator takes."""
    for type in kinds:
        inner = type.type if isinstance(type, types.Optional) else type
        if is_compound(inner) or is_time(getattr(inner, "dtype", inner)):
            return inner
        if isinstance(inner, types.BaseTuple) and (found := beyond_numbers(inner)) is not None:
            return found
    return None


def _split(compiled: Specialization) -> Code:
    """A copy of the typed IR, cut into statements. A compilation keeps only the models of its regions."""
    code: Code = compiled.code
    typemap = dict(code.typemap)
    return split_statements(replace(code, typemap=typemap))


def find_regions(compiled: Specialization, with_sequential_loops: bool) -> Finder:
    code = replace(compiled.code, typemap=dict(compiled.code.typemap), calltypes=dict(compiled.code.calltypes))
    with global_compiler_lock, COMPILING.held:
        return Search(compiled.options, compiled.outline.asks, with_sequential_loops).run(code)[1]


@lru_cache(64)
def whole_region(compiled: Specialization, lazy_numbers: frozenset[str]) -> WholeRegion:
    """All the function's statements as one region. Raises `Unsupported`."""
    code, extras = _split(compiled), Extras()
    arguments = [each for each in assignments(code.blocks) if isinstance(each.value, ir.Arg)]
    parameters = {each.target.name: each.value.name for each in arguments}
    passed = [
        variable
        for variable, name in parameters.items()
        if name not in lazy_numbers and not isinstance(code.typemap[f"arg.{name}"], types.Omitted)
    ]
    lowering = partial(WholeLowering, extras, lazy_numbers)
    with global_compiler_lock:
        lowered = lower_region(code, compiled.line, min(code.blocks), set(code.blocks), passed, (), {}, lowering)
    given = [*(code.typemap[variable] for variable in lowered.inputs), *(type for _, type in lowered.constants)]
    if (other := beyond_numbers([*given, *lowered.dtypes.values()])) is not None:
        raise Unsupported(
            f"it uses {describe(other)}, and only numbers and arrays of numbers are distributed", compiled.line
        )
    frozen = tuple((each if isinstance(each, LazyNumber) else np.array(each), type) for each, type in lowered.constants)
    inputs = {parameters[variable]: code.typemap[variable] for variable in lowered.inputs}
    return WholeRegion(replace(lowered, constants=frozen), inputs, extras, raises(code), divisions(code))


@dataclass(frozen=True)
class Epilogue:
    """The scalar code between a region and the `return`."""

    lowered: Lowered | None
    """None if it only returns values that exist."""
    outputs: Sequence[str]
    returned: Returned


class SoleRegion:
    """The one region of a function that otherwise only takes its arguments and returns. Raises `NotWhole`."""

    def __init__(self, finder: Finder) -> None:
        regions = [found for found in finder.regions if found.has_loops]
        if len(regions) != 1:
            raise NotWhole(f"it has {len(regions)} regions")
        for rejection in finder.rejections:
            raise NotWhole(f"the loop in line {rejection.line} stays with numba, as {rejection.reason}")
        self.found: Candidate = regions[0]
        if self.found.lowered.drawings:
            raise NotWhole("it draws random numbers")
        if self.found.lowered.escapes or self.found.lowered.needs:
            raise NotWhole("it uses an array afterwards that its region makes")
        self._code, self._structure = finder.code, finder.structure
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
        return (each for each in self._structure.statements(labels) if not isinstance(each, ir.Jump | ir.Del))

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
        (last,) = (blocks[label] for label in self._after if isinstance(blocks[label].terminator, ir.Return))
        last.body[-1] = ir.Jump(add_block(blocks, last.terminator), last.loc)
        code, inputs = replace(self._code, blocks=blocks), sorted(self._structure.live[entry] & self._known)
        with global_compiler_lock:
            lowered = lower_region(code, statements[0].loc.line, entry, self._after, inputs, outputs, {})
        return Epilogue(lowered, outputs, returned)

    def _returned(self, name: str, statements: Sequence[Any], outputs: list[str]) -> Returned:
        """Adds to `outputs` the returned numbers that the region does not compute."""
        typemap = self._code.typemap
        values = [each.value for each in statements if isinstance(each, ir.Assign) and each.target.name == name]
        value: Any = values[0] if len(values) == 1 and name not in self._known else None
        source = value.value if op_of(value) == "cast" else value
        if typemap[name] == types.none:
            return None
        if name in self._known and not values:
            return name
        if isinstance(source, ir.Var) and types.unliteral(typemap[source.name]) == types.unliteral(typemap[name]):
            return self._returned(source.name, statements, outputs)
        if op_of(value) == "build_tuple":
            return tuple(self._returned(item.name, statements, outputs) for item in value.items)
        if not is_plain(typemap[name]) or is_phantom(typemap[name]):
            raise NotWhole(f"it returns {describe(typemap[name])} that is none of its arguments")
        if name not in outputs:
            outputs.append(name)
        return name


def _only_passes_on(statement: Any) -> bool:
    if not isinstance(statement, ir.Assign):
        return isinstance(statement, ir.Return)
    return isinstance(statement.value, ir.Var | ir.Const) or op_of(statement) in ("cast", "build_tuple")
