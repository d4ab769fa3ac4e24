"""The exception that numba raises where the model has a trap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..scop.effects import Effect, Trap, operands
from ..scop.expr import Expr, const, postorder
from .errors import DistributionError
from .kernels import Raised

_MESSAGES = {
    "fdiv": "division by zero",
    **dict.fromkeys(("floordiv", "sdiv", "udiv"), "integer division by zero"),
    **dict.fromkeys(("floormod", "srem", "urem"), "integer modulo by zero"),
}


class Failures:
    """A trap has only a line and a condition, so its exception is inferred from the source of that line."""

    def __init__(
        self, function: str, raises: Mapping[int, Any], divisions: Mapping[int, str], effects: Sequence[Effect]
    ) -> None:
        self._function, self._raised, self._divisions = function, raises, divisions
        self._uses = {node.args[1]: node.op for node in postorder(operands(effects)) if node.op in _MESSAGES}

    def at(self, trap: Trap) -> Raised:
        divisor = _tested_for_zero(trap.guard[-1]) if trap.guard else None
        divides = trap.line in self._divisions
        if trap.line in self._raised and not (divisor and divides):
            return Raised(*self._raised[trap.line])
        if divisor in self._uses and (self._uses[divisor] != "fdiv" or not divides):
            return Raised(ZeroDivisionError, (_MESSAGES[self._uses[divisor]],))
        if divisor and divides:
            return Raised(ZeroDivisionError, (self._divisions[trap.line],))
        if trap.guard and _is_range_test(trap.guard[-1]):
            return Raised(IndexError, ("index is out of bounds",))
        message = f"`{self._function}` fails in line {trap.line}: shapes do not match, or a value is out of range"
        return Raised(DistributionError, (message,))


def _tested_for_zero(test: Expr) -> Expr | None:
    is_test = test.op in ("eq", "foeq") and test.args[1] is const(0, test.args[1].type)
    return test.args[0] if is_test else None


def _is_range_test(test: Expr) -> bool:
    """Whether it is `i < 0 or i >= extent`, as under `boundscheck`."""
    return test.op == "or" and {side.op for side in test.args} == {"slt", "sge"}
