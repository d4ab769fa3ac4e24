"""The code that one thread runs for a part of a tree: its loops, caches and reductions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import islpy as isl

from ..ppcg.analysis.loop_bounds import Scanner, project
from ..ppcg.mapping.accumulators import atomically
from ..ppcg.mapping.geometry import count_of, unflatten
from ..ppcg.mapping.storage import MOST_ON_STACK, row_major
from ..ppcg.mapping.workspace import Workspace
from ..ppcg.plan.nodes import Hint, If, Kernel, Let, Loop, Step, load, over_box, store, unrolled, when
from ..scop.effects import Effect, Load, Store, map_accesses
from ..scop.expr import ONE, TRUE, ZERO, Expr, all_of, const, differs, dot, index, postorder
from ..scop.model import arrays_of
from ..scop.partials import in_cell_type
from ..scop.reductions import Reduction, without
from .caches import Box, box_of, cached_box, element, uses
from .checks import Checked
from .tree import Block, Cache, For, Node, blocks, decodable, fixed_range, known_in, loops, most_values, points, walk


@dataclass(frozen=True, eq=False)
class View:
    """A memory that stands in for a box of an array."""

    box: Box
    memory: str
    writes: bool
    is_whole: bool = False
    """Whether the array lives nowhere else."""

    def takes(self, access: Load | Store) -> bool:
        if self.is_whole:
            return access.array == self.box.array
        return self.box.covers(access) and not access.in_bounds and (self.writes or isinstance(access, Load))

    def offset(self, offsets: Sequence[Expr]) -> tuple[Expr]:
        return (dot(offsets, row_major([const(length) for length in self.box.shape])),)

    def cell(self, subscripts: tuple[Expr, ...]) -> tuple[Expr]:
        """Where an element of the array lies in the memory."""
        return self.offset(self.box.offsets(subscripts))


@dataclass(frozen=True)
class Place:
    scanner: Scanner
    uniform: Scanner
    """What all the threads of the block have in common."""
    settled: frozenset[str] = frozenset()
    """The axes that a loop around is bound to, or along which only the first comes here."""
    views: tuple[View, ...] = ()
    sums: Mapping[Reduction, tuple[str, Expr]] = field(default_factory=dict)
    """The memory and the offset that take a reduction's contributions in place of its cell."""
    is_versioned: bool = False

    def at(self, scanner: Scanner) -> Place:
        return replace(self, scanner=scanner)


