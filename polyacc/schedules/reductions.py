"""The steps that take a reduction apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from ..errors import ScheduleError
from ..ppcg.analysis.loop_bounds import along, project
from ..scop.affine import as_parameters, loop_index
from ..scop.dependences import Dependence
from ..scop.effects import Effect, Load, Store, accesses
from ..scop.expr import Expr, Substitution, index, var
from ..scop.model import Access, Array, Loop, Statement
from ..scop.partials import in_cell_type
from ..scop.reductions import Reduction, without
from .names import block_names, claim, find_block, find_loop, listed, loop_names, stem, unused
from .nesting import Nesting, init_nest
from .tree import Block, For, Node, Tree, blocks, nested, renamed, replaced
from .witness import witness

_IN = isl.dim_type.in_


def _over(points: isl.Set, variables: Sequence[str]) -> isl.Set:
    return along(project(points, variables), *variables).coalesce()


def _renamed(node: Node, suffix: str, taken: set[str]) -> Node:
    """A nest of copied loops, with names of their own."""
    return renamed(node, lambda loop: claim(stem(loop.name) + suffix, taken))


def decompose_reduction(tree: Tree, block: str, at: str) -> Tree:
    """for j: for k: C[j] (from 0) += f(k)   ->   for j_init: C[j_init] = 0; for j: for k: C[j] += f(k)"""
    owner, loop = find_block(tree, block), find_loop(tree, at)
    path = tree.path(owner)
    if not owner.inits:
        raise ScheduleError(
            f"`{owner.name}` carries no initialisation. That would be an assignment to its cell just before its loop"
        )
    if loop not in path:
        raise ScheduleError(
            f"`{loop.name}` is not around `{owner.name}`, whose loops are {listed(k.name for k in path)}"
        )
    around, inside = path[: path.index(loop)], path[path.index(loop) :]
    for outer in around:
        if any(outer.variable not in init.counters for init in owner.inits):
            raise ScheduleError(
                f"`{loop.name}` is inside `{outer.name}`, over which `{owner.name}` accumulates, so each iteration of "
                f"that would start afresh. Decompose at `{outer.name}` or further out"
            )
    taken = loop_names(tree)
    freed = [_renamed(init_nest(tree, init, around, inside), "_init", taken) for init in owner.inits]
    return tree.replaced(loop, *freed, *replaced([loop], owner, [replace(owner, inits=())]))


def rfactor(tree: Tree, loop: str, block: str | None = None) -> Tree:
    """Give each iteration of a loop a partial result of its own, and combine them afterwards.

    for ko: for ki: s += f(ko, ki)   ->   for ko: for ki: s_rf[ko] (from 0) += f(ko, ki); for ko_1: s += s_rf[ko_1]
    """
    factor, nesting = find_loop(tree, loop), Nesting(tree)
    owner = find_block(tree, block) if block else _only_reduction(factor)
    path = tree.path(owner)
    if factor not in path:
        raise ScheduleError(f"`{factor.name}` is not around `{owner.name}`")
    reductions = _factored(nesting, owner, factor)
    spatial = _counters_of(owner, [s for each in reductions for s in owner.reductions[each].updates[0].subscripts])
    depth = _outermost(nesting, owner, reductions, spatial, path.index(factor))
    kept = {each.variable for k, each in enumerate(path) if k < depth or each.variable in spatial or each is factor}
    if any(each.variable not in init.counters for each in path[:depth] for init in owner.inits):
        raise ScheduleError(f"the initialisation of `{owner.name}` is in the way. Use `decompose_reduction` first")

    factoring = _Factoring(tree, owner, reductions, [each.variable for each in path if each.variable in kept])
    partial, total = factoring.partial(), factoring.total()
    copies = [For(each.name, each.variable, each.line, ()) for each in path[depth:] if each.variable in kept]
    copies.sort(key=lambda each: each.variable == factor.variable)
    combining = _renamed(nested(copies, [total]), "", loop_names(tree))
    tree = tree.replaced(path[depth], *replaced([path[depth]], owner, [partial]), combining)
    tree = replace(tree, scop=replace(tree.scop, arrays={**tree.scop.arrays, **factoring.arrays}))
    inherited = (factoring.inherited(dependence, partial.statement) for dependence in tree.dependences)
    added = _new_dependences(Nesting(tree), [partial.inits[0].statement, partial.statement, total.statement], factoring)
    return replace(tree, dependences=(*filter(None, inherited), *added))


def _only_reduction(loop: For) -> Block:
    found = [b for b in blocks(loop) if any(len(reduction.replaces) > 1 for reduction in b.statement.reductions)]
    if not found:
        raise ScheduleError(f"there is no reduction in `{loop.name}`")
    if len(found) > 1:
        raise ScheduleError(f"`{loop.name}` holds the reductions {listed(b.name for b in found)}. Choose with `block`")
    return found[0]


def _counters_of(block: Block, values: Sequence[Expr]) -> set[str]:
    """The variables that `values` depend on, also by way of flattened loops."""
    names = {name for value in values for name in value.free}
    for each in block.flattened:
        if names & {each.outer, each.inner}:
            names |= block.value(each.flat).free
    return names


def _factored(nesting: Nesting, block: Block, loop: For) -> list[Reduction]:
    """The block's reductions that run along a loop."""
    found = []
    for reduction, moved in block.reductions.items():
        update, name = moved.updates[0], nesting.tree.array_name(moved.updates[0].array)
        if len(reduction.replaces) < 2 or loop.variable in _counters_of(block, update.subscripts):
            continue
        if update.in_bounds or not all(map(nesting.tree.affine.value, update.subscripts)):
            raise ScheduleError(f"which element of `{name}` line {update.line} updates cannot be predicted")
        if not nesting.may_reorder(reduction):
            own = (d for d in nesting.pairs if d.first.reduction is d.second.reduction is reduction)
            why = next(
                (witness(nesting.tree, d, nesting.pairs[d]) for d in own), f"line {update.line} updates `{name}`"
            )
            raise ScheduleError(f"{why}. Partial results would swap or regroup such pairs")
        found.append(reduction)
    if not found:
        raise ScheduleError(f"`{block.name}` does not accumulate over `{loop.name}`")
    return found


