"""The tree of the loops as they were written."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..ppcg.analysis.linear import Linear
from ..scop.dependences import dependences, nests
from ..scop.effects import Load, Store, accesses
from ..scop.expr import index
from ..scop.model import Scop, Statement
from .names import claim
from .tree import Block, For, Node, Tree, blocks, fixed_ends, loops, map_blocks, points, renamed


def as_written(scop: Scop, exact: bool) -> Tree:
    labels: dict[str, str] = {}

    def build(statements: Sequence[Statement], variables: tuple[str, ...]) -> Iterator[Node]:
        for nest in nests(statements, depth := len(variables)):
            if nest[0].depth == depth:
                yield from (Block("", s, variables, s.domain.reset_tuple_id(), {}) for s in nest)
                continue
            loop, variable = nest[0].loops[depth], f"q{len(labels)}"
            labels[variable] = loop.name or f"ax{depth}"
            yield For("", variable, loop.line, _with_inits(build(nest, (*variables, variable))))

    body = _with_inits(build(scop.statements, ()))
    names = _told_apart(labels)
    body = tuple(renamed(node, lambda loop: names[loop.variable]) for node in _name_blocks(scop, body))
    backwards = frozenset(loop.variable for loop in loops(*body) if _runs_downwards(loop))
    return Tree(scop, exact, body, tuple(dependences(scop, scop.statements)), labels, backwards)


def _with_inits(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Hand the assignments just before each loop to the reductions in it that go on from them."""
    result: list[Node] = []
    for node in nodes:
        while isinstance(node, For) and result and isinstance(init := result[-1], Block):
            owners = [block for block in blocks(node) if _initialises(init, block)]
            if not owners:
                break
            result.pop()
            carrying = {owners[0]: replace(owners[0], inits=(init, *owners[0].inits))}
            (node,) = map_blocks([node], lambda block: carrying.get(block, block))  # noqa: B023
        result.append(node)
    return tuple(result)


def _initialises(init: Block, block: Block) -> bool:
    reductions = (r for r in block.statement.reductions if isinstance(r.replaces[0], Load))
    cells = {(update.array, update.subscripts) for reduction in reductions for update in reduction.updates}
    stored = {(each.array, each.subscripts) for each in accesses(init.statement.body) if isinstance(each, Store)}
    return bool(stored) and stored <= cells


def _name_blocks(scop: Scop, body: Sequence[Node]) -> tuple[Node, ...]:
    taken: set[str] = set()

    def spelled(store: Load | Store) -> str:
        array = scop.arrays[store.array]
        return dict(array.written_as).get(store.line) or array.name or store.array

    def named(block: Block) -> Block:
        stores = (access.effect for access in block.statement.stores)
        name = claim(next(map(spelled, stores), "check"), taken)
        inits = (replace(init, name=claim(f"{name}_init", taken)) for init in block.inits)
        return replace(block, name=name, inits=tuple(inits))

    return map_blocks(body, named)


def _told_apart(labels: dict[str, str]) -> dict[str, str]:
    counts = Counter(labels.values())
    numbers = {label: itertools.count() for label in counts}
    return {name: f"{label}.{next(numbers[label])}" if counts[label] > 1 else label for name, label in labels.items()}


def _runs_downwards(loop: For) -> bool:
    """The model counts such a loop upwards, through the negatives of its values. This decides only how it is shown."""
    subscripts = (s for block in blocks(loop) for access in accesses(block.code.body) for s in access.subscripts)
    is_negated = any((Linear.of(subscript).slope(index(loop.variable)) or 0) < 0 for subscript in subscripts)
    return is_negated and (greatest := fixed_ends(points(loop), loop.variable)[1]) is not None and greatest <= 0
