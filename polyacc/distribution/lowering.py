"""A whole function as one region, with its arguments, its result, and variables that change their arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.core import ir, types
from numba.core.compiler_lock import global_compiler_lock

from ..jit.call.specialization import Specialization
from ..jit.frontend.cfg import split_statements
from ..jit.frontend.lowering.function import _RESULT, FunctionLowering
from ..jit.frontend.lowering.markers import I64, Markers
from ..jit.frontend.lowering.region import Lowered, lower_region
from ..jit.frontend.lowering.scalars import Code, is_phantom, is_plain
from ..jit.frontend.lowering.values import Elements, View
from ..jit.frontend.lowering.variables import ConstantArray, _arrays_in, describe, user_name


class Result(NamedTuple):
    """The array that holds a returned value. That of a number has no axis."""

    array: str
    dtype: str


Returned: TypeAlias = "Result | tuple[Returned, ...] | None"


def results_in(returned: Returned) -> Iterator[Result]:
    if isinstance(returned, Result):
        yield returned
    else:
        yield from (leaf for item in returned or () for leaf in results_in(item))


class Parameter(NamedTuple):
    """Among the constants of a region, it stands for a number that is known only when the graph is computed."""

    name: str


@dataclass
class Extras:
    """What a region has no place for."""

    returned: Returned = None
    pointers: set[str] = field(default_factory=set)
    """Local arrays with no elements of their own. Each stands for a variable that is one array or another."""
    moves: list[dict[str, str]] = field(default_factory=list)
    """Each gives some pointers their new arrays, all at once."""
    marker: str = ""
    """A store of `k` to this local array stands for `moves[k]`."""


@dataclass(frozen=True, eq=False)
class Whole:
    code: Code
    lowered: Lowered
    parameters: Mapping[str, str]
    """The parameter behind each of the region's inputs."""
    extras: Extras


@lru_cache(64)
def lower_whole(compiled: Specialization, lazy_numbers: frozenset[str]) -> Whole:
    """Raises `Unsupported`."""
    assert compiled.code
    typemap, extras = dict(compiled.code.typemap), Extras()
    code = replace(compiled.code, blocks=split_statements(compiled.code.blocks, typemap), typemap=typemap)
    parameters = {
        each.target.name: each.value.name
        for each in _assignments(code)
        if isinstance(each.value, ir.Arg) and not isinstance(typemap[f"arg.{each.value.name}"], types.Omitted)
    }
    inputs = [variable for variable, name in parameters.items() if name not in lazy_numbers]
    blocks, lowering = set(code.blocks), partial(_WholeLowering, extras, lazy_numbers)
    with global_compiler_lock:
        lowered = lower_region(
            compiled.name, compiled.line, code, min(blocks), blocks, inputs, (), {}, compiled.options.exact, lowering
        )
    frozen = tuple((each if isinstance(each, Parameter) else np.array(each), type) for each, type in lowered.constants)
    return Whole(code, replace(lowered, constants=frozen), parameters, extras)


def _assignments(code: Code) -> list[Any]:
    return [each for label in sorted(code.blocks) for each in code.blocks[label].find_insts(ir.Assign)]


def _with_several_arrays(code: Code) -> set[str]:
    """The variables that are assigned in several places, and not only what they had: `a += 1` leaves `a` the same."""
    sources: dict[str, list[Any]] = defaultdict(list)
    for each in _assignments(code):
        sources[each.target.name].append(
            each.value.lhs if getattr(each.value, "op", "") == "inplace_binop" else each.value
        )

    def origins(name: str, seen: set[str]) -> int:
        seen.add(name)
        return sum(origins(v.name, seen) if isinstance(v, ir.Var) else 1 for v in sources[name] if _is_new(v, seen))

    arrays = [name for name in sources if isinstance(code.typemap[name], types.Array)]
    return {name for name in arrays if len(sources[name]) > 1 and origins(name, set()) > 1}


def _is_new(value: Any, seen: set[str]) -> bool:
    return not isinstance(value, ir.Var) or value.name not in seen


