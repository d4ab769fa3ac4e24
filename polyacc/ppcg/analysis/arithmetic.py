"""How long a GPU takes over a statement's floating-point arithmetic."""

from ...abi.chip import Chip
from ...scop.effects import operands
from ...scop.expr import Expr, postorder
from ...scop.functions import LIBM
from ...scop.model import Statement
from ...scop.work import float_operations

_DIVISION, _FUNCTION = 8, 25
"""The instructions of a division or a square root, and of a function of libdevice, on their usual paths."""
_CONVERSIONS = ("fpext", "fptrunc")
"""They use the units for float64."""


def arithmetic_seconds(statement: Statement, chip: Chip) -> float:
    """For one instance, when there are enough to fill the chip."""
    singles, doubles = instructions(statement)
    return (singles + doubles * chip.double_ratio) / chip.instruction_rate


def instructions(statement: Statement) -> tuple[int, int]:
    """Those of one instance in float32, and in float64."""
    conversions = sum(node.op in _CONVERSIONS and bool(node.free) for node in postorder(operands(statement.body)))
    operations = float_operations(statement)
    singles, doubles = (sum(_instructions(e) for e in operations if e.type == type) for type in ("float", "double"))
    return singles, doubles + conversions


def _instructions(operation: Expr) -> int:
    if operation.op == "call" and operation.value in LIBM:
        return _FUNCTION
    return _DIVISION if operation.op == "fdiv" or operation.value == "sqrt" else 1