class Writer:
    """What the kernels of all targets have in common."""

    def __init__(self, checked: Checked, nodes: Sequence[Node], host: Scanner, space: Workspace) -> None:
        self.checked, self.nodes, self.host, self.space = checked, nodes, host, space
        space.leave_out(box.array for boxes in self._private.values() for box in boxes)

    def kernel(self, line: int) -> Kernel:
        raise NotImplementedError

    def vectorised(self, loop: For, place: Place) -> list[Step]:
        raise NotImplementedError

    def sequence(self, nodes: Sequence[Node], place: Place, loop: For | None = None) -> list[Step]:
        return [step for node in nodes for step in self.node(node, place)]

    def node(self, node: Node, place: Place) -> list[Step]:
        if isinstance(node, Block):
            lets, place = self.decoded(node, place)
            return [*lets, *when(place.scanner.guard([node.points])[0], self._statement(node, place))]
        return self.accumulating(node, place, lambda inside: self.loop(node, inside))

    def loop(self, loop: For, place: Place) -> list[Step]:
        if loop.mode == "vectorize":
            return self.vectorised(loop, place)
        if loop.mode == "unroll":
            return self.versioned(loop, place, lambda inside: self.unrolled(loop, inside))
        bounds, inside = place.scanner.range(loop.variable, points(loop))
        return bounds.loop(self.body(loop, place.at(inside)))

    def unrolled(self, loop: For, place: Place) -> list[Step]:
        """Every copy is there, and what is in them checks whether it has work."""
        name, scanner = index(loop.variable), place.scanner
        if values := fixed_range(loop, scanner.names):
            body = self.body(loop, place.at(scanner.within(name, values.start, values.stop)))
            return [Loop(name, const(values.start), const(values.stop), body, hint="unroll")]
        bounds, turn = scanner.range(loop.variable, points(loop))[0], self.space.index()
        body = (Let(name, bounds.start + turn), *self.body(loop, place.at(scanner.knowing(name))))
        return when(bounds.guard, [unrolled(turn, most_values(points(loop), loop.variable, scanner.names) or 0, body)])

    def versioned(self, loop: For, place: Place, build: Callable[[Place], list[Step]]) -> list[Step]:
        """Unrolled loops twice: without checks for where all their iterations run, and with them for the edges."""
        if place.is_versioned:
            return build(place)
        place, scanner = replace(place, is_versioned=True), place.scanner
        full = self._where_full(loop, scanner.names).intersect(scanner.context).coalesce()
        if full.is_empty() or full.n_basic_set() > 1:
            return build(place)
        if (condition := scanner.from_isl.condition(full.gist_params(scanner.context))) is TRUE:
            return build(place)
        return [If(condition, tuple(build(place.at(scanner.knowing(given=full)))), tuple(build(place)))]

    def _where_full(self, loop: For, known: frozenset[str]) -> isl.Set:
        full = self.host.affine.where("")
        for block, path in ((node, path) for node, path in walk([loop]) if isinstance(node, Block)):
            ranges = {
                each.variable: values
                for k, each in enumerate(path)
                if each.mode in ("unroll", "vectorize")
                and (values := fixed_range(each, known | {outer.variable for outer in path[:k]}))
            }
            names = known | {each.variable for each in path}
            box = " and ".join(f"{values.start} <= {name} < {values.stop}" for name, values in ranges.items())
            wanted = project(block.points, names - set(ranges)).intersect(self.host.affine.where(box))
            missing = project(wanted.subtract(project(block.points, names)), known)
            full = full.intersect(project(block.points, known).subtract(missing))
        return full

    def decoded(self, node: Node, place: Place) -> tuple[list[Step], Place]:
        own, common = (decodable(node, scanner.names) for scanner in (place.scanner, place.uniform))
        scanner, uniform = place.scanner.knowing(*map(index, own)), place.uniform.knowing(*map(index, common))
        lets: list[Step] = [Let(index(name), value) for name, value in own.items()]
        return lets, replace(place, scanner=scanner, uniform=uniform)

    def body(self, loop: For, place: Place) -> tuple[Step, ...]:
        """One iteration, at a place where the loop's variable has its value."""
        lets, place = self.decoded(loop, place)
        own = (View(box, self.space.stack(box.type, box.size), True, True) for box in self._private.get(loop, ()))
        place = replace(place, views=(*place.views, *own))
        views = [self._view(loop, cache) for cache in loop.caches]
        before, after = (self.copies(loop, views, place, inward) for inward in (True, False))
        inside = self.sequence(loop.body, replace(place, views=(*place.views, *views)), loop)
        return (*lets, *before, *inside, *after)

    @cached_property
    def _private(self) -> dict[For, list[Box]]:
        """The temporaries that fit on a thread's stack, by the innermost loop that they do not outlive."""
        checked, found = self.checked, dict[For, list[Box]]()
        arrays = arrays_of(block.statement for block in blocks(*self.nodes))
        for array in (array for array in arrays if checked.tree.scop.arrays[array].temporary):
            users = [b for b in checked.blocks.values() if b.statement.accesses_to(array)]
            pairs = [pairs for dependence, pairs in checked.pairs.items() if dependence.first.array == array]
            around = checked.shared(users[0], users[-1])
            lived = list(itertools.takewhile(lambda k: not any(p.where(k.variable, "!=") for p in pairs), around))  # noqa: B023
            if not lived or any(loop.is_spread for loop in loops(*lived[-1].body)):
                continue
            if any(cache.array == array for loop in lived for cache in loop.caches):
                continue
            box = box_of(checked.tree, uses(lived[-1], array), known_in(lived))
            if box and box.size <= MOST_ON_STACK:
                found.setdefault(lived[-1], []).append(box)
        return found

    def is_shared(self, cache: Cache) -> bool:
        """Whether one copy serves all the threads of a block."""
        return False

    def _view(self, loop: For, cache: Cache) -> View:
        box = cached_box(self.checked, loop, cache, self.is_shared(cache))
        allocate = self.space.shared if self.is_shared(cache) else self.space.stack
        return View(box, allocate(box.type, box.size), cache.writes)

    def copies(self, loop: For, views: Sequence[View], place: Place, inward: bool) -> list[Step]:
        """Fill the caches at the start of an iteration, or flush them at its end."""
        return [step for view in views for step in self._copy_alone(view, place, inward)]

    def _copy_alone(self, view: View, place: Place, inward: bool) -> list[Step]:
        offsets = [self.space.index() for _ in view.box.shape]
        hint: Hint = "unroll" if view.box.size <= MOST_ON_STACK else ""
        steps = self.copy_one(view, offsets, place.scanner, place.views, inward)
        return over_box(offsets, view.box.shape, steps, hint) if steps else []

    def copy_one(
        self, view: View, offsets: Sequence[Expr], scanner: Scanner, outer: Sequence[View], inward: bool
    ) -> list[Step]:
        """Move an element of the box, if it is one that has to move."""
        box, value = view.box, self.space.var(view.box.type)
        if not (sets := box.needed if inward else box.changed):
            return []
        subscripts = tuple(origin + offset for origin, offset in zip(box.origin, offsets, strict=True))
        for axis, (origin, length) in enumerate(zip(box.origin, box.shape, strict=True)):
            # isl would need several pieces or a new parameter for a choice.
            is_simple = all(node.op != "select" for node in postorder([origin]))
            name = element(axis)
            scanner = scanner.within(name, origin, origin + length) if is_simple else scanner.knowing(name)
        behind = next((each for each in reversed(outer) if each.box.array == box.array), None)
        far = (behind.memory, behind.cell(subscripts)) if behind else (box.array, subscripts)
        source, target = (far, (view.memory, view.offset(offsets)))[:: 1 if inward else -1]
        moves: list[Step] = [Load((), 0, *source, value), Store((), 0, *target, value)]
        return [*(Let(element(k), s) for k, s in enumerate(subscripts)), *when(scanner.guard(sets)[0], moves)]

    def _redirected(self, effects: Iterable[Effect], place: Place) -> tuple[Effect, ...]:
        def redirect(access: Load | Store) -> Iterator[Effect]:
            view = next((view for view in reversed(place.views) if view.takes(access)), None)
            yield replace(access, array=view.memory, subscripts=view.cell(access.subscripts)) if view else access

        return map_accesses(effects, redirect)

    def reductions(self, node: Node) -> dict[Reduction, Reduction]:
        """Each reduction, and the same in terms of the tree's variables."""
        return {original: moved for block in blocks(node) for original, moved in block.reductions.items()}

    def _statement(self, block: Block, place: Place) -> list[Step]:
        apart = {r: moved for r, moved in self.reductions(block).items() if r in place.sums or r in self.checked.atomic}
        body = without(block.code.body, list(apart.values())) if apart else block.code.body
        contributions = (self.contribute(reduction, moved.updates[0], place) for reduction, moved in apart.items())
        return [*self._redirected(body, place), *itertools.chain.from_iterable(contributions)]

    def contribute(self, reduction: Reduction, update: Store, place: Place) -> list[Step]:
        if reduction in place.sums:
            memory, offset = place.sums[reduction]
            update = replace(update, array=memory, subscripts=(offset,))
        elif reduction in self.checked.atomic:
            return atomically(replace(reduction, updates=(update,)))
        old = self.space.var(update.value.type)
        fetch = Load((), update.line, update.array, update.subscripts, old)
        change = replace(update, guard=(), value=in_cell_type(reduction).finish(old, [update.value])[0])
        return when(all_of(update.guard), self._redirected([fetch, change], place))

    def accumulating(self, loop: For, place: Place, build: Callable[[Place], list[Step]]) -> list[Step]:
        """A thread sums its contributions to a cell of all threads by itself, and makes one atomic update."""
        wanted = (r for r in self.reductions(loop) if r in self.checked.atomic and r not in place.sums)
        own = [reduction for reduction in wanted if self.checked.may_accumulate(loop, [reduction])]
        return self.summing(loop, own, place, build)

    def summing(
        self,
        loop: For,
        reductions: Sequence[Reduction],
        place: Place,
        build: Callable[[Place], list[Step]],
        slot: Expr = ZERO,
        slots: int = 1,
    ) -> list[Step]:
        """What `build` makes, with `slots` partial results for each of `reductions`, which have one cell in it."""
        before: list[Step] = []
        after: list[Step] = []
        sums = dict(place.sums)
        for reduction in reductions:
            update, partial = self.reductions(loop)[reduction].updates[0], in_cell_type(reduction)
            memory, (empty,) = self.space.stack(partial.type, slots), partial.identity
            parts = [self.space.var(partial.type) for _ in range(slots)]
            sums[reduction] = memory, slot
            before += (store(memory, k, empty) for k in range(slots))
            after += (load(memory, k, part) for k, part in enumerate(parts))
            (result,) = reduce(partial.combine, ([part] for part in parts))
            # Without contributions, the cell may not even exist.
            after += self.contribute(reduction, replace(update, guard=(differs(result, empty),), value=result), place)
        return [*before, *build(replace(place, sums=sums)), *after]


