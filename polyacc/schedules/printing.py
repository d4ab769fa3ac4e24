"""A schedule as Python, in the user's own names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import islpy as isl

from ..ppcg.analysis.loop_bounds import Scanner
from ..scop.affine import Affine
from ..scop.effects import Effect, Load, Store, Trap, While, written
from ..scop.expr import TRUE, ZERO, Expr, Substitution, all_of, const, index, maximum, minimum, var
from .caches import Box, cached_box
from .names import stem, unused
from .nesting import Nesting
from .spelling import spelled
from .tree import Block, For, Node, Tree, blocks, decodable, points

_INDENT = "    "
_MODES = {"unroll": "unrolled", "vectorize": "vectorised", "parallel": "parallel"}
_UPDATES = {"add": "+", "fadd": "+", "sub": "-", "fsub": "-", "mul": "*", "fmul": "*", "fdiv": "/"}


@dataclass(frozen=True)
class _Scope:
    scanner: Scanner
    shown: dict[Expr, Expr]
    """Each variable in terms of the name that it has here."""
    copies: tuple[tuple[str, Box], ...] = ()
    indent: str = ""


def format_tree(tree: Tree) -> str:
    nesting = Nesting(tree)
    lines = list(_Printer(nesting).nodes(nesting.body, _Scope(Scanner.outermost(tree.affine), {})))
    return "\n".join(lines + ["# auto: the compiler finishes what is left"] * tree.automatic)


class _Printer:
    def __init__(self, nesting: Nesting) -> None:
        self._nesting, self._tree = nesting, nesting.tree
        self._owners = {init.name: block.name for block in blocks(*self._tree.body) for init in block.inits}

    @cached_property
    def _arrays(self) -> dict[str, str]:
        """A temporary gives way to a namesake in one of its statements, such as the array that it is a copy of."""
        names: dict[str, str] = {}
        groups = [{access.array for access in statement.accesses} for statement in self._nesting.blocks]
        for array in sorted(self._tree.scop.arrays, key=lambda array: self._tree.scop.arrays[array].temporary):
            beside = {names[other] for group in groups if array in group for other in group if other in names}
            names[array] = unused(self._tree.array_name(array), beside)
        return names

    def nodes(self, nodes: Iterable[Node], scope: _Scope) -> Iterator[str]:
        for node in nodes:
            yield from self._loop(node, scope) if isinstance(node, For) else self._block(node, scope)

    def _text(self, value: Expr, scope: _Scope) -> str:
        return spelled(Substitution(scope.shown)(value))

    def _naming(self, scope: _Scope, variable: str, wanted: str) -> tuple[str, _Scope]:
        name = unused(wanted, {each for value in scope.shown.values() for each in value.free})
        shown = ZERO - index(name) if variable in self._tree.backwards else index(name)
        return name, replace(scope, shown={**scope.shown, index(variable): shown})

    def _loop(self, loop: For, scope: _Scope) -> Iterator[str]:
        start, stop, scanner = _ends(self._tree.affine, scope.scanner, loop)
        ends = [ZERO - start, ZERO - stop, const(-1)] if loop.variable in self._tree.backwards else [start, stop]
        listed = ", ".join(self._text(end, scope) for end in (ends[1:] if ends == [ZERO, stop] else ends))
        name, inside = self._naming(replace(scope, scanner=scanner), loop.variable, stem(loop.name))
        remarks = [f'"{loop.name}"'] * (name != loop.name) + [_MODES.get(loop.mode, loop.mode)] * bool(loop.mode)
        yield f"{scope.indent}for {name} in range({listed}):" + f"  # {', '.join(remarks)}" * bool(remarks)
        lines, inside = self._decoded(loop, replace(inside, indent=scope.indent + _INDENT))
        after = []
        for cache in loop.caches:
            box = cached_box(self._nesting, loop, cache, cache.memory == "shared")
            array, copy = self._arrays[cache.array], f"{self._arrays[cache.array]}_{cache.memory}"
            sides = list(zip(box.origin, box.shape, strict=True))[self._tree.scop.arrays[cache.array].scope :]
            slices = ", ".join(f"{self._text(first, inside)} : {self._text(first + n, inside)}" for first, n in sides)
            part = f"{array}[{slices}]" if slices else array
            lines.append(f"{inside.indent}{copy} = {part}{'.copy()' * bool(slices)}  # in {cache.memory} memory")
            after += [f"{inside.indent}{part} = {copy}"] * cache.writes
            inside = replace(inside, copies=(*inside.copies, (copy, box)))
        yield from (*lines, *self.nodes(loop.body, inside), *after)

    def _decoded(self, node: Node, scope: _Scope) -> tuple[list[str], _Scope]:
        lines = []
        for variable, value in decodable(node, scope.scanner.names).items():
            text = self._text(value, scope)
            name, scope = self._naming(scope, variable, self._tree.labels[variable])
            scope = replace(scope, scanner=scope.scanner.knowing(index(variable)))
            lines.append(f"{scope.indent}{name} = {text}")
        return lines, scope

    def _block(self, block: Block, scope: _Scope) -> Iterator[str]:
        lines, scope = self._decoded(block, scope)
        if (guard := scope.scanner.guard([block.points])[0]) is not TRUE:
            lines.append(f"{scope.indent}if {self._text(guard, scope)}:")
            scope = replace(scope, indent=scope.indent + _INDENT)
        body = block.code.body
        is_simple = sum(not isinstance(effect, Load) for effect in body) == 1 and isinstance(body[-1], Store)
        *others, last = self._effects(body, scope, set() if is_simple else written(body))
        owner = self._owners.get(block.name)
        yield from (*lines, *others, f"{last}  # " + (f"initialises {owner}" if owner else f"block {block.name}"))

    def _cell(self, access: Load | Store, scope: _Scope) -> str:
        name, subscripts = self._arrays[access.array], access.subscripts
        array = self._tree.scop.arrays[access.array]
        for copy, box in scope.copies:
            if box.covers(access) and (box.changed or isinstance(access, Load)):
                name, subscripts = copy, box.offsets(access.subscripts)
        is_partial = access.array.startswith("_")
        listed = ", ".join(self._text(each, scope) for each in subscripts[0 if is_partial else array.scope :])
        return f"{name}[{listed}]" if listed else name

    def _effects(self, effects: Sequence[Effect], scope: _Scope, changing: set[str]) -> Iterator[str]:
        """A load is shown where its value is used, unless the array is `changing` in between."""
        for effect in effects:
            start = scope.indent + f"if {self._text(all_of(effect.guard), scope)}: " * bool(effect.guard)
            match effect:
                case Load() if effect.array in changing:
                    yield f"{start}{self._text(effect.result, scope)} = {self._cell(effect, scope)}"
                case Load():
                    shown = var(self._cell(effect, scope) + " ", effect.result.type)
                    scope = replace(scope, shown={**scope.shown, effect.result: shown})
                case Store():
                    cell, value = self._cell(effect, scope), effect.value
                    if value.op in _UPDATES and self._text(value.args[0], scope) == cell:
                        yield f"{start}{cell} {_UPDATES[value.op]}= {self._text(value.args[1], scope)}"
                    else:
                        yield f"{start}{cell} = {self._text(value, scope)}"
                case Trap():
                    yield f"{start}raise Exception"
                case While():
                    yield from self._while(effect, scope, changing)

    def _while(self, loop: While, scope: _Scope, changing: set[str]) -> Iterator[str]:
        def assign(indent: str, pairs: Iterable[tuple[Expr, Expr]]) -> list[str]:
            sides = [", ".join(self._text(each, scope) for each in side) for side in zip(*pairs, strict=True)]
            return [indent + " = ".join(sides)] * bool(sides)

        inner = scope.indent + _INDENT
        loaded = {each.array for each in loop.body if isinstance(each, Load)}
        yield from assign(scope.indent, ((each.var, each.initial) for each in loop.carried))
        yield f"{scope.indent}while {self._text(all_of(loop.guard), scope)}:"
        yield from self._effects(loop.body, replace(scope, indent=inner), changing | loaded)
        yield f"{inner}again = {self._text(loop.again, scope)}"
        yield from assign(inner, ((each.var, each.next) for each in loop.carried))
        yield f"{inner}if not again: break"
        yield from assign(scope.indent, ((each.final, each.var) for each in loop.carried))


def _ends(affine: Affine, scanner: Scanner, loop: For) -> tuple[Expr, Expr, Scanner]:
    """Bounds as a person would write them: they hold whether or not there is work, so they need no guard."""
    name = loop.variable
    covered = scanner.visible(points(loop), name).remove_divs().coalesce().remove_redundancies()
    starts, stops = [], []
    for part in covered.get_basic_sets():
        lower, upper = _limits(affine, part, name)
        starts.append(reduce(maximum, lower))
        stops.append(reduce(minimum, upper))
    start, stop = reduce(minimum, dict.fromkeys(starts)), reduce(maximum, dict.fromkeys(stops))
    facts = [*(index(name) >= each for each in lower), *(index(name) < each for each in upper)]
    given = affine.satisfying(*facts) if len(starts) == 1 else None
    return start, stop, scanner.knowing(index(name), given=given)


def _limits(affine: Affine, part: isl.BasicSet, name: str) -> tuple[list[Expr], list[Expr]]:
    """The least values that the constraints allow an index, and the first values that they no longer do."""
    lower, upper = [], []
    for constraint in part.get_constraints():
        given = {key: int(value.to_python()) for key, value in constraint.get_coefficients_by_name().items()}
        for sign in (1, -1) if constraint.is_equality() else (1,):
            slope, rest = sign * given.get(name, 0), const(sign * given.get(1, 0))
            for other, weight in given.items():
                if other not in (name, 1):
                    rest += affine.parameters.get(other, index(other)) * (sign * weight)
            if slope > 0:
                lower.append((ZERO - rest + slope - 1) // slope)
            elif slope < 0:
                upper.append((rest - slope) // -slope)
    return lower, upper
