"""Which loops of a nest a GPU has to go through in order. It is a guess for the cost model, made without scheduling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...ppcg.scheduling.splitting import split_at_pivots
from ...scop.dependences import Dependence, dependences
from ...scop.model import Scop, Statement


@dataclass(frozen=True)
class CriticalPath:
    """The depths of a statement's sequential loops."""

    launching: Sequence[int]
    """Each iteration of these launches kernels."""
    diagonal: Sequence[int] = ()
    """Within those, these become a wavefront, whose steps are the sum of their lengths and not the product."""
    in_thread: Sequence[int] = ()


def critical_path(scop: Scop, nest: Sequence[Statement], statement: Statement, policy: ReorderPolicy) -> CriticalPath:
    binding = [each for each in dependences(scop, nest) if not policy.commutes(each)]
    ordered = [k for k in range(statement.depth) if not policy.is_parallel(statement, nest, binding, k)]
    outer = [k for position, k in enumerate(ordered) if position == k]
    inner = range(len(outer), min(each.shared_loops(statement) for each in nest)) if outer else ()
    if any(all(_stays_within(each, k) for each in binding) for k in inner):  # that loop will go outermost
        return CriticalPath((), (), ordered)
    for first in range(len(outer) - 1):
        band = [each for each in binding if each.level >= first and each.source.shared_loops(statement) > first]
        if all(_can_be_skewed(each, len(outer)) for each in band):
            return CriticalPath(outer[:first], outer[first:], ordered[len(outer) :])
        if split_at_pivots([statement], [each for each in band if each.source is each.sink is statement], first + 1):
            return CriticalPath(outer[: first + 1])
    launching = outer[: statement.depth - 1]
    return CriticalPath(launching, (), ordered[len(launching) :])


def _stays_within(dependence: Dependence, depth: int) -> bool:
    """Whether both its ends have the same index in that loop."""
    distances = dependence.distances(range(depth, depth + 1))
    return bool(distances.dim_min_val(0).is_zero() and distances.dim_max_val(0).is_zero())


def _can_be_skewed(dependence: Dependence, loops: int) -> bool:
    """Whether it never reaches far back along any of the outermost `loops`."""
    if min(dependence.source.depth, dependence.sink.depth) < loops:
        return True
    distances = dependence.distances(range(loops))
    return not any(distances.dim_min_val(k).is_neginfty() for k in range(loops))
