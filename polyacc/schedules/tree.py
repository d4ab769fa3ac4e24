"""The loops of a schedule, as an immutable tree whose leaves are statements.

A loop counts a variable, named `q0`, `q1`... A step never removes a variable from a block: it adds new ones and the
equations that tie them to the old. So the accesses and dependences of the source hold for every later tree.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import islpy as isl

from ..ppcg.analysis.loop_bounds import along, most_points, project, values_of
from ..scop.affine import Affine, as_parameters, loop_index
from ..scop.dependences import Dependence, union
from ..scop.expr import Expr, Substitution, index
from ..scop.model import Scop, Statement
from ..scop.reductions import Reduction

BLOCK_AXES = tuple(f"blockIdx.{axis}" for axis in "xyz")
THREAD_AXES = tuple(f"threadIdx.{axis}" for axis in "xyz")


@dataclass(frozen=True, eq=False)
class Flattened:
    """`flat` counts through the box of `outer` and `inner`, whose width is no constant.

    That is not affine. All that isl learns is that `flat` rises as the pair does, and code decodes the pair from it.
    """

    flat: str
    outer: str
    inner: str
    corner: tuple[Expr, Expr]
    width: Expr


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    statement: Statement
    variables: tuple[str, ...]
    """The dimensions of `domain`. The statement's own come first."""
    domain: isl.Set
    values: Mapping[str, Expr]
    """Each variable that a step has replaced, in terms of those that remain."""
    flattened: tuple[Flattened, ...] = ()
    inits: tuple[Block, ...] = ()
    """The initialisations that a reduction carries."""

    @cached_property
    def counters(self) -> tuple[str, ...]:
        """The variables that need a loop."""
        decoded = {name for each in self.flattened for name in (each.outer, each.inner)}
        return tuple(name for name in self.variables if name not in self.values and name not in decoded)

    @cached_property
    def points(self) -> isl.Set:
        return as_parameters(self.domain, self.variables)

    @cached_property
    def code(self) -> Statement:
        """The statement in terms of the variables that remain."""
        own = enumerate(self.variables[: self.statement.depth])
        return self.statement.rewritten(Substitution({loop_index(k): self.value(name) for k, name in own}))

    @property
    def reductions(self) -> dict[Reduction, Reduction]:
        """Each of the statement's, and the same in `code`."""
        return dict(zip(self.statement.reductions, self.code.reductions, strict=True))

    def value(self, name: str) -> Expr:
        return self.values.get(name, index(name))

    def with_variables(self, names: Sequence[str], ties: isl.Set, values: Mapping[str, Expr]) -> Block:
        """Add the variables `names`. `ties` relates them to the old ones, of which they replace those in `values`."""
        change = Substitution({index(name): value for name, value in values.items()})
        variables, points = (*self.variables, *names), self.points.intersect(ties)
        merged = {**{name: change(value) for name, value in self.values.items()}, **values}
        return replace(self, variables=variables, domain=along(points, *variables).coalesce(), values=merged)

    def widened(self, relation: isl.Map, side: isl.dim_type) -> isl.Map:
        """A relation on the statement's instances, with all the block's variables on that side."""
        relation = relation.add_dims(side, len(self.variables) - relation.dim(side)).reset_tuple_id(side)
        restrict = relation.intersect_domain if side == isl.dim_type.in_ else relation.intersect_range
        return restrict(self.domain)


@dataclass(frozen=True)
class Cache:
    array: str
    memory: str
    writes: bool


@dataclass(frozen=True, eq=False)
class For:
    name: str
    """No other loop has it. Namesakes in the source are told apart as `j.0` and `j.1`."""
    variable: str
    line: int
    body: tuple[Node, ...]
    mode: str = ""
    """`unroll`, `vectorize`, `parallel`, or the axis that it is bound to."""
    caches: tuple[Cache, ...] = ()

    @property
    def is_bound(self) -> bool:
        return self.mode in BLOCK_AXES + THREAD_AXES

    @property
    def is_spread(self) -> bool:
        """Whether its iterations go to different threads."""
        return self.is_bound or self.mode == "parallel"


Node = Block | For
Path = tuple[For, ...]


