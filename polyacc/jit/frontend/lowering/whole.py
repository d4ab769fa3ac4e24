"""Lowering for a region that is a whole function: its arguments, its result, and variables that change arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.core import ir, types

from ....scop.flow import Flow
from .blocks import assignments, assignments_behind, copied_variable
from .control import RESULT
from .function import FunctionLowering
from .markers import I64, Markers
from .region import Lowered
from .scalars import Code, is_phantom, is_plain
from .values import Elements, View
from .variables import ConstantArray, _arrays_in, describe, user_name


class Result(NamedTuple):
    """The array that holds a returned value. For a number it has no axis."""

    array: str
    dtype: str


Returned: TypeAlias = "Result | tuple[Returned, ...] | None"


def results_in(returned: Returned) -> Iterator[Result]:
    if isinstance(returned, Result):
        yield returned
    else:
        yield from (leaf for item in returned or () for leaf in results_in(item))


class LazyNumber(NamedTuple):
    """A parameter whose value is not known yet. The region loads it from a constant array with no axis."""

    name: str


@dataclass
class Extras:
    """What the lowering finds that a region's interface cannot express."""

    returned: Returned = None
    pointers: set[str] = field(default_factory=set)
    """Local arrays with no elements of their own. Each stands for a variable that is one array or another."""
    moves: list[dict[str, str]] = field(default_factory=list)
    """Each is a parallel assignment of arrays to pointers."""
    marker: str = ""
    """A store of `k` to this local array stands for `moves[k]`."""


@dataclass(frozen=True, eq=False)
class WholeRegion:
    lowered: Lowered
    inputs: Mapping[str, Any]
    """The types of the parameters that the region's frame holds, in order."""
    extras: Extras
    raises: Mapping[int, tuple[type[Exception], tuple[Any, ...]]]
    """For each line that leads to a `raise`, the exception's class and arguments."""
    divisions: Mapping[int, str]
    """For each line that divides, numba's message for a floating-point divisor of zero."""

    def leaves(self, values: Mapping[str, Any]) -> tuple[list[np.generic], list[tuple[str, Any]]]:
        """The scalars and buffers of the interface, for these arguments. Constant arrays have an empty name."""
        numbers: list[Any] = []
        arrays: list[tuple[str, Any]] = []

        def add(name: str, value: Any, type: Any) -> None:
            if isinstance(type, types.BaseTuple):
                for k, (item, kind) in enumerate(zip(value, type, strict=True)):
                    add(f"{name}[{k}]", item, kind)
            elif isinstance(type, types.Array):
                arrays.append((name, value))
            else:
                number = np.asarray(value).astype(str(types.unliteral(type)))[()]
                numbers.extend([number.real, number.imag] if isinstance(type, types.Complex) else [number])

        for name, type in self.inputs.items():
            add(name, values[name], type)
        for value, type in self.lowered.constants:  # a declared signature may have another type for a lazy number
            arrays.append(("", values[value.name].astype(str(type.dtype)) if isinstance(value, LazyNumber) else value))
        return numbers, arrays


def _with_several_arrays(code: Code) -> set[str]:
    """The variables that may hold more than one array."""
    statements = [each for each in assignments(code.blocks) if isinstance(code.typemap[each.target.name], types.Array)]
    counts = Counter(each.target.name for each in statements)

    def origins(name: str) -> int:
        return sum(not copied_variable(each) for each in assignments_behind(name, statements))

    return {name for name, count in counts.items() if count > 1 and origins(name) > 1}


class WholeLowering(FunctionLowering):
    def __init__(
        self, extras: Extras, lazy_numbers: frozenset[str], markers: Markers, code: Code, constant_array: ConstantArray
    ) -> None:
        super().__init__(markers, code, constant_array)
        self._extras, self._lazy_numbers = extras, lazy_numbers
        self._changing = _with_several_arrays(code)
        self._marker = markers.allocate("move", types.int64, ())
        extras.marker = self._marker.buffer.name

    def lower_blocks(self, entry: int, labels: Set[int]) -> None:
        ends = (block.terminator for block in self.code.blocks.values())
        type = next((self.typeof(end.value.name) for end in ends if isinstance(end, ir.Return)), types.none)
        self.fndesc.typemap[RESULT] = type
        super().lower_blocks(entry, labels)
        self._extras.returned = None if type == types.none else self._stored(self.loadvar(RESULT), type)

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
        return Result(view.name, str(view.dtype))

    def _lower_statement(self, statement: Any) -> None:
        if not isinstance(statement, ir.Assign) or not isinstance(statement.value, ir.Arg):
            return super()._lower_statement(statement)
        name, parameter = statement.target.name, statement.value.name
        given, type = self.typeof(f"arg.{parameter}"), self.typeof(name)
        if isinstance(given, types.Optional):
            raise self.unsupported_value(name, given)
        if parameter in self._lazy_numbers:
            cell = self.constant_array(parameter, LazyNumber(parameter), types.Array(given, 0, "C"))
            self.storevar(self.convert(cell.read(()), given, type), name)
        elif isinstance(given, types.Omitted) and not is_phantom(type):
            self.storevar(self.cast(self.constant(given.value, name), type), name)

    def storevar(self, value: Any, name: str) -> None:
        """A pointer is moved at the next join of control flow. Until then its variable names the new array directly."""
        if name not in self._changing or not isinstance(value, Elements):
            return super().storevar(value, name)
        label = user_name(name) or "result"
        view = value.view(label)
        if name not in self._bound and view.is_whole and not self._is_scratch(view):
            self._bound[name] = pointer = View.allocate(self.markers, label, view.dtype, view.shape)
            self.markers.scratch.discard(pointer.name)
            self._extras.pointers.add(pointer.name)
        if not self._is_pointer(name):
            return super().storevar(view, name)
        if not view.is_whole:
            raise self._not_the_same(name)
        self.moves[name] = view

    def _is_pointer(self, variable: str) -> bool:
        return variable in self._changing and getattr(self._bound.get(variable), "name", "") in self._extras.pointers

    def complete_moves(self, live: set[str], flow: Flow[int]) -> None:
        """`u, v = v, u` copies nothing: it only moves two pointers."""
        ours = {name: self.moves.pop(name) for name in list(self.moves) if self._is_pointer(name)}
        ours = {name: view for name, view in ours.items() if name in live and view.name != self._bound[name].name}
        self._check_moves(ours, [self.moves.get(name, self._bound.get(name)) for name in live - ours.keys()])
        if ours:
            self.markers.store(self._marker, (), I64(len(self._extras.moves)))
            self._extras.moves.append({self._bound[name].name: view.name for name, view in ours.items()})
        super().complete_moves(live, flow)

    def _check_moves(self, moves: Mapping[str, View], others: Sequence[Any]) -> None:
        """No other variable may be a view through a pointer that moves, and a pointer keeps its shape."""
        viewed = frozenset().union(*map(_arrays_in, others))
        for name, view in moves.items():
            if (pointer := self._bound[name]).name in viewed:
                raise self._not_the_same(name)
            pointer.require_shape(view.shape)
