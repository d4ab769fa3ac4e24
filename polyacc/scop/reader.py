"""Read a marked LLVM function as a tree of guarded effects.

Each loop body is an acyclic graph once its inner loops are collapsed. A block's guard is the
condition of reaching it, a phi becomes a `select`, and an edge into `unreachable` becomes a trap.

The markers, all named `polyacc.*`, with each name or note given as its number in `Source.notes`:

    line(n)                       what follows comes from source line n
    input(name), output(k, v)     the interface
    load(array, subscripts...), store(array, value, subscripts...), allocate(array, extents...)
    room(array)                   how many rows of a local array can be stored before its next allocation
    loop(index, stop, name, p)    `index < stop`, as the test of a counted loop. With `p` it is a `prange` on threads
    reveal(name, v)               nothing, but `revealed` gives the formula of the value
    jump_word(k)                  a word of the table with which the Mersenne Twister jumps ahead
    usually(condition, note)      the condition, which the model may assume and check instead
    floordiv(a, b), floormod(a, b), narrow(a)     Python's `//` and `%`, and a `trunc` that loses nothing
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from typing import Any

from . import functions
from .effects import Allocate, Carried, Effect, For, Guard, Load, Store, Trap, While, rewrite
from .expr import FALSE, Expr, Substitution, all_of, any_of, conjuncts, const, index, input_, make, maximum, select, var
from .fastmath import permitted
from .flow import Flow
from .induction import solve_inductions
from .interface import Source
from .llvm_text import Instruction, Operand, parse_function
from .narrow import NARROW_FLOATS
from .rejection import SizedByData, Unsupported

Value = Any
"""An `Expr`, or nested tuples of them."""


def read(source: Source, arrays: Mapping[str, str]) -> tuple[tuple[Effect, ...], tuple[Expr, ...]]:
    """The effects of a region and the values of its outputs. `arrays` renames the arrays."""
    reader = _Reader(source, arrays)
    effects, _ = reader.level(reader.flow.order[0], set(reader.flow.order))
    if len(reader.outputs) != len(source.interface.outputs):
        raise Unsupported("this always raises an exception", reader.line)
    return tuple(effects), tuple(value for _, value in sorted(reader.outputs.items()))


def new_shapes(source: Source) -> dict[str, tuple[Expr, ...]]:
    """Of the buffers that the region yields, with no assumption made. Raises `Unsupported`."""
    plain = Unassuming()
    return {name: tuple(map(plain, shape)) for name, shape in _read_plainly(source)[0].new_shapes.items()}


def revealed(source: Source) -> tuple[Effect, ...]:
    """The same for the effects. Among them, each value that is revealed is a store to an array of its name."""
    return rewrite(_read_plainly(source, reveals=True)[1], Unassuming())


def _read_plainly(source: Source, reveals: bool = False) -> tuple[_Reader, list[Effect]]:
    reader = _Reader(source, {each.name: each.name for each in (*source.interface.buffers, *source.locals)}, reveals)
    return reader, reader.level(reader.flow.order[0], set(reader.flow.order))[0]


class Unassuming(Substitution):
    """Replaces each `usually(condition)` by its condition."""

    def rewrite(self, node: Expr) -> Expr:
        return node.args[0] if node.op == "usually" else node


@dataclass(frozen=True)
class _Edge:
    source: str
    target: str
    path: Guard
    share: Fraction
    """Of a notional flow through the level. Where all of it meets again, the branches have ended."""


def _each(function: Callable[..., Expr], *values: Value) -> Value:
    if isinstance(values[0], tuple):
        return tuple(_each(function, *fields) for fields in zip(*values, strict=True))
    return function(*values)


def _leaves(value: Value) -> list[Expr]:
    return [leaf for field in value for leaf in _leaves(field)] if isinstance(value, tuple) else [value]


def _variable(phi: str) -> str:
    """LLVM names a phi after the variable that it stands for: `%total.0`."""
    named = re.fullmatch(r'%"?([^\W\d]\w*)(\.sroa|\.\d+)+"?', phi)
    return named[1] if named else ""


def _common_path(edges: list[_Edge]) -> Guard:
    columns = zip(*(edge.path for edge in edges), strict=False)
    return tuple(column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns))


class _Reader:
    def __init__(self, source: Source, arrays: Mapping[str, str], reveals: bool = False) -> None:
        self.source, self._reveals = source, reveals
        self.arrays = arrays
        self.blocks = parse_function(source.llvm)
        self.flow = Flow(next(iter(self.blocks)), {name: code[-1].labels for name, code in self.blocks.items()})
        self.values: dict[str, Value] = {}
        self.outputs: dict[int, Expr] = {}
        self.new_shapes: dict[str, tuple[Expr, ...]] = {}
        self.line = 0
        self._numbers = itertools.count()
        self._loop_tests: dict[str, tuple[Expr, Expr, str, bool]] = {}
        self._raising: set[str] = set()
        self._users: dict[str, set[str]] = {}
        for name in reversed(self.flow.order):
            code = self.blocks[name]
            if code[-1].opcode != "ret" and self._raising.issuperset(code[-1].labels):
                self._raising.add(name)
            for operand in (operand for instruction in code for operand in instruction.operands):
                if isinstance(operand, str):
                    self._users.setdefault(operand, set()).add(name)

    def _fresh(self, like: Expr) -> Expr:
        return var(f"v{next(self._numbers)}", like.type)

    def _note(self, number: Expr) -> str:
        return str(self.source.notes[number.value])

    def _value(self, operand: Operand) -> Value:
        return self.values[operand] if isinstance(operand, str) else operand

    def level(self, entry: str, members: set[str]) -> tuple[list[Effect], list[_Edge]]:
        """Read the function or one iteration of a loop. Also returns the edges that leave it or close it."""
        effects: list[Effect] = []
        leaving: list[_Edge] = []
        arriving = {entry: [_Edge("", entry, (), Fraction(1))]}
        shares: dict[Guard, Fraction] = {(): Fraction(1)}
        for name in sorted(members, key=self.flow.rank.__getitem__):
            if not (edges := arriving.pop(name, None)):
                continue
            path, share = _common_path(edges), sum((edge.share for edge in edges), Fraction())
            if shares.get(path) != share:
                path += (any_of(all_of(edge.path[len(path) :]) for edge in edges),)
            shares[path] = share
            if name != entry:
                self.values.update(self._merge(name, edges))
            if name != entry and name in self.flow.loops:
                exits = self._loop(name, conjuncts(*path), effects)
            else:
                exits = self._block(name, conjuncts(*path), effects)
            for source, target, condition in exits:
                edge = _Edge(source, target, (*path, condition) if len(exits) > 1 else path, share / len(exits))
                shares[edge.path] = edge.share
                (arriving.setdefault(target, []) if target in members and target != entry else leaving).append(edge)
        return effects, leaving

    def _phis(self, block: str) -> list[Instruction]:
        return [instruction for instruction in self.blocks[block] if instruction.opcode == "phi"]

    def _merge(self, block: str, edges: list[_Edge]) -> dict[str, Value]:
        """The values of a block's phis, given the edges by which it can be reached."""
        known = len(_common_path(edges))
        merged = {}
        for phi in self._phis(block):
            ways: dict[Value, Expr] = {}
            for edge in edges:
                value = self._value(phi.operands[phi.labels.index(edge.source)])
                ways[value] = ways.get(value, FALSE) | all_of(edge.path[known:])
            *others, (result, _) = sorted(ways.items(), key=lambda way: way[1].op == "or")
            for value, condition in reversed(others):
                result = _each(select, _each(lambda _, c=condition: c, value), value, result)
            merged[str(phi.result)] = result
        return merged

    def _block(self, name: str, guard: Guard, effects: list[Effect]) -> list[tuple[str, str, Expr]]:
        *code, branch = self.blocks[name]
        for instruction in code:
            if instruction.opcode != "phi":
                value = self._evaluate(instruction, name, guard, effects)
                self.values[str(instruction.result)] = value
        if branch.opcode == "other":
            raise self._foreign(branch)
        tested = [self._value(operand) for operand in branch.operands]
        if branch.opcode == "switch":
            cases = [tested[0].equals(case) for case in tested[1:]]
            conditions = [~any_of(cases), *cases]
        else:
            conditions = [tested[0], ~tested[0]] if tested else [~FALSE] * len(branch.labels)
        targets: dict[str, Expr] = {}
        for target, condition in zip(branch.labels, conditions, strict=True):
            if target in self._raising:
                effects.append(Trap(conjuncts(*guard, condition), self.line))
            else:
                targets[target] = targets.get(target, FALSE) | condition
        return [(name, target, condition) for target, condition in targets.items()]

    def _evaluate(self, instruction: Instruction, block: str, guard: Guard, effects: list[Effect]) -> Value:
        args = [self._value(operand) for operand in instruction.operands]
        type = instruction.type
        match instruction.opcode:
            case "icmp" | "fcmp":
                return make(("f" if instruction.opcode == "fcmp" else "") + instruction.detail, "i1", *args)
            case "select":
                return _each(lambda yes, no: select(args[0], yes, no), *args[1:])
            case "freeze":
                return args[0]
            case "extractvalue":
                return reduce(operator.getitem, instruction.indices, args[0])
            case "insertvalue":
                return _insert(args[0], instruction.indices, args[1])
            case "call" if instruction.detail.startswith(("polyacc.widen.", "polyacc.round.")):
                format = NARROW_FLOATS[instruction.detail.split(".")[2]]
                return format.widen(*args) if type == "float" else format.shorten(*args)
            case "call" if instruction.detail.startswith("polyacc."):
                return self._marker(instruction.detail.split(".")[1], str(type), args, block, guard, effects)
            case "call" if isinstance(type, str) and (
                value := functions.call(instruction.detail, type, args, "fast" in instruction.keywords)
            ):
                return permitted(value, instruction.keywords) if value.args == tuple(args) else value
            case "call" | "other":
                raise self._foreign(instruction)
            case "frem":
                return make("call", str(type), *args, value="fmod")
        value = make(instruction.opcode, str(type), *args)
        return permitted(value, instruction.keywords) if value.args == tuple(args) else value

    def _foreign(self, instruction: Instruction) -> Unsupported:
        callee = re.search(r'call [^@]*@"?([\w.]+)', instruction.detail)
        name = instruction.detail if instruction.opcode == "call" else callee[1] if callee else None
        what = f"the host function `{name}`" if name else "host memory or vector code"
        return Unsupported(f"numba implements this with {what}, which a kernel cannot use", self.line)

    def _marker(
        self, marker: str, type: str, args: list[Expr], block: str, guard: Guard, effects: list[Effect]
    ) -> Value:
        match marker:
            case "line":
                self.line = args[0].value
            case "input":
                return input_(self._note(args[0]), type)
            case "output":
                self.outputs[args[0].value] = args[1]
            case "reveal":
                effects += [Store(guard, self.line, self._note(args[0]), (), args[1])] if self._reveals else []
            case functions.JUMP_WORD:
                return make("call", type, *args, value=marker)
            case "load":
                result = self._fresh(const(0, type))
                effects.append(Load(guard, self.line, self.arrays[self._note(args[0])], tuple(args[1:]), result))
                return result
            case "store":
                effects.append(Store(guard, self.line, self.arrays[self._note(args[0])], tuple(args[2:]), args[1]))
            case "allocate":
                effects.append(self._allocation(self._note(args[0]), tuple(args[1:]), guard))
            case "decline":
                effects.append(Trap(conjuncts(*guard, args[0]), self.line, self._note(args[1])))
            case "loop":
                self._loop_tests[block] = (args[0], args[1], self._note(args[2]), bool(args[3].value))
                return args[0] < args[1]
            case "usually":
                return make(marker, type, args[0], value=self._note(args[1]))
            case _:
                return make(marker, type, *args)
        return None

    def _allocation(self, name: str, shape: tuple[Expr, ...], guard: Guard) -> Allocate | Trap:
        """A buffer that the region yields has been allocated by its caller, so only its shape is checked."""
        if not (buffer := next((each for each in self.source.interface.buffers if each.name == name), None)):
            return Allocate(guard, self.line, self.arrays[name], shape)
        if any(extent.free for extent in shape):
            raise SizedByData(name, self.line)
        self.new_shapes[name] = shape
        return Trap(conjuncts(any_of(~a.equals(b) for a, b in zip(buffer.shape, shape, strict=True))), self.line)

    def _loop(self, header: str, guard: Guard, effects: list[Effect]) -> list[tuple[str, str, Expr]]:
        """Read a loop whose phis hold their initial values, and rebind what is used after it."""
        members = self.flow.loops[header]
        phis = [str(phi.result) for phi in self._phis(header)]
        initial = tuple(self.values[phi] for phi in phis)
        inside = _each(self._fresh, initial)
        self.values.update(zip(phis, inside, strict=True))
        marks = (self._value(i.operands[0]).value for i in self.blocks[header] if i.detail == "polyacc.line")
        line = next(marks, self.line)
        body, edges = self.level(header, members)
        latches = [edge for edge in edges if edge.target == header]
        exits = [edge for edge in edges if edge.target != header]
        if not exits:
            raise Unsupported("this loop ends only by an exception", line)
        following = tuple(self._merge(header, latches).values())
        carried = [
            Carried(current, first, step, self._fresh(current), _variable(phi))
            for phi, *states in zip(phis, inside, initial, following, strict=True)
            for current, first, step in zip(*map(_leaves, states), strict=True)
        ]
        loop: For | While | None
        if loop := self._counted(header, For(guard, line, "", FALSE, FALSE, FALSE, (*carried,), (*body,)), exits):
            counter = next(c for c in carried if c.var is self._loop_tests[header][0])
            loop, finals = solve_inductions(loop)
            after: Callable[[Expr], Expr] = Substitution({**finals, counter.var: maximum(loop.stop, loop.start)})
            self._rebind(members, after)
        else:
            ends: dict[Expr, Expr] = {}

            def after(value: Expr) -> Expr:
                return ends.setdefault(value, self._fresh(value)) if value.free else value

            self._rebind(members, after)
            exits = [replace(edge, path=(after(all_of(edge.path)),)) for edge in exits]
            carried += [Carried(self._fresh(end), const(0, end.type), value, end) for value, end in ends.items()]
            position, _, name, *_ = self._loop_tests.get(header, (None, None, ""))
            carried = [replace(each, name=name) if each.var is position else each for each in carried]
            again = any_of(all_of(edge.path) for edge in latches)
            loop = While(guard, line, again, tuple(carried), tuple(body))
        effects.append(loop)
        return [(edge.source, edge.target, all_of(edge.path)) for edge in exits]

    def _counted(self, header: str, loop: For, exits: list[_Edge]) -> For | None:
        """`loop` with its index and bounds filled in, if only the test at its top can end it."""
        if header not in self._loop_tests or len(exits) != 1:
            return None
        position, stop, name, is_promised = self._loop_tests[header]
        test = position < stop
        counter = next((c for c in loop.carried if c.var is position and c.next is position + 1), None)
        if not counter or exits[0].path != (~test,) or any(test not in effect.guard for effect in loop.body):
            return None
        number = index(f"n{next(self._numbers)}")
        rename = Substitution({test: ~FALSE, position: number})
        carried = tuple(replace(c, next=rename(c.next)) for c in loop.carried if c is not counter)
        body = _unpromised(rewrite(loop.body, rename)) if is_promised else rewrite(loop.body, rename)
        return For(loop.guard, loop.line, name, number, counter.initial, stop, carried, body, is_promised)

    def _rebind(self, members: set[str], after: Callable[[Expr], Expr]) -> None:
        for block in sorted(members, key=self.flow.rank.__getitem__):
            for name in (str(instruction.result) for instruction in self.blocks[block]):
                if not self._users.get(name, members) <= members:
                    self.values[name] = _each(after, self.values[name])


def _unpromised(effects: tuple[Effect, ...]) -> tuple[Effect, ...]:
    """numba runs a `prange` inside another in order."""
    return tuple(replace(e, is_promised=False, body=_unpromised(e.body)) if isinstance(e, For) else e for e in effects)


def _insert(aggregate: Value, indices: tuple[int, ...], value: Value) -> Value:
    if not indices:
        return value
    k = indices[0]
    return (*aggregate[:k], _insert(aggregate[k], indices[1:], value), *aggregate[k + 1 :])
