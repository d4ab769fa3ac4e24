"""Say, in the user's own names, why a loop cannot run in parallel."""

from collections.abc import Sequence

from ...scop.affine import Affine, loop_index
from ...scop.dependences import Dependence
from ...scop.effects import Load, Store, While, walk
from ...scop.expr import postorder
from ...scop.model import Scop, Statement
from ...scop.names import DataName
from .reorder_policy import ReorderPolicy

INDEPENDENT_SERIES = "If there are several independent series, a loop over them around this one runs in parallel"
"""The remedy for a recurrence that no scan can compute."""
_PROMISE = "If no two do, write `prange`, with `parallel=True`"


def why_sequential(scop: Scop, carried: Sequence[Dependence], policy: ReorderPolicy) -> str:
    """The most telling of the dependences that a loop carries, and what would help."""
    found = min(carried, key=lambda d: (d.commutes, not d.first.writes, d.second.writes))
    array = scop.arrays[found.first.array]
    name = f"`{array.name}`" if array.name else "a scalar"
    earlier, later = found.first.effect.line, found.second.effect.line
    if found.commutes:
        later = found.sink.line
    if found.commutes and not policy.commutes(found):
        return (
            f"`exact=True` keeps the order in which line {later} accumulates into {name}. Without it, the order is free"
        )
    if found.commutes and not found.second.writes:
        return f"line {later} accumulates into {name}, which is done in order here"
    if not array.extents:
        return (
            f"each iteration needs the value of {name} that the one before it left (line {earlier}), and the loop "
            f"carries more than sums, products, minima, maxima and the like. {INDEPENDENT_SERIES}"
        )
    ends = (found.source, found.first), (found.sink, found.second)
    for statement, access in sorted(ends, key=lambda end: not end[1].writes):
        if not access.digits and (unknown := _unknown_place(scop, statement, access.array, access.writes, name)):
            return unknown
    there = "" if earlier == later else f" (line {earlier})"
    if found.first.writes and not found.second.writes:
        reads = f"line {later} reads elements of {name} that an earlier iteration wrote{there}"
        if any(loop_index(found.level).value in subscript.free for subscript in found.first.effect.subscripts):
            return f"{reads}. If the old values were meant, write to a second array"
        return f"{reads}. Each step goes on from the one before, so only the work within a step can be shared out"
    if found.first.writes:
        return f"line {later} writes elements of {name} that an earlier iteration wrote too{there}"
    return (
        f"line {later} overwrites elements of {name} that an earlier iteration reads{there}. "
        "Writing to a second array would avoid that"
    )


def _unknown_place(scop: Scop, statement: Statement, array: str, writes: bool, name: str) -> str | None:
    """If the dependence is only assumed, because the model cannot tell which element a subscript picks, why not."""
    affine = Affine(parameters=scop.parameters)
    effects = [each.effect for each in statement.accesses_to(array) if each.writes == writes]
    unknown = ((effect, each) for effect in effects for each in effect.subscripts if not affine.value(each))
    if not (found := next(unknown, None)):
        return None
    effect, subscript = found
    use = f"line {effect.line} {'writes' if isinstance(effect, Store) else 'reads'} {name}"
    meet = "so two iterations may meet there"
    if any(isinstance(each, Load) and each.result.value in subscript.free for each in walk(statement.body)):
        return f"{use} at a position that comes from the data, {meet}. {_PROMISE}"
    if subscript.varies_with(DataName) and (
        loops := [each for each in walk(statement.body) if isinstance(each, While)]
    ):
        return f"{use} in a range that only the loop in line {loops[0].line} finds out, {meet}. {_PROMISE}"
    if any(node.op == "trunc" and node.free for node in postorder([subscript])):
        return (
            f"{use} at a subscript that is narrowed to fewer than 64 bits and could wrap round, {meet}. "
            "Leave the subscript an `int64`, with no cast and no entry in `locals=`"
        )
    return f"{use} at a subscript that is not linear in the loops' variables, {meet}. {_PROMISE}"
