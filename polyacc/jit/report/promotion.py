"""Find float32 arrays whose arithmetic is in float64, which numba's type rules bring about silently."""

from __future__ import annotations

from collections.abc import Iterator

from ...abi.chip import Chip
from ...scop.effects import Load, accesses
from ...scop.expr import FLOATS, Expr, float_value, postorder
from ...scop.model import Scop, Statement
from ...scop.work import float_operations


def promotions(scop: Scop, chip: Chip) -> Iterator[tuple[int, str]]:
    """A note for each line of a loop that has this."""
    kinds = {array.type for array in scop.arrays.values() if array.buffer and array.type in FLOATS}
    for statement in (each for each in scop.statements if each.depth and "double" not in kinds):
        if not kinds and all(node.op != "widen" for node in postorder(float_operations(statement))):
            continue
        if causes := ", ".join(dict.fromkeys(_causes(scop, statement))):
            yield (
                statement.line,
                f"float32 {'arrays' if kinds else 'values'}, float64 arithmetic, because of {causes}. This GPU does "
                f"that at 1/{chip.double_ratio} of the speed. If float32 is precise enough, wrap each in "
                "`np.float32(...)`.",
            )


def _causes(scop: Scop, statement: Statement) -> Iterator[str]:
    """The values that are float64 of themselves."""
    loaded = {each.result: scop.arrays[each.array].name for each in accesses(statement.body) if isinstance(each, Load)}
    operations = [each for each in float_operations(statement) if each.type == "double"]
    for node in postorder(operations, _passes_on):
        if node.type != "double":
            continue
        if node.op == "const":
            yield f"the constant {float_value(node):g}"
        elif node.op in ("sitofp", "uitofp"):
            yield "an integer"
        elif name := str(node.value) if node.op == "input" else loaded.get(node):
            yield f"`{name}`"


def _passes_on(node: Expr) -> bool:
    return node.type == "double" and node.op != "fpext"
