"""How long a GPU takes over a statement's floating-point arithmetic."""

from ...abi.chip import Chip
from ...scop.effects import operands
from ...scop.expr import postorder
from ...scop.model import Statement
from ...scop.work import Prices, float_operations

_INSTRUCTIONS = Prices(plain=1, division=8, function=25)
"""Those of libdevice, on their usual paths."""
_CONVERSIONS = ("fpext", "fptrunc")
"""They use the units for float64."""


def arithmetic_seconds(statement: Statement, chip: Chip) -> float:
    """For one instance, when there are enough to fill the chip."""
    singles, doubles = instructions(statement)
    return (singles + doubles * chip.double_ratio) / chip.instruction_rate


def instructions(statement: Statement) -> tuple[float, float]:
    """Those of one instance in float32, and in float64."""
    conversions = sum(node.op in _CONVERSIONS and bool(node.free) for node in postorder(operands(statement.body)))
    operations = float_operations(statement)
    singles, doubles = (sum(_INSTRUCTIONS.of(e) for e in operations if e.type == type) for type in ("float", "double"))
    return singles, doubles + conversions
