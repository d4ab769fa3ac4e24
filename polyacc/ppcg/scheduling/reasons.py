"""Say, in the user's own names, why a loop cannot run in parallel."""

from collections.abc import Sequence

from ...scop.affine import loop_index
from ...scop.dependences import Dependence
from ...scop.model import Scop
from .reorder_policy import ReorderPolicy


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
            f"each iteration needs the value of {name} that the one before it left (line {earlier}). "
            "That can be shared out only in a loop that carries nothing but sums, products, minima, maxima and the like"
        )
    write = found.first if found.first.writes else found.second
    if not write.relation.is_single_valued() and not write.digits:
        return (
            f"line {write.effect.line} writes {name} at a position that cannot be predicted, "
            "so two iterations may meet there. Looping over the positions that are written would avoid that"
        )
    there = "" if earlier == later else f" (line {earlier})"
    if found.first.writes and not found.second.writes:
        reads = f"line {later} reads elements of {name} that an earlier iteration wrote{there}"
        if any(loop_index(found.level).value in subscript.free for subscript in write.effect.subscripts):
            return f"{reads}. If the old values were meant, write to a second array"
        return f"{reads}. Each step goes on from the one before, so only the work within a step can be shared out"
    if found.first.writes:
        return f"line {later} writes elements of {name} that an earlier iteration wrote too{there}"
    return (
        f"line {later} overwrites elements of {name} that an earlier iteration reads{there}. "
        "Writing to a second array would avoid that"
    )
