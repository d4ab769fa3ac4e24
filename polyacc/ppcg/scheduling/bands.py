"""Permutable bands: coordinates for a nest in which no dependence points backwards, so that it can be tiled.

    for i: for j: A[i, j] = f(A[i - 1, j + 1], A[i, j - 1])   ->   the band (i, i + j)

A tile then needs only tiles that are nowhere ahead of it, and those on one diagonal are independent.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import islpy as isl
import numpy as np

from ...scop.affine import outputs
from ...scop.dependences import Dependence, among, union
from ...scop.model import Statement
from ...scop.names import SourceIndex
from .schedule import Parallel, Placed, Schedule, Sequential, kernels, loops_of, mapped, members_in, statements_in

Row = tuple[int, ...]

_MOST_LOOPS = 4
_SLOPES = {2: range(-2, 9), 3: range(-1, 7), 4: range(5)}
"""The coefficients that are tried, by the rank of the band."""
_MOST_CANDIDATES = 12


@dataclass(frozen=True, eq=False)
class Band:
    statements: tuple[Statement, ...]
    depth: int
    """The band's loops are those that follow this many host loops."""
    rows: tuple[Row, ...]
    """Each coordinate, as coefficients of the loops' indices. The inverse has whole coefficients too."""
    kept: tuple[Dependence, ...]
    """The dependences that these loops carry, except those of relaxed reductions."""
    relaxed_from: int

    @property
    def rank(self) -> int:
        return len(self.rows)

    @property
    def loops(self) -> range:
        return range(self.depth, self.depth + self.rank)

    @cached_property
    def inverse(self) -> tuple[Row, ...]:
        """Each loop's index, as coefficients of the coordinates."""
        return tuple(map(tuple, np.linalg.inv(self.rows).round().astype(int).tolist()))

    @property
    def has_parallel_planes(self) -> bool:
        """Whether one coordinate carries all the dependences by itself, so that there is no need for diagonals."""
        distances = union(dependence.distances(self.loops) for dependence in self.kept)
        return any(_where(distances, row, "= 0").is_empty() for row in self.rows)

    def is_forward(self, dependence: Dependence) -> bool:
        """Whether no coordinate decreases along it."""
        distances = dependence.distances(self.loops)
        return all(_where(distances, row, "< 0").is_empty() for row in self.rows)

    def coordinates(self, names: Sequence[str] = ()) -> list[str]:
        """As isl's text. By default the indices have the names of the source's."""
        return [as_text(row, names or [f"i{k}" for k in self.loops]) for row in self.rows]


def as_text(row: Row, names: Sequence[str]) -> str:
    return " + ".join(f"{slope}*{name}" for slope, name in zip(row, names, strict=True))


def is_skewed(loop: Sequential, depth: int) -> bool:
    """Whether the host loop at `depth` runs over diagonals or blocks, and not over a loop of the source."""
    deepest = max(members_in([loop]), key=lambda m: m.statement.depth)
    time, statement = outputs(deepest.time, depth, depth + 1), deepest.statement
    return not any(time.is_subset(loops_of(statement, [k])) for k in range(statement.depth))


def find_band(schedule: Schedule, loop: Sequential, depth: int = 0) -> Band | None:
    """The deepest band, of two loops or more, that all the statements of the host loop at `depth` share."""
    for member in members_in([loop]):
        statement, outer = member.statement, outputs(member.time, 0, depth)
        if statement.depth <= depth or not outer.is_subset(loops_of(statement, range(depth))):
            return None
    statements = tuple(statements_in([loop]))
    start = min(kernel.relaxed_from for kernel, _ in kernels([loop]))
    found = among(schedule.dependences, statements, depth)
    binding = [d for d in found if d.breaks_ties or not schedule.policy.relaxes(d, start)]
    shared = min(statements[0].shared_loops(statement) for statement in statements)
    for rank in range(min(shared - depth, _MOST_LOOPS), 1, -1):
        kept = tuple(d for d in binding if d.level < depth + rank)
        if kept and (rows := _rows(union(d.distances(range(depth, depth + rank)) for d in kept), rank)):
            return Band(statements, depth, rows, kept, start)
    return None


def along_diagonals(nest: Sequence[Statement], binding: Sequence[Dependence], depth: int) -> Sequential | None:
    """Skew a perfect nest of two loops, with the statements of an iteration together. isl would take them apart."""
    loops, carried = range(depth, depth + 2), [each for each in binding if each.is_carried]
    if not carried or any(not each.depth == each.shared_loops(nest[0]) == loops.stop for each in nest):
        return None
    if not (rows := _rows(union(each.distances(loops) for each in carried), 2)):
        return None
    outer, (first, second) = SourceIndex.first(depth), (as_text(row, [f"i{k}" for k in loops]) for row in rows)
    members = (Placed(each, mapped(each, [*outer, f"{first} + {second}"]), mapped(each, [first])) for each in nest)
    return Sequential((Parallel(tuple(members), depth),))


def _rows(distances: isl.Set, rank: int) -> tuple[Row, ...] | None:
    """The coordinates along which the distances are shortest, among those along which none is negative."""
    seen = [_sample(part.to_set()) for part in distances.get_basic_sets()]
    rows = [row for row in itertools.product(_SLOPES[rank], repeat=rank) if any(row)]
    rows.sort(key=lambda row: (sum(_dot(row, each) for each in seen), sum(map(abs, row))))
    valid: list[Row] = []
    for row in (row for row in rows if all(_dot(row, each) >= 0 for each in seen)):
        backwards = _where(distances, row, "< 0")
        if not backwards.is_empty():
            seen.append(_sample(backwards))  # which rules out most of the others without asking isl
        elif np.gcd.reduce(row) == 1 and np.linalg.matrix_rank([*valid, row]) > min(len(valid), rank - 1):
            valid.append(row)
            if basis := next(filter(_is_unimodular, itertools.combinations(valid, rank)), None):
                return tuple(sorted(basis, key=lambda row: [abs(slope) for slope in reversed(row)]))
            if len(valid) == _MOST_CANDIDATES:
                break
    return None


def _where(distances: isl.Set, row: Row, condition: str) -> isl.Set:
    names = [f"i{k}" for k in range(len(row))]
    return distances.intersect(isl.Set(f"{{ [{', '.join(names)}] : {as_text(row, names)} {condition} }}"))


def _is_unimodular(rows: Sequence[Row]) -> bool:
    return bool(round(abs(np.linalg.det(rows))) == 1)


def _dot(row: Row, distance: Row) -> int:
    return int(sum(map(operator.mul, row, distance)))


def _sample(points: isl.Set) -> Row:
    point, kind = points.sample_point(), isl.dim_type.set
    return tuple(point.get_coordinate_val(kind, k).to_python() for k in range(points.dim(kind)))
