"""Say, in the user's own names, why a loop cannot run in parallel."""

from collections.abc import Sequence

from ...scop.affine import Affine, loop_index
from ...scop.dependences import Dependence
from ...scop.effects import Load, While, walk
from ...scop.expr import postorder
from ...scop.model import Access, Scop, Statement
from ...scop.names import DataName
from .reorder_policy import ReorderPolicy

_PROMISE = "If no two do, promise that with `parallel=True` and a `prange` that has no `break` or `raise`"


def recurrence(name: str) -> str:
    """For a running value that no reduction or scan can compute."""
    return (
        f"each iteration needs the value of {name} that the one before it left, which can be shared out only for sums, "
        "products, minima, maxima, `a * y + b` and resets. If there are several independent series, a loop over them "
        "around this one runs in parallel"
    )


def why_sequential(scop: Scop, carried: Sequence[Dependence], policy: ReorderPolicy) -> str:
    """The most telling of the dependences that a loop carries, and what would help."""
    found = min(carried, key=lambda d: (d.commutes, not d.first.writes, d.second.writes))
    array = scop.arrays[found.first.array]
    name = f"`{array.name}`" if array.name else "a scalar"
    earlier, later = found.first.effect.line, found.second.effect.line
    if found.commutes:
        assert found.second.reduction  # the store of a scalar has the last line of its loop, which would mislead
        adds = f"{f'line {found.second.reduction.updates[0].line}' if array.extents else 'it'} accumulates into {name}"
        if not policy.commutes(found):
            return f"`exact=True` keeps the order in which {adds}. Without it, the order is free"
        if not found.second.writes:
            return f"{adds}, which is done in order here"
    if not array.extents:
        return recurrence(name)
    ends = (found.source, found.first), (found.sink, found.second)
    for statement, access in sorted(ends, key=lambda end: not end[1].writes):
        if not access.digits and (unknown := _unknown_place(scop, statement, access, found.level)):
            return unknown
    there = "" if earlier == later else f" (line {earlier})"
    if found.first.writes and not found.second.writes:
        reads = f"line {later} reads elements of {name} that an earlier iteration wrote{there}"
        if any(loop_index(found.level).value in subscript.free for subscript in found.first.effect.subscripts):
            return f"{reads}. If the old values were meant, write to a second array"
        return f"{reads}. Each step goes on from the one before, so only the work within a step can be shared out"
    if found.first.writes:
        return (
            f"line {later} writes elements of {name} that an earlier iteration wrote too{there}. "
            "If those are only scratch space, make the array inside the loop"
        )
    return (
        f"line {later} overwrites elements of {name} that an earlier iteration reads{there}. "
        "Writing to a second array would avoid that"
    )


def _unknown_place(scop: Scop, statement: Statement, access: Access, level: int) -> str | None:
    """If the dependence is only assumed, because the model cannot tell which element a subscript picks, why not."""
    affine = Affine(parameters=scop.parameters)
    effects = [each.effect for each in statement.accesses_to(access.array) if each.writes == access.writes]
    unknown = ((effect, each) for effect in effects for each in effect.subscripts if not affine.value(each))
    if not (found := next(unknown, None)):
        return None
    (effect, subscript), body = found, list(walk(statement.body))
    remedy = "" if statement.loops[level].is_promised else _PROMISE
    if any(isinstance(each, Load) and each.result.value in subscript.free for each in body):
        place = "a position that comes from the data"
    elif subscript.varies_with(DataName) and (loop := next((e for e in body if isinstance(e, While)), None)):
        place = f"positions that only the loop in line {loop.line} finds out"
    elif any(node.op == "trunc" and node.free for node in postorder([subscript])):
        place = "a subscript that is narrowed to fewer than 64 bits and could wrap round"
        remedy = "Leave the subscript an `int64`, with no cast and no entry in `locals=`"
    else:
        place = "a subscript that is not linear in the variables of the loops"
    use = f"line {effect.line} {'writes' if access.writes else 'reads'} `{scop.arrays[access.array].name}`"
    return f"{use} at {place}, so two iterations may meet there" + (f". {remedy}" if remedy else "")
