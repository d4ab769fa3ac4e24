"""Turn a choice of buffers by the number of the step into a swap, which `swaps.py` then lets a region hold.

for t in range(n):                  x, y = b, a
    src = a if t % 2 else b    ->   for t in range(n):
    dst = buffers[t % 2]                src = x if t % 2 else x; ...; x, y = y, x
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numba.core import ir, ir_utils, types

from ...scop.flow import Flow
from .cfg import add_block, retarget, statement_start
from .lowering.blocks import assignments, control_flow, op_of
from .lowering.rotations import LONGEST_PERIOD
from .lowering.scalars import Code
from .lowering.variables import user_name
from .typed_ir import Statements

_PERIODIC = (operator.eq, operator.ne, operator.lt, operator.gt, operator.xor, operator.mul, operator.not_, bool)
_Source = tuple[str, int | None]
"""An array variable, or a tuple and a position in it."""


class _Residue(NamedTuple):
    value: int
    """In one step."""
    drift: int
    """What it gains in each period."""


def swap_alternatives(code: Code) -> Code:
    """With a copy of the blocks, if a loop has changed."""
    flow, definitions = control_flow(code.blocks), ir_utils.build_definitions(code.blocks)
    for header, loop in flow.loops.items():
        entry, *others = (label for label in flow.predecessors[header] if label not in loop)
        is_plain = not others and isinstance(code.blocks[entry].terminator, ir.Jump)
        if is_plain and (choices := list(_Steps(code, flow, header, definitions).choices())):
            code = replace(code, blocks={label: block.copy() for label, block in code.blocks.items()})
            _rewrite(code, flow, header, entry, choices)
            return swap_alternatives(code)
    return code


class _Choice(NamedTuple):
    label: int
    statement: Any
    operand: int | None
    """The item of a tuple that it builds, or None for its whole value."""
    sources: tuple[_Source, ...]
    """The array that this is in each step of a period, if it runs in that step."""


class _Steps:
    def __init__(self, code: Code, flow: Flow[int], header: int, definitions: Mapping[str, list[Any]]) -> None:
        self._code, self._flow, self._header, self._definitions = code, flow, header, definitions
        self._body = {label: code.blocks[label] for label in sorted(flow.loops[header])}
        self._changing = {each.target.name for each in assignments(self._body)}

    def choices(self) -> Iterator[_Choice]:
        for label, block in self._body.items():
            for each in (each for each in block.body if op_of(each) == "getitem"):
                items = self._items(each.value.value)
                positions = self._cycle(each.value.index, len(items)) if 1 < len(items) <= LONGEST_PERIOD else None
                if positions and sorted(positions) == list(range(len(items))):
                    yield _Choice(label, each, None, tuple(items[k] for k in positions))
            tests = self._cycle(end.cond, 2) if isinstance(end := block.terminator, ir.Branch) else None
            if tests and bool(tests[0]) != bool(tests[1]):
                yield from self._in_arms(end.get_targets()[:: 1 if tests[0] else -1])

    def _in_arms(self, arms: Sequence[int]) -> Iterator[_Choice]:
        """The first arm is that of the first step."""
        if not all(label in self._body and len(self._flow.predecessors[label]) == 1 for label in arms):
            return
        typemap = self._code.typemap
        for pair in zip(*map(self._copies, arms), strict=False):
            first, second = (name for *_, name in pair)
            if first != second and typemap[first] == typemap[second]:
                yield from (_Choice(label, s, k, ((first, None), (second, None))) for label, s, k, _ in pair)

    def _copies(self, label: int) -> Iterator[tuple[int, Any, int | None, str]]:
        """Where a block that only names arrays uses those from outside the loop."""
        statements = self._body[label].body[:-1]
        if all(isinstance(getattr(s, "value", None), ir.Var) or op_of(s) == "build_tuple" for s in statements):
            for each in statements:
                for operand, variable in enumerate(each.value.items) if op_of(each) else [(None, each.value)]:
                    if variable.name not in self._changing and isinstance(self._type(variable), types.Array):
                        yield label, each, operand, variable.name

    def _type(self, variable: Any) -> Any:
        return self._code.typemap[variable.name]

    def _items(self, container: Any) -> list[_Source]:
        """Of a tuple of arrays, or of a list that is written out and only ever read."""
        type, (made, *others) = self._type(container), self._definitions[container.name] or [None]
        if container.name in self._changing or not isinstance(getattr(type, "dtype", None), types.Array):
            return []
        if isinstance(type, types.UniTuple):
            return [(container.name, k) for k in range(len(type))]
        blocks = self._code.blocks.values()
        uses = [s for block in blocks for s in block.body if any(v.name == container.name for v in s.list_vars())]
        is_read = sum(op_of(each) not in ("getitem", "static_getitem") for each in uses) == 1
        if others or op_of(made) != "build_list" or not is_read:
            return []
        is_steady = all(len(self._definitions[e.name]) == 1 and self._type(e) == type.dtype for e in made.items)
        is_once = not any(uses[0] in self._code.blocks[k].body for loop in self._flow.loops.values() for k in loop)
        return [(each.name, None) for each in made.items] if is_steady and is_once else []

    def _cycle(self, variable: Any, period: int) -> list[int] | None:
        """Its values in the first steps, if it has these again and again."""
        found = [self._residue(variable, step, period) for step in range(period)]
        values = [each.value for each in found if each and not each.drift]
        return values if len(values) == period else None

    def _source(self, variable: Any) -> Any:
        """Its one definition, past any copies, or None."""
        while isinstance(variable, ir.Var):
            definitions = self._definitions[variable.name]
            variable = definitions[0] if len(definitions) == 1 else None
        return variable

    def _residue(self, variable: Any, step: int, period: int) -> _Residue | None:
        value = self._source(variable)
        match op_of(value):
            case None if isinstance(value, ir.Const | ir.Global | ir.FreeVar) and isinstance(value.value, int):
                return _Residue(value.value, 0)
            case "pair_first" if (start := self._start(self._source(value.value))) is not None:
                return _Residue(start + step, period)
            case "binop":
                function, operands = value.fn, [value.lhs, value.rhs]
            case "unary":
                function, operands = value.fn, [value.value]
            case "call" if getattr(self._type(value.func), "typing_key", None) is bool:
                function, operands = bool, value.args
            case _:
                return None
        found = [residue for each in operands if (residue := self._residue(each, step, period))]
        return _applied(function, found) if len(found) == len(operands) else None

    def _start(self, fetch: Any) -> int | None:
        """If it fetches the item of this loop, and that counts up in ones from a constant."""
        if not any(each is fetch for each in self._body[self._header].find_exprs("iternext")):
            return None
        made: Any = self._source(iterator.value) if op_of(iterator := self._source(fetch.value)) == "getiter" else None
        if op_of(made) != "call" or getattr(self._type(made.func), "typing_key", None) is not range or made.vararg:
            return None
        start = self._source(made.args[0]) if len(made.args) == 2 else None
        return 0 if len(made.args) == 1 else start.value if isinstance(start, ir.Const) else None


def _applied(function: Any, operands: Sequence[_Residue]) -> _Residue | None:
    values, drifts = zip(*operands, strict=True)
    if function in (operator.add, operator.sub):
        return _Residue(function(*values), function(*drifts))
    if function in (operator.mod, operator.and_):
        modulus = values[1] if function is operator.mod else 2 * (values[1] == 1)
        return _Residue(function(*values), 0) if modulus > 0 and not drifts[1] and drifts[0] % modulus == 0 else None
    return _Residue(int(function(*values)), 0) if function in _PERIODIC and not any(drifts) else None


def _rewrite(code: Code, flow: Flow[int], header: int, entry: int, choices: Sequence[_Choice]) -> None:
    """Each order of arrays gets a variable, which has the first of them, and after each step the next."""
    blocks, loc = code.blocks, code.blocks[header].terminator.loc
    before, turn, variables = Statements(code, loc), Statements(code, loc), dict[tuple[_Source, ...], Any]()
    orders = (each.sources[k:] + each.sources[:k] for each in choices for k in range(len(each.sources)))
    for order in dict.fromkeys(orders):
        (name, position), value = order[0], ir.Var(blocks[header].scope, order[0][0], loc)
        type = code.typemap[name] if position is None else code.typemap[name].dtype
        value = value if position is None else ir.Expr.static_getitem(value, position, None, loc)
        variables[order] = before.assign(before.variable(type, user_name(name) or "buffer"), value)
    old = {order: turn.assign(turn.variable(code.typemap[each.name]), each) for order, each in variables.items()}
    for order, variable in variables.items():
        turn.assign(variable, old[order[1:] + order[:1]])
    places = [next(k for k, s in enumerate(blocks[each.label].body) if s is each.statement) for each in choices]
    for choice, place in zip(choices, places, strict=True):
        statement, value = blocks[choice.label].body[place], variables[choice.sources]
        if choice.operand is not None:
            items = [value if k == choice.operand else each for k, each in enumerate(statement.value.items)]
            value = ir.Expr.build_tuple(items, statement.loc)
        blocks[choice.label].body[place] = ir.Assign(value, statement.target, statement.loc)
    latch = add_block(blocks, *turn.body, ir.Jump(header, loc))
    for label in flow.latches(header):
        retarget(blocks[label], {header: latch})
    start = statement_start(blocks[entry].body)
    blocks[entry].body[start:start] = before.body