class Spread:
    """Parallel loops that lie directly inside one another, as one range for threads to share."""

    def __init__(self, writer: Writer, root: For, joins: Callable[[For], bool]) -> None:
        self._writer, self.loops = writer, [root]
        while len((last := self.loops[-1]).body) == 1 and not last.caches:
            if not isinstance(inner := last.body[0], For) or not joins(inner):
                break
            self.loops.append(inner)
        self._ranges = [writer.host.range(loop.variable, points(root)) for loop in reversed(self.loops)]
        self.count = count_of(bounds for bounds, _ in self._ranges)

    def steps(self, place: Place, start: Expr, stop: Expr, step: Expr = ONE) -> list[Step]:
        """Some of the points of the box around the loops, of which the innermost runs fastest."""
        writer, scanner = self._writer, place.scanner
        for bounds, inside in self._ranges:
            scanner = scanner.knowing(bounds.index, given=inside.context)

        def build(summing: Place) -> list[Step]:
            flat, inside = writer.space.index(), replace(summing, scanner=scanner, uniform=scanner)
            body = (*unflatten(flat, [bounds for bounds, _ in self._ranges]), *writer.body(self.loops[-1], inside))
            return [Loop(flat, start, stop, body, step, "" if step is ONE else "rolled")]

        return writer.accumulating(self.loops[0], place, build)