def _outermost(nesting: Nesting, block: Block, reductions: list[Reduction], spatial: set[str], deepest: int) -> int:
    """The depth of the outermost loop of the reduction, after which the partial results can be combined."""
    path = nesting.paths[nesting.blocks[block.statement]]
    for depth in (depth for depth in range(deepest + 1) if path[depth].variable not in spatial):
        if not (intrusion := nesting.intrusion(path[depth], reductions)):
            return depth
    assert intrusion
    raise ScheduleError(f"{witness(nesting.tree, *intrusion)}. With partial results, these two would swap")


class _Factoring:
    """The statements that take the place of a reduction. Their dimensions are variables of its block."""

    def __init__(self, tree: Tree, block: Block, reductions: list[Reduction], kept: list[str]) -> None:
        self._tree, self._block, self._reductions, self._kept = tree, block, reductions, kept
        self._name = unused(f"{block.name}_rf", block_names(tree))
        self._key = f"rf{len(tree.scop.arrays)}"
        self._numbers = itertools.count()
        self._partials = {reduction: f"_{self._key}_{k}" for k, reduction in enumerate(reductions)}
        self.arrays = {
            array: Array(self._name + f"_{k}" * bool(k), reduction.updates[0].value.type, scope=len(kept))
            for k, (reduction, array) in enumerate(self._partials.items())
        }
        known = set(kept)
        for each in reversed(block.flattened):
            known |= {each.outer, each.inner} if block.value(each.flat).free <= known else set()
        self._outer = tuple(name for name in block.variables if block.value(name).free <= known)
        """All the variables that follow from those that are kept."""

    def _in_terms_of(self, variables: Sequence[str]) -> Substitution:
        return Substitution({index(name): loop_index(k) for k, name in enumerate(variables)})

    def _cell(self, variables: Sequence[str]) -> tuple[Expr, ...]:
        return tuple(loop_index(variables.index(name)) for name in self._kept)

    def _block_of(self, name: str, variables: tuple[str, ...], points: isl.Set, statement: Statement) -> Block:
        values = {variable: value for variable, value in self._block.values.items() if variable in variables}
        flattened = tuple(each for each in self._block.flattened if each.outer in variables)
        return Block(name, statement, variables, _over(points, variables), values, flattened)

    def _statement(
        self, role: str, variables: tuple[str, ...], points: isl.Set, body: Sequence[Effect], found: Sequence[Reduction]
    ) -> Statement:
        """It has the accesses of `body` that are new, all of which are affine."""
        old, name, affine = self._block.statement, f"S{self._key}{role}", self._tree.affine
        domain = _over(points, variables).set_tuple_name(name)
        roles = {effect: reduction for reduction in found for effect in reduction.replaces}
        made = []
        for effect in (each for each in accesses(body) if role != "partial" or each.array in self.arrays):
            guard = affine.constraints(effect.guard)
            relation = affine.map(name, len(variables), effect.array, effect.subscripts, guard).intersect_domain(domain)
            made.append(Access(effect, relation, not effect.guard, roles.get(effect)))
        shown = tuple(Loop(self._tree.labels[v], old.line * (v in self._block.counters)) for v in variables)
        return Statement(name, old.line, shown, old.position, domain, tuple(body), tuple(made), tuple(found))

    def _update(self, reduction: Reduction, store: Store) -> Reduction:
        """`cell = op(cell, value)` for the cell and the value of `store`."""
        old = var(f"old.{self._key}.{next(self._numbers)}", store.value.type)
        load = Load(store.guard, store.line, store.array, store.subscripts, old)
        (new,) = in_cell_type(reduction).finish(old, [store.value])
        return Reduction(reduction.op, (store,), (load, replace(store, value=new)))

    def partial(self) -> Block:
        block, old, variables = self._block, self._block.statement, self._block.variables
        found = [
            self._update(r, replace(r.updates[0], array=array, subscripts=self._cell(variables)))
            for r, array in self._partials.items()
        ]
        loads = {(each.result, each.guard): each for each in old.body if isinstance(each, Load)}
        rest = [
            loads.get((each.result, each.guard), each) if isinstance(each, Load) else each
            for each in without(old.body, self._reductions)
        ]
        others = [reduction for reduction in old.reductions if reduction not in self._reductions]
        body = [*rest, *(effect for reduction in found for effect in reduction.replaces)]
        statement = self._statement("partial", variables, block.points, body, [*others, *found])
        remaining = [access for access in old.accesses if access.reduction not in self._reductions]
        carried = (
            replace(access, effect=effect, relation=self._retargeted(access.relation, _IN, statement), digits=None)
            for effect in accesses(rest)
            for access in remaining
            if access.effect is effect or getattr(access.effect, "result", 0) is getattr(effect, "result", 1)
        )
        statement = replace(statement, accesses=(*carried, *statement.accesses))
        zeroing = [
            Store((), old.line, array, self._cell(self._outer), in_cell_type(r).identity[0])
            for r, array in self._partials.items()
        ]
        first = self._statement("init", self._outer, block.points, zeroing, [])
        init = self._block_of(f"{self._name}_init", self._outer, block.points, first)
        return replace(block, name=self._name, statement=statement, inits=(init,))

    def total(self) -> Block:
        block, body, found = self._block, [], []
        for reduction, array in self._partials.items():
            update = block.reductions[reduction].updates[0]
            load = Load((), update.line, array, self._cell(self._outer), var(f"part.{array}", update.value.type))
            cell = tuple(map(self._in_terms_of(self._outer), update.subscripts))
            found.append(self._update(reduction, Store((), update.line, update.array, cell, load.result)))
            body += [load, *found[-1].replaces]
        updates = (a for a in block.statement.accesses if a.reduction in self._reductions and a.writes)
        first, *others = (block.widened(access.relation, _IN).domain() for access in updates)
        if not all(map(first.is_equal, others)):
            raise ScheduleError(f"the reductions of `{block.name}` run under different conditions")
        points = as_parameters(first, block.variables)
        statement = self._statement("total", self._outer, points, body, found)
        return replace(self._block_of(block.name, self._outer, points, statement), inits=block.inits)

    def _retargeted(self, relation: isl.Map, side: isl.dim_type, partial: Statement) -> isl.Map:
        return self._block.widened(relation, side).set_tuple_name(side, partial.name)

    def inherited(self, dependence: Dependence, partial: Statement) -> Dependence | None:
        """The dependences of what else the statement does go to the one that makes the partial results."""
        if dependence.first.reduction in self._reductions or dependence.second.reduction in self._reductions:
            return None
        if dependence.source is self._block.statement:
            relation = self._retargeted(dependence.relation, _IN, partial)
            dependence = replace(dependence, source=partial, relation=relation)
        if dependence.sink is self._block.statement:
            relation = self._retargeted(dependence.relation, isl.dim_type.out, partial)
            dependence = replace(dependence, sink=partial, relation=relation)
        return dependence


def _new_dependences(nesting: Nesting, made: list[Statement], factoring: _Factoring) -> Iterator[Dependence]:
    """Those on the partial results and those of the statement that combines them, in the order of the tree."""
    for source, sink in ((a, b) for a in nesting.blocks for b in nesting.blocks if a in made or b in made):
        for first, second in ((a, b) for a in source.accesses for b in sink.accesses if a.array == b.array):
            if (first.writes or second.writes) and (first.array in factoring.arrays or made[-1] in (source, sink)):
                conflicts = first.relation.apply_range(second.relation.reverse())
                if (relation := nesting.in_order(nesting.blocks[source], nesting.blocks[sink], conflicts)) is not None:
                    yield Dependence(source, sink, first, second, 0, relation)
