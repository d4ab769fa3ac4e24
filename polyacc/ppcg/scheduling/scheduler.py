"""Choose a schedule for a SCoP.

Each nest is scheduled on its own and neighbours are fused afterwards, so the time grows with the
number of nests and not with its square. A time loop is kept as it is, for the same reason.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import islpy as isl

from ...abi.settings import Config, Settings
from ...scop.dependences import Dependence, among, components, dependences, nests
from ...scop.model import Scop, Statement
from ...scop.names import SourceIndex
from ...scop.normal.coordinates import MOST_COORDINATES
from .affine_scheduler import schedule_with_isl
from .bands import along_diagonals
from .cutoffs import early_exit
from .idioms.recognition import candidate, cycles, idioms_in, recognise
from .reorder_policy import ReorderPolicy
from .schedule import Node, Parallel, Placed, Schedule, Sequential, kernels, loops_of, together, violated
from .splitting import split_at_pivots

FRUGAL = "temporaries"
"""A variant that drops this assumption keeps nests whole, so that a thread needs only one copy of each temporary."""
_MOST_FOR_ISL = 24
"""Statements in a nest. A larger one is only distributed."""


def schedule(scop: Scop, policy: ReorderPolicy, config: Config, keep_scratch_local: bool, use_isl: bool) -> Schedule:
    """Schedule each nest by the first of these that suits it: as written, index-set splitting, isl, distribution.

    With `keep_scratch_local`, a parallel loop is not distributed if that would expand its scratch arrays.
    """
    scheduler = _Scheduler(scop, policy, config.everywhere, keep_scratch_local, use_isl)
    nodes: list[Node] = []
    for nest in nests(scop.statements):
        found = dependences(scop, nest)
        scheduler.found += found
        nodes += scheduler.nest(nest, found, 0)
    return Schedule(scop, policy, config, (), ()).with_nodes(nodes, scheduler.found)


@dataclass
class _Scheduler:
    scop: Scop
    policy: ReorderPolicy
    settings: Settings
    keep_scratch_local: bool
    use_isl: bool
    found: list[Dependence] = field(default_factory=list)

    def nest(self, nest: list[Statement], found: list[Dependence], depth: int) -> list[Node]:
        """Schedule statements that share the loop at `depth`. The loops outside it run on the host."""
        if nest[0].depth == depth:
            return [Parallel(tuple(Placed.as_written(s, depth) for s in nest), depth)]
        binding = [d for d in found if not self.policy.relaxes(d, depth)]
        parallel = not any(d.level == depth for d in binding)
        if nest[0].loops[depth].until:
            return self._step_by_step(nest, found, depth)
        if parallel:
            if not any(d.is_carried for d in binding) and len({s.position[:-1] for s in nest}) == 1:
                return [self._kernel(nest, binding, depth, depth)]
            if self._must_stay_whole(nest, depth) or self._gathers_a_window(nest, depth) or _ranks_a_row(nest):
                return [self._kernel(nest, binding, depth, depth)]
            if _searches_pairs(nest, binding, depth):
                return [self._kernel(nest, binding, depth, depth)]
            if not depth and early_exit(self.scop, nest):  # the search of a row is then apart from that for the row
                return self._distribute(nest, binding, depth, depth)
        elif FRUGAL in self.scop.dropped and self._is_idiom(nest, found, depth):
            return [Parallel(tuple(Placed.as_written(s, depth) for s in nest), depth)]
        elif any(map(recognise, cycles(self.scop, self.policy, nest, found, depth))):
            return self._distribute(nest, binding, depth, depth)
        elif (
            self._is_time_loop(nest, found, binding, depth)
            or any(idioms_in(self.scop, self.policy, nest, found, depth))
            or (FRUGAL in self.scop.dropped and self._must_stay_whole(nest, depth))
        ):
            return self._step_by_step(nest, found, depth)
        elif self.settings.index_set_splitting and (split := self._split(nest, binding, depth)):
            return split
        for gist in (True, False) if self.use_isl and len(nest) <= _MOST_FOR_ISL else ():
            nodes = schedule_with_isl(nest, binding, depth, gist)
            if nodes and len(nest) > 1 and not (gist or parallel) and _is_serial(nodes):
                nodes = [skewed] if (skewed := along_diagonals(nest, binding, depth)) else nodes
            if nodes and not ((gist or parallel) and _has_lone_loops(nodes)) and _keeps(nodes, binding, found):
                return nodes
        return self._distribute(nest, binding, depth, depth)

    def _step_by_step(self, nest: list[Statement], found: list[Dependence], depth: int) -> list[Node]:
        """The loop runs on the host, and each part of its body is scheduled on its own."""
        parts = (self.nest(part, among(found, part, depth + 1), depth + 1) for part in nests(nest, depth + 1))
        return [Sequential(tuple(node for part in parts for node in part))]

    def _is_idiom(self, nest: Sequence[Statement], found: Sequence[Dependence], depth: int) -> bool:
        """Such a loop is scheduled as written, for `take_idioms` to find."""
        return recognise(candidate(self.scop, self.policy, nest, found, depth)) is not None

    def _must_stay_whole(self, nest: Sequence[Statement], depth: int) -> bool:
        arrays = (self.scop.arrays[access.array] for statement in nest for access in statement.accesses)
        frugal = FRUGAL in self.scop.dropped
        return any(array.scope > depth and (frugal or (array.extents and self.keep_scratch_local)) for array in arrays)

    def _gathers_a_window(self, nest: Sequence[Statement], depth: int) -> bool:
        """Whether each iteration collects some values in a scratch array, which is better done where they are used.

        Apart, a loop that slides with the outer ones would get a grid as large as its bounding box. And values that
        the data selects would go through memory for nothing, unless a deeper loop reads them many times.
        """
        deepest = max(statement.depth for statement in nest)
        for store in (store for statement in nest for store in statement.stores):
            array, subscripts = self.scop.arrays[store.array], store.effect.subscripts
            if array.scope > depth and array.extents:
                outer = {name for each in subscripts[: array.scope] for name in each.free}
                slides = any(each.free & outer and each.free - outer for each in subscripts[array.scope :])
                if slides or (not store.exact and deepest <= len(subscripts)):
                    return True
        return False

    def _is_time_loop(
        self, nest: list[Statement], found: list[Dependence], binding: list[Dependence], depth: int
    ) -> bool:
        """Whether the next loop inwards is parallel as written, and could not be moved outside this one."""
        deepest = max(statement.depth for statement in nest)
        heavy = [statement for statement in nest if statement.depth == deepest]
        cycle = next(c for c in components(nest, ((d.source, d.sink) for d in binding)) if heavy[0] in c)
        if deepest == depth + 1 or not all(self.policy.is_parallel(s, nest, found, depth + 1) for s in heavy):
            return False
        if not set(heavy) <= set(cycle):
            return False
        if all(any(d.level == depth + 1 for d in among(found, [statement])) for statement in heavy):
            return False  # only reductions: isl may find a better order
        inside = among(binding, cycle)
        return not any(_is_uncrossed(inner, inside) for inner in range(depth + 1, min(s.depth for s in cycle)))

    def _split(self, nest: list[Statement], binding: list[Dependence], depth: int) -> list[Node] | None:
        """Try index-set splitting, with or without this loop on the host."""
        if any(self.policy.is_parallel(nest[0], nest, binding, k) for k in range(depth, nest[0].depth)):
            return None
        for outer in (depth, depth + 1):
            if pieces := split_at_pivots(nest, binding, outer):
                found = among(dependences(self.scop, pieces), pieces, depth)
                kept = [d for d in found if not self.policy.relaxes(d, depth)]
                nodes = self._distribute(pieces, kept, depth, depth)
                freed = any(kernel.rank == nest[0].depth - outer for kernel, _ in kernels(nodes))
                if freed and _keeps(nodes, [], found):
                    self.found += found
                    return nodes
        return None

    def _distribute(self, nest: list[Statement], binding: list[Dependence], depth: int, start: int) -> list[Node]:
        """Allen and Kennedy's method: keep the loops as written, and split them between cycles of dependences."""
        nodes: list[Node] = []
        binding = among(binding, nest, depth)
        for cycle in components(nest, ((d.source, d.sink) for d in binding)):
            inside = among(binding, cycle)
            if not any(d.level == depth for d in inside):
                nodes.append(self._kernel(cycle, inside, depth, start))
                continue
            body = self._distribute(cycle, inside, depth + 1, start)
            if any(kernel.rank for kernel, _ in kernels(body)) and not self._is_idiom(cycle, self.found, depth):
                nodes.append(Sequential(tuple(body)))
            else:
                nodes.append(Parallel(tuple(Placed.as_written(s, depth) for s in cycle), start))
        return nodes

    def _kernel(self, nest: Sequence[Statement], binding: list[Dependence], depth: int, start: int) -> Parallel:
        """A kernel whose points are the shared loops that no dependence crosses."""
        shared = min(nest[0].shared_loops(statement) for statement in nest)
        parallel = [k for k in range(depth, shared) if _is_uncrossed(k, binding)]
        return Parallel(tuple(Placed.as_written(statement, depth, parallel) for statement in nest), start)


