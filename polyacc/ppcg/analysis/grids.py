"""The normal form of a stencil's statements, in which each access to a grid is at a fixed offset from one cell.

    u[0, (i + 1) % n]   ->   u0[i + 1], on a ring of n cells
    u[max(i - 1, 0)]    ->   u[i - 1] if i > 0 else u[i]

Only time tiles see this form. They have each grid in shared memory, and take care of the rings as they load it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import islpy as isl

from ...scop.affine import Affine, as_parameters, dimensions, loop_index, outputs
from ...scop.dependences import union
from ...scop.effects import Effect, Load, Store, map_accesses, rewrite
from ...scop.expr import TRUE, Expr, Substitution, conjuncts, postorder, select, var
from ...scop.from_isl import one_axis
from ...scop.model import Access, Scop, Statement, accesses_to
from ...scop.names import SourceIndex
from ...scop.statements import with_body
from ..scheduling.declining import check, named

Offset = tuple[int, ...]

FARTHEST = 8
"""Cells that an access reaches around the end of a ring."""
SHORTEST_RING = 4 * FARTHEST
"""Then a step forwards cannot be taken for a step backwards around the end."""
_MOST_CASES = 9
"""The offsets of one access: at the corners and edges of a plane, and inside."""
_SET = isl.dim_type.set


@dataclass(frozen=True)
class Grid:
    """An array, or the plane of one in which some subscripts are constant, such as the real parts."""

    array: str
    fixed: tuple[Expr | None, ...]

    def element(self, cell: Sequence[Expr]) -> tuple[str, tuple[Expr, ...]]:
        moving = iter(cell)
        return self.array, tuple(each or next(moving) for each in self.fixed)


class Grids:
    """Of the statements in a time loop. Raises `Declined`."""

    def __init__(self, scop: Scop, statements: Sequence[Statement]) -> None:
        self.scop, self._affine = scop, Affine(parameters=scop.parameters, closed=True)
        self.grids: dict[str, Grid] = {}
        self.touched: dict[str, list[isl.Set]] = {}
        """For each grid, the cells of each access."""
        self.holds = TRUE
        """Whether the form is right for the sizes of a call."""
        written = dict.fromkeys(store.array for statement in statements for store in statement.stores)
        names = [name for name in written if not _is_record(accesses_to(statements, name))]
        check(names, "no step reads what the step before has written")
        axes = {name: _moving_axes(scop, name, accesses_to(statements, name)) for name in names}
        self.rank = max(map(len, axes.values()))
        check(self.rank <= 2, f"a tile of {self.rank} axes would be mostly margin")
        self._axes = {name: self._widened(name, moving) for name, moving in axes.items()}
        self.periods: list[dict[Expr, None]] = [{} for _ in range(self.rank)]
        """For each axis, the lengths at which accesses wrap around."""
        self.statements = [self._at_offsets(self._on_grids(each)) for each in statements]

    def edges(self, statement: Statement) -> dict[int, Expr]:
        """The axes along which its cell is always the same, each with that subscript. A ring has only one length."""
        anchor = anchor_of(statement, self.grids)
        assert anchor
        one_length = [Substitution(dict.fromkeys(each, next(iter(each), TRUE))) for each in self.periods]
        return {k: one_length[k](each) for k, each in enumerate(self._cell(anchor.effect)) if not each.free}

    def _widened(self, name: str, moving: list[int]) -> list[int]:
        """An array of the stencil's rank may be used along one edge only."""
        array = self.scop.arrays[name]
        axes = list(range(array.scope, array.scope + self.rank)) if len(array.extents) == self.rank else moving
        check(
            len(axes) == self.rank > 0 and array.scope <= 1,
            f"each step changes {named(self.scop, [name])}, which has fewer axes than the grid. "
            "To record a value, give each step an element of its own, and add those up after the loop",
        )
        check(
            array.contiguous_axis >= axes[-1],
            f"{named(self.scop, [name])} is in Fortran order. Pass its transpose, and exchange the subscripts",
        )
        return axes

    def _on_grids(self, statement: Statement) -> Statement:
        """With an array for each plane, and with choices in place of remainders, which makes the subscripts affine."""
        is_plain = all(isinstance(effect, Load | Store) and not effect.in_bounds for effect in statement.body)
        check(
            is_plain,
            f"line {statement.line} has a `while`, or can raise. "
            "`error_model='numpy'` leaves out the check of a division",
        )

        def moved(access: Load | Store) -> list[Load | Store]:
            if access.array not in self._axes:
                return [access]
            name, scope, axes = self._grid_of(access), self.scop.arrays[access.array].scope, self._axes[access.array]
            cell = (self._without_remainders(statement, access.subscripts[axis]) for axis in axes)
            return [replace(access, array=name, subscripts=(*access.subscripts[:scope], *cell))]

        body = map_accesses(statement.body, moved)
        return with_body(self.scop, statement, body)

    def _grid_of(self, access: Load | Store) -> str:
        array, axes = self.scop.arrays[access.array], self._axes[access.array]
        fixed = tuple(None if k in axes else each for k, each in enumerate(access.subscripts) if k >= array.scope)
        name = "_plane".join([access.array, *(str(each.value).replace("-", "m") for each in fixed if each)])
        self.grids[name] = Grid(access.array, fixed)
        plane = replace(array, extents=tuple(array.extents[axis - array.scope] for axis in axes))
        self.scop = replace(self.scop, arrays={**self.scop.arrays, name: plane})
        return name

    def _without_remainders(self, statement: Statement, subscript: Expr) -> Expr:
        for node in postorder([subscript]):
            if node.op == "floormod" and not node.args[1].free and all(map(self._affine.value, node.args)):
                value, period = node.args
                far = self._affine.constraints([(value < period * -1) | (value >= period * 2)])
                wrong = self._affine.set(statement.depth, far, statement.name).intersect(statement.domain)
                self.holds &= ~self.scop.from_isl.condition(wrong)
                wrapped = select(value < 0, value + period, select(value < period, value, value - period))
                return self._without_remainders(statement, Substitution({node: wrapped})(subscript))
        return subscript

    def _cell(self, access: Load | Store) -> tuple[Expr, ...]:
        return access.subscripts[-self.rank :]

    def _cells(self, access: Access) -> isl.Map:
        scope = self.scop.arrays[access.array].scope
        return outputs(access.relation.reset_tuple_id(isl.dim_type.out), scope, scope + self.rank)

    def _at_offsets(self, statement: Statement) -> Statement:
        found = [access for access in statement.accesses if access.array in self.grids]
        anchor = check(
            anchor_of(statement, self.grids), f"line {statement.line} uses no grid. Give it a loop of its own"
        )
        for access in found:
            self.touched.setdefault(access.array, []).append(self._cells(access).range())
        values: dict[Expr, Expr] = {}
        cases = {each.effect: self._cases(anchor, each) for each in found if not each.writes}

        def unwrapped(load: Load | Store) -> Iterator[Effect]:
            if not isinstance(load, Load) or not cases.get(load):
                yield load
                return
            results = [var(f"{load.result}.case{k}", load.result.type) for k in range(len(cases[load]))]
            for result, (offset, where) in zip(results, cases[load], strict=True):
                cell = (each + shift for each, shift in zip(self._cell(anchor.effect), offset, strict=True))
                subscripts = (*load.subscripts[: -self.rank], *cell)
                yield replace(load, subscripts=subscripts, result=result, guard=conjuncts(*load.guard, where))
            arms = zip((where for _, where in cases[load][1:]), results[1:], strict=True)
            values[load.result] = reduce(lambda rest, arm: select(arm[0], arm[1], rest), arms, results[0])

        body = map_accesses(statement.body, unwrapped)
        return with_body(self.scop, statement, rewrite(body, Substitution(values))) if values else statement

    def _cases(self, anchor: Access, read: Access) -> list[tuple[Offset, Expr]]:
        """Each offset of a load, with the condition for it. Empty if that is one, and it does not wrap around."""
        origin = self._cells(anchor)
        cells = self._cells(read).align_params(origin.get_space())
        distances = origin.align_params(cells.get_space()).neg().sum(cells)
        is_fixed = distances.range().project_out_all_params().is_singleton()
        if is_fixed and _is_near(distances.range()):
            return []
        for axis in (k for k in range(self.rank) if not _is_near(one_axis(distances.range(), k))):
            distances = check(
                self._around_a_ring(distances, axis, self._lengths(origin, read, axis))
                or (distances if is_fixed else None),
                f"line {read.effect.line} reads {named(self.scop, [read.array])} at no fixed distance from the cell "
                "that it writes",
            )
        points: list[isl.Point] = []
        distances.range().project_out_all_params().foreach_point(points.append)
        check(len(points) <= _MOST_CASES, f"line {read.effect.line} chooses among more than {_MOST_CASES} neighbours")
        offsets = {tuple(p.get_coordinate_val(_SET, k).to_python() for k in range(self.rank)): p for p in points}
        places = {offset: distances.intersect_range(isl.Set.from_point(p)).domain() for offset, p in offsets.items()}
        whole = distances.domain()
        return [(offset, self._condition(places[offset].gist(whole))) for offset in sorted(offsets)]

    def _condition(self, instances: isl.Set) -> Expr:
        return self.scop.from_isl.condition(as_parameters(instances, SourceIndex.first(instances.dim(_SET))))

    def _lengths(self, origin: isl.Map, read: Access, axis: int) -> Iterator[Expr]:
        """Those that a ring may have: what the subscript adds or takes away, and the ends of the loop and the grids."""
        nodes = postorder([self._cell(read.effect)[axis]], lambda node: bool(node.free))
        sums = (node for node in nodes if node.op in ("add", "sub") and node.free and not node.args[1].free)
        yield from (node.args[1] for node in sums if node.args[1].op != "const")
        yield self.scop.from_isl.bounds(origin.range(), axis)[1] + 1
        yield from (self.scop.arrays[name].extents[axis] for name in (read.array, *self.grids))

    def _around_a_ring(self, distances: isl.Map, axis: int, lengths: Iterable[Expr]) -> isl.Map | None:
        """The distances modulo the first of the lengths that makes them all short."""
        for length in (each for each in lengths if self._affine.value(each)):
            identity, offset = list(map(loop_index, range(self.rank))), loop_index(axis)
            turns = (
                self._affine.map("", self.rank, "", [*identity[:axis], each, *identity[axis + 1 :]], near)
                for each in (offset, offset + length, offset - length)
                if (near := self._affine.constraints([each >= -FARTHEST, each <= FARTHEST]))
            )
            large = distances.intersect_params(self._affine.satisfying(length >= SHORTEST_RING))
            reduced = large.apply_range(union(turns))
            if not large.is_empty() and large.domain().is_subset(reduced.domain()):
                self.periods[axis][length] = None
                return reduced
        return None