@dataclass(frozen=True, eq=False)
class Tree:
    scop: Scop
    """That of the source, with the arrays and parameters that steps have added."""
    exact: bool
    body: tuple[Node, ...]
    dependences: tuple[Dependence, ...]
    labels: Mapping[str, str]
    """What the user calls each variable that there has been."""
    backwards: frozenset[str]
    """The variables that count the negative of a loop that runs downwards."""
    automatic: bool = False

    @cached_property
    def affine(self) -> Affine:
        return Affine(self.scop.dropped, self.scop.parameters)

    def array_name(self, array: str) -> str:
        return self.scop.arrays[array].name or array

    def with_variables(self, *labels: str) -> tuple[Tree, list[str]]:
        names = [f"q{len(self.labels) + k}" for k in range(len(labels))]
        return replace(self, labels={**self.labels, **dict(zip(names, labels, strict=True))}), names

    def replaced(self, old: Node, *new: Node) -> Tree:
        return replace(self, body=replaced(self.body, old, new))

    def path(self, node: Node) -> Path:
        """The loops around a node, outermost first."""
        return next(path for each, path in walk(self.body) if each is node)


def walk(nodes: Iterable[Node], path: Path = ()) -> Iterator[tuple[Node, Path]]:
    for node in nodes:
        yield node, path
        if isinstance(node, For):
            yield from walk(node.body, (*path, node))


def blocks(*nodes: Node) -> list[Block]:
    return [node for node, _ in walk(nodes) if isinstance(node, Block)]


def loops(*nodes: Node) -> list[For]:
    return [node for node, _ in walk(nodes) if isinstance(node, For)]


def points(*nodes: Node) -> list[isl.Set]:
    return [block.points for block in blocks(*nodes)]


def replaced(nodes: Iterable[Node], old: Node, new: Sequence[Node]) -> tuple[Node, ...]:
    result: list[Node] = []
    for node in nodes:
        if isinstance(node, For) and node is not old and any(each is old for each, _ in walk(node.body)):
            node = replace(node, body=replaced(node.body, old, new))
        result += new if node is old else [node]
    return tuple(result)


def map_blocks(nodes: Iterable[Node], change: Callable[[Block], Block]) -> tuple[Node, ...]:
    return tuple(replace(n, body=map_blocks(n.body, change)) if isinstance(n, For) else change(n) for n in nodes)


def renamed(node: Node, name_of: Callable[[For], str]) -> Node:
    """With a new name for each loop, from the outermost inwards."""
    if isinstance(node, Block):
        return node
    return replace(node, name=name_of(node), body=tuple(renamed(each, name_of) for each in node.body))


def nested(around: Sequence[For], body: Sequence[Node]) -> Node:
    """`body` in the loops `around`, whatever those held before."""
    for loop in reversed(around):
        body = [replace(loop, body=tuple(body))]
    (node,) = body
    return node


def decodable(node: Node, known: Collection[str]) -> dict[str, Expr]:
    """The variables of flattened loops in `node` that follow from those that are `known`, in a workable order."""
    found: dict[str, Expr] = {}
    members = blocks(node)
    for each in dict.fromkeys(each for block in members for each in reversed(block.flattened)):
        flat, *others = {block.value(each.flat) for block in members if each in block.flattened}
        if not others and each.outer not in known and flat.free <= {*known, *found}:
            found[each.outer] = each.corner[0] + flat // each.width
            found[each.inner] = each.corner[1] + flat % each.width
    return found


def known_in(path: Iterable[For]) -> set[str]:
    """The variables that have values inside some loops."""
    known: set[str] = set()
    for loop in path:
        known.add(loop.variable)
        known.update(decodable(loop, known))
    return known


def fixed_ends(sets: Iterable[isl.Set], name: str) -> tuple[int | None, int | None]:
    """The least and the greatest value that an index has anywhere and at any size, as far as there are such."""
    line = union(along(project(each, [name]), name).project_out_all_params() for each in sets)
    least, greatest = (end.to_python() if end.is_int() else None for end in (line.dim_min_val(0), line.dim_max_val(0)))
    return least, greatest


def most_values(sets: Iterable[isl.Set], name: str, known: Collection[str]) -> int | None:
    """The length of the longest range that an index covers while the `known` ones stay the same."""
    return most_points(values_of(sets, name, known))


def fixed_range(loop: For, known: Collection[str]) -> range | None:
    """The values of a loop that has the same ones each time it runs in full."""
    least, greatest = fixed_ends(points(loop), loop.variable)
    if least is None or greatest is None or greatest - least + 1 != most_values(points(loop), loop.variable, known):
        return None
    return range(least, greatest + 1)
