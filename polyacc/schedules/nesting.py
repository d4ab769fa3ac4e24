"""A tree with its initialisations in their places, and the order that it gives to the ends of a dependence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import islpy as isl

from ..ppcg.scheduling.reorder_policy import ReorderPolicy
from ..scop.dependences import Dependence, union
from ..scop.reductions import Reduction
from .tree import Block, For, Node, Path, Tree, blocks, map_blocks, nested, walk

_IN, _OUT = isl.dim_type.in_, isl.dim_type.out


def init_nest(tree: Tree, init: Block, around: Iterable[For], inside: Iterable[For]) -> Node:
    """An initialisation in the loops that it needs besides those `around`: copies of those `inside`, and its own."""
    copies = [replace(loop, caches=()) for loop in inside if loop.variable in init.counters]
    counted = {loop.variable for loop in (*around, *copies)}
    own = [For(tree.labels[name], name, init.statement.line, ()) for name in init.counters if name not in counted]
    return nested([*copies, *own], [init])


def _with_inits_placed(tree: Tree, nodes: Iterable[Node], around: Path) -> Iterator[Node]:
    """Each initialisation goes just before the outermost loop that it does not run in."""
    for node in nodes:
        due = {
            init: inside
            for block, inside in walk([node])
            if isinstance(block, Block)
            for init in block.inits
            if block is node or inside[0].variable not in init.counters
        }
        for init in sorted(due, key=lambda init: init.statement.position):
            yield init_nest(tree, init, around, due[init])
        if due:
            (node,) = map_blocks([node], lambda b: replace(b, inits=tuple(i for i in b.inits if i not in due)))  # noqa: B023
        if isinstance(node, For):
            node = replace(node, body=tuple(_with_inits_placed(tree, node.body, (*around, node))))
        yield node


@dataclass(frozen=True, eq=False)
class Pairs:
    """Pairs of instances of two blocks, each with all its variables."""

    source: Block
    sink: Block
    relation: isl.Map

    @staticmethod
    def of(source: Block, sink: Block, relation: isl.Map) -> Pairs:
        pairs = Pairs(source, sink, sink.widened(source.widened(relation, _IN), _OUT))
        for each in (each for each in source.flattened if each in sink.flattened):
            row = pairs.where(each.outer, "=")
            cases = [
                part.where(name, sign).where(each.flat, sign)
                for sign in "<>"
                for part, name in ((pairs, each.outer), (row, each.inner))
            ]
            cases.append(row.where(each.inner, "=").where(each.flat, "="))
            pairs = replace(pairs, relation=union(case.relation for case in cases))
        return pairs

    def __bool__(self) -> bool:
        return not self.relation.is_empty()

    def where(self, variable: str, sign: str, other: str | None = None) -> Pairs:
        """Those in which the source's `variable` compares in this way with the sink's, or with its `other`."""
        relation = self.relation
        if sign == "!=":
            parts = (self.where(variable, each, other).relation for each in "<>")
            return replace(self, relation=union(parts))
        order = {"<": relation.order_lt, "=": relation.equate, ">": relation.order_gt}[sign]
        ends = self.source.variables.index(variable), self.sink.variables.index(other or variable)
        return replace(self, relation=order(_IN, ends[0], _OUT, ends[1]))

    def within(self, path: Iterable[For]) -> Pairs:
        """Those in one iteration of some loops that both blocks are in."""
        pairs = self
        for loop in path:
            pairs = pairs.where(loop.variable, "=")
        return pairs


class Nesting:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.body = tuple(_with_inits_placed(tree, tree.body, ()))
        self.paths = dict(walk(self.body))
        self.blocks = {block.statement: block for block in blocks(*self.body)}
        self._places = {node: k for k, node in enumerate(self.paths)}

    @cached_property
    def pairs(self) -> dict[Dependence, Pairs]:
        return {d: Pairs.of(self.blocks[d.source], self.blocks[d.sink], d.relation) for d in self.tree.dependences}

    def shared(self, first: Node, second: Node) -> Path:
        return tuple(a for a, b in zip(self.paths[first], self.paths[second], strict=False) if a is b)

    def comes_before(self, first: Node, second: Node) -> bool:
        return self._places[first] < self._places[second]

    def may_reorder(self, reduction: Reduction | None) -> bool:
        """A selection has ties to settle, and a minimum that is cut down has overflows, so those keep their order."""
        is_plain = reduction is not None and reduction.op != "select" and not reduction.narrows
        return is_plain and ReorderPolicy(self.tree.exact).may_reorder(reduction)

    def is_relaxed(self, dependence: Dependence) -> bool:
        ends = dependence.first, dependence.second
        return dependence.commutes and all(self.may_reorder(access.reduction) for access in ends)

    def inside(self, loop: For) -> Iterator[tuple[Dependence, Pairs]]:
        """The dependences that remain within one run of a loop."""
        for dependence, pairs in self.pairs.items():
            if loop in self.shared(pairs.source, pairs.sink) and (left := pairs.within(self.paths[loop])):
                yield dependence, left

    def intrusion(self, loop: For, reductions: Sequence[Reduction]) -> tuple[Dependence, Pairs] | None:
        """What needs the cells of `reductions` to be up to date while a loop runs, if anything does."""
        found = (
            (d, pairs)
            for d, pairs in self.inside(loop)
            if not self.is_relaxed(d) and (d.first.reduction in reductions or d.second.reduction in reductions)
        )
        return next(found, None)

    def in_order(self, source: Block, sink: Block, relation: isl.Map) -> isl.Map | None:
        """The pairs of a relation between two statements' instances in which the source runs first."""
        pairs, parts = Pairs.of(source, sink, relation), []
        for loop in self.shared(source, sink):
            parts.append(pairs.where(loop.variable, "<").relation)
            pairs = pairs.where(loop.variable, "=")
        parts += [pairs.relation] * self.comes_before(source, sink)
        if not parts or (found := union(parts)).is_empty():
            return None
        for side, block in ((_IN, source), (_OUT, sink)):
            found = found.project_out(side, block.statement.depth, len(block.variables) - block.statement.depth)
            found = found.set_tuple_name(side, block.statement.name)
        return found