def anchor_of(statement: Statement, grids: Collection[str]) -> Access | None:
    """The access to the cell that an instance belongs to: the one that it writes, or else the one that it probes."""
    found = [access for access in statement.accesses if access.array in grids]
    return min(found, key=lambda access: not access.writes, default=None)


def _is_near(distances: isl.Set) -> bool:
    names = [f"i{k}" for k in range(distances.dim(_SET))]
    bounds = " and ".join(f"-{SHORTEST_RING} < {name} < {SHORTEST_RING}" for name in names)
    return bool(distances.is_subset(isl.Set(f"{{ [{dimensions(len(names))}] : {bounds} }}")))


def _is_record(found: Sequence[Access]) -> bool:
    """Whether the loop only stores to the array, and in each step to other elements, as a probe does."""
    if not all(access.writes and access.exact for access in found):
        return False
    is_apart = all(a.relation.range().is_disjoint(b.relation.range()) for k, a in enumerate(found) for b in found[:k])
    return is_apart and all(access.relation.is_injective() for access in found)


def _moving_axes(scop: Scop, name: str, found: Sequence[Access]) -> list[int]:
    array = scop.arrays[name]
    axes = range(array.scope, array.scope + len(array.extents))
    return [axis for axis in axes if any(access.effect.subscripts[axis].op != "const" for access in found)]