class _WholeLowering(FunctionLowering):
    def __init__(
        self, extras: Extras, lazy_numbers: frozenset[str], markers: Markers, code: Code, constant_array: ConstantArray
    ) -> None:
        super().__init__(markers, code, constant_array)
        self._extras, self._lazy_numbers = extras, lazy_numbers
        self._changing = _with_several_arrays(code)
        self._marker = markers.allocate("move", types.int64, ())
        extras.marker = self._marker.buffer.name

    def lower_blocks(self, entry: int, labels: set[int]) -> None:
        ends = (block.terminator for block in self.code.blocks.values())
        type = next((self.typeof(end.value.name) for end in ends if isinstance(end, ir.Return)), types.none)
        self.fndesc.typemap[_RESULT] = type
        super().lower_blocks(entry, labels)
        self._extras.returned = None if type == types.none else self._stored(self.loadvar(_RESULT), type)

    def _stored(self, value: Any, type: Any) -> Returned:
        if type == types.none:
            return None
        if isinstance(type, types.BaseTuple):
            return tuple(self._stored(*item) for item in self.unpack((value, type)))
        if is_plain(type):
            view = View.allocate(self.markers, "result", types.unliteral(type), ())
            view.write((), value)
        elif isinstance(value, Elements):
            view = value.view("result")
            view = view if view.is_whole else view.copy("result")
        else:
            raise self.markers.unsupported(f"it returns {describe(type)}, and not numbers or arrays of numbers")
        return Result(view.name, np.dtype(str(view.dtype)).name)

    def _lower_statement(self, statement: Any) -> None:
        if not isinstance(statement, ir.Assign) or not isinstance(statement.value, ir.Arg):
            return super()._lower_statement(statement)
        name, parameter = statement.target.name, statement.value.name
        given, type = self.typeof(f"arg.{parameter}"), self.typeof(name)
        if parameter in self._lazy_numbers:
            cell = self.constant_array(parameter, Parameter(parameter), types.Array(given, 0, "C"))
            self.storevar(self.convert(cell.read(()), given, type), name)
        elif isinstance(given, types.Omitted) and not is_phantom(type):
            self.storevar(self.cast(self.constant(given.value, name), type), name)

    def storevar(self, value: Any, name: str) -> None:
        """A pointer is moved where the ways of control meet. Until then its variable is the new array itself."""
        if name not in self._changing or not isinstance(value, Elements):
            return super().storevar(value, name)
        view = value.view(user_name(name) or "result")
        if name not in self._bound and view.is_whole and not self._is_scratch(view):
            self._bound[name] = pointer = View.allocate(
                self.markers, user_name(name) or "result", view.dtype, view.shape
            )
            self.markers.scratch.discard(pointer.name)
            self._extras.pointers.add(pointer.name)
        if not self._is_pointer(name):
            return super().storevar(view, name)
        if not view.is_whole:
            raise self._not_the_same(name)
        self.moves[name] = view

    def _is_pointer(self, variable: str) -> bool:
        return variable in self._changing and getattr(self._bound.get(variable), "name", "") in self._extras.pointers

    def complete_moves(self, live: set[str], has_passed: Callable[[int], bool]) -> None:
        """`u, v = v, u` copies nothing: the graph will read other chunks under these names."""
        ours = {name: self.moves.pop(name) for name in list(self.moves) if self._is_pointer(name)}
        ours = {name: view for name, view in ours.items() if name in live and view.name != self._bound[name].name}
        self._check_moves(ours, [self.moves.get(name, self._bound.get(name)) for name in live - ours.keys()])
        if ours:
            self.markers.store(self._marker, (), I64(len(self._extras.moves)))
            self._extras.moves.append({self._bound[name].name: view.name for name, view in ours.items()})
        super().complete_moves(live, has_passed)

    def _check_moves(self, moves: Mapping[str, View], others: Sequence[Any]) -> None:
        """No other variable may be a view through a pointer that moves, and a pointer keeps its shape."""
        viewed = frozenset().union(*map(_arrays_in, others))
        for name, view in moves.items():
            if (pointer := self._bound[name]).name in viewed:
                raise self._not_the_same(name)
            for extent, other in zip(pointer.shape, view.shape, strict=True):
                self.markers.trap_if(~extent.equals(other))
