"""Write effects as a `def` of the text formats."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..scop.effects import Allocate, Effect, For, Load, Store, Trap, While, operands
from ..scop.expr import ZERO, Expr, input_, postorder
from .expressions import TYPE_NAMES, Sized, wrapped
from .function import Routine, model_name
from .kinds import Array, Kind, Number, format_kind, format_tuple, leaves
from .spelling import Names, spell_constant, spell_operation

_MOST_REPEATED, _MOST_INLINE = 8, 24
"""An expression of more nodes gets a name: the first if it is used twice, and the second in any case."""
_MOST_INDENTS = 24
_WIDTH = 120


def format_header(name: str, parameters: Iterable[str], returns: str = "") -> str:
    listed = list(parameters)
    if len(header := f"def {name}({', '.join(listed)}){returns}:") <= _WIDTH:
        return header
    return "\n".join([f"def {name}(", *(f"    {parameter}," for parameter in listed), f"){returns}:"])


def format_routine(name: str, routine: Routine) -> str:
    parameters = (f"{parameter}: {format_kind(kind)}" for parameter, kind in routine.parameters.items())
    returns = f" -> {_dict({key: format_kind(kind) for key, kind in routine.results.items()})}"
    return "\n".join([format_header(name, parameters, returns if routine.results else ""), *_Writer(routine).write()])


def _dict(items: Mapping[str, str]) -> str:
    return f"dict({', '.join(f'{name}={text}' for name, text in items.items())})"


class _Writer:
    def __init__(self, routine: Routine) -> None:
        self._routine, self._names = routine, Names(routine.parameters)
        self._lines: list[str] = []
        self._depth, self._line = 1, -1
        self._known: dict[Expr, str] = {}
        """What has a name at this point."""
        self._arrays: dict[str, tuple[str, Sized]] = {}
        roots = [*operands(routine.effects), *routine.outputs]
        self._uses = Counter([*roots, *(arg for node in postorder(roots) for arg in node.args)])
        scalars, buffers = iter(routine.source.interface.scalars), iter(routine.source.interface.buffers)
        for path, leaf in (each for pair in routine.parameters.items() for each in leaves(*pair)):
            if isinstance(leaf, Array):
                buffer = next(buffers)
                self._arrays[buffer.name] = path, Sized(buffer, buffer.shape)
                self._known |= {extent: f"{path}.shape[{axis}]" for axis, extent in enumerate(buffer.shape)}
            else:
                self._known[input_(next(scalars).name, leaf.type)] = path

    def write(self) -> list[str]:
        routine = self._routine
        self._locate(routine.source.line)
        given = {name: path for name, (path, _) in self._arrays.items()}
        for pair in sorted(map(sorted, routine.source.distinct)):
            if len(pair) == 2 and given.keys() >= set(pair):
                self._add(f"distinct({given[pair[0]]}, {given[pair[1]]})")
        self._block(routine.effects, 0)
        if routine.results:
            values = iter([self._text(output) for output in routine.outputs])
            self._add(f"return {_dict({name: _packed(kind, values) for name, kind in routine.results.items()})}")
        return self._lines

    def _add(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def _locate(self, line: int) -> None:
        if line != self._line:
            self._line = line
            self._add(f"line({line})")

    @contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self._add(header)
        self._depth, start = self._depth + 1, len(self._lines)
        yield
        if len(self._lines) == start:
            self._add("pass")
        self._depth -= 1

    def _tree(self, root: Expr) -> ast.expr:
        """Large parts are assigned to names first, so the text grows no faster than the graph."""
        trees: dict[Expr, tuple[ast.expr, int]] = {}
        for node in postorder([root], lambda node: node not in self._known):
            if node in self._known or not node.args:
                assert node in self._known or node.op == "const", f"`{node}` has no value here"
                trees[node] = ast.Name(self._known[node]) if node in self._known else spell_constant(node), 1
                continue
            tree = spell_operation(node, [trees[arg][0] for arg in node.args])
            size = 1 + sum(trees[arg][1] for arg in node.args) + 4 * (node.op == "usually")
            if size > (_MOST_REPEATED if self._uses[node] > 1 else _MOST_INLINE):
                self._known[node] = self._names.numbered("e")
                self._add(f"{self._known[node]} = {ast.unparse(tree)}")
                tree, size = ast.Name(self._known[node]), 1
            trees[node] = tree, size
        return trees[root][0]

    def _text(self, root: Expr) -> str:
        return ast.unparse(self._tree(root))

    def _block(self, effects: Sequence[Effect], known: int) -> None:
        """The first `known` terms of every guard are those of the `if`s around."""
        span = slice(known, known + 1 if self._depth < _MOST_INDENTS else None)
        for first, group in itertools.groupby(effects, lambda effect: effect.guard[span]):
            run = list(group)
            if not first:
                for effect in run:
                    self._effect(effect)
                continue
            columns = zip(*(effect.guard[known:] for effect in run), strict=False)
            terms = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
            self._locate(run[0].line)
            with self._indented(f"if {ast.unparse(ast.BoolOp(ast.And(), [self._tree(term) for term in terms]))}:"):
                self._block(run, known + len(terms))

    def _effect(self, effect: Effect) -> None:
        self._locate(effect.line)
        match effect:
            case Load():
                element, name = self._element(effect), self._names.numbered("v")
                self._known[effect.result] = name
                self._add(f"{name} = {element}")
            case Store():
                self._add(f"{self._element(effect)} = {self._text(effect.value)}")
            case Trap():
                self._add("raise")
            case Allocate():
                buffer, name = self._routine.buffers[effect.array], self._names.new(effect.array)
                self._arrays[effect.array] = name, Sized(buffer, effect.extents)
                dtype = f"complex{8 * buffer.itemsize}" if buffer.parts > 1 else TYPE_NAMES[buffer.type]
                self._add(f"{name} = empty({format_tuple(map(self._text, effect.extents))}, {dtype})")
            case For() | While():
                self._loop(effect)

    def _element(self, access: Load | Store) -> str:
        path, array = self._arrays[access.array]
        items = []
        for subscript, extent in zip(access.subscripts, array.extents, strict=True):
            plain = (each for each in (subscript, *subscript.args[1:2]) if each.type == "i64")
            found = next((each for each in plain if wrapped(each, extent, model_name(path)) is subscript), None)
            items.append(self._text(found) if found else f"raw({self._text(subscript)})")
        return f"{path}[{', '.join(items) or '()'}]"

    def _loop(self, loop: For | While) -> None:
        names = [self._names.new(carried.name) for carried in loop.carried]
        for name, carried in zip(names, loop.carried, strict=True):
            self._add(f"{name} = {self._text(carried.initial)}")
        header, own = "while True:", {carried.var: name for name, carried in zip(names, loop.carried, strict=True)}
        if isinstance(loop, For):
            bounds = [self._text(bound) for bound in (loop.start, loop.stop)[loop.start is ZERO :]]
            own[loop.index] = self._names.new(loop.name)
            header = f"for {own[loop.index]} in {'prange' if loop.is_promised else 'range'}({', '.join(bounds)}):"
        outer, self._known = self._known, self._known | own
        with self._indented(header):
            self._block(loop.body, 0)
            following = [self._text(carried.next) for carried in loop.carried]
            if isinstance(loop, While):
                self._add(f"{(again := self._names.new('again'))} = {self._text(loop.again)}")
            if names:
                self._add(f"{', '.join(names)} = {', '.join(following)}")
            if isinstance(loop, While):
                self._add(f"if not {again}: break")
        self._known = outer | {carried.final: name for name, carried in zip(names, loop.carried, strict=True)}
        if isinstance(loop, For):
            self._names.release(own[loop.index])


def _packed(kind: Kind, values: Iterator[str]) -> str:
    if isinstance(kind, Number):
        return next(values) if kind.parts == 1 else format_tuple([next(values), next(values)])
    assert isinstance(kind, tuple)
    return format_tuple([_packed(item, values) for item in kind])