def _searches_pairs(nest: Sequence[Statement], binding: Sequence[Dependence], depth: int) -> bool:
    """Whether the next loop reduces what only a few iterations further in compute, such as a distance in space.

    Apart, these would take a cell of memory for each pair.
    """
    inner = [s.domain.project_out(isl.dim_type.set, 0, depth + 2) for s in nest if s.depth > depth + 2]
    spans = (each.project_out_all_params() for each in inner)
    are_few = (each.is_bounded() and each.count_val().to_python() <= MOST_COORDINATES for each in spans)
    return bool(inner) and any(d.level == depth + 1 and d.is_carried for d in binding) and all(are_few)


def _ranks_a_row(nest: Sequence[Statement]) -> bool:
    """Whether its heaviest part compares all the pairs of a row, as NumPy's functions do only for a short one.

    That is work enough for a team, and each of the light loops around it would cost a launch of its own.
    """
    deepest = max(statement.depth for statement in nest)
    updates = [(statement, each.updates[0]) for statement in nest for each in statement.reductions if each.op == "add"]
    if not all(each.varies_only_with(SourceIndex) for _, update in updates for each in update.subscripts):
        return False  # the histograms of long rows want the whole grid
    return any(
        statement.depth == deepest > 2
        and not any(loop.name for loop in statement.loops[-2:])
        and (update.value.op, update.value.type) == ("zext", "i32")
        for statement, update in updates
    )


def _keeps(nodes: Sequence[Node], binding: Sequence[Dependence], found: Sequence[Dependence]) -> bool:
    """Whether `nodes` keep the `binding` dependences, and launch each selection in the order of the source."""
    selections = [dependence for dependence in found if dependence.breaks_ties]
    return not any(violated(nodes, binding)) and all(each.same_launch for each in violated(nodes, selections))


def _is_uncrossed(depth: int, found: Sequence[Dependence]) -> bool:
    """Whether the index at `depth` is the same at both ends of every dependence."""
    return all(d.relation.is_subset(together(loops_of(d.source, [depth]), loops_of(d.sink, [depth]))) for d in found)


def _is_serial(nodes: Sequence[Node]) -> bool:
    return not any(kernel.rank for kernel, _ in kernels(nodes))


def _has_lone_loops(nodes: Sequence[Node]) -> bool:
    """Whether a kernel with a single point has loops, which the exact dependences or the source's order might free."""
    return any(not k.rank and s.depth > k.depth for k, _ in kernels(nodes) for s in k.statements)
