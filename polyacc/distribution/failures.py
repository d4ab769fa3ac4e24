"""The exception that numba raises where the model has a trap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numba.core import ir, types

from ..jit.frontend.lowering.blocks import raising_blocks
from ..scop.effects import Effect, Trap, operands
from ..scop.expr import Expr, const, postorder
from .errors import DistributionError
from .kernels import Raised

_MESSAGES = {
    "fdiv": "division by zero",
    **dict.fromkeys(("floordiv", "sdiv", "udiv"), "integer division by zero"),
    **dict.fromkeys(("floormod", "srem", "urem"), "integer modulo by zero"),
}
_DIVIDING = ("truediv", "floordiv", "mod", "itruediv", "ifloordiv", "imod")


class Failures:
    """A trap has only a line and a condition, so this goes by what the source has in that line."""

    def __init__(self, function: str, blocks: dict[int, Any], typemap: Any, effects: Sequence[Effect]) -> None:
        self._function = function
        self._raised: dict[int, Raised] = dict(reversed(list(_raises(blocks, typemap, set()))))
        self._divisions = dict(reversed(list(_divisions(blocks, typemap))))
        self._uses = {node.args[1]: node.op for node in postorder(operands(effects)) if node.op in _MESSAGES}

    def at(self, trap: Trap) -> Raised:
        divisor = _tested_for_zero(trap.guard[-1]) if trap.guard else None
        divides = trap.line in self._divisions
        if trap.line in self._raised and not (divisor and divides):
            return self._raised[trap.line]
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


def _divisions(blocks: dict[int, Any], typemap: Any) -> Iterator[tuple[int, str]]:
    """The lines that divide, each with numba's message for a divisor that is no integer."""
    for each in (each for block in blocks.values() for each in block.find_insts(ir.Assign)):
        name = getattr(each.value.fn, "__name__", "") if getattr(each.value, "op", "").endswith("binop") else ""
        if name in _DIVIDING:
            is_complex = isinstance(typemap[each.target.name], types.Complex)
            yield (
                each.loc.line,
                "modulo by zero" if name.endswith("mod") else "complex " * is_complex + "division by zero",
            )


def _raises(blocks: dict[int, Any], typemap: Any, seen: set[Any]) -> Iterator[tuple[int, Raised]]:
    """The lines that lead to a `raise`: by their test, or in a helper that they call."""
    raising = raising_blocks(blocks)
    for label in sorted(blocks.keys() - raising):
        end = blocks[label].terminator
        for call in blocks[label].find_exprs("call"):
            yield from ((call.loc.line, raised) for raised in _in_helper(typemap[call.func.name], seen))
        for target in (target for target in end.get_targets() if target in raising):
            while further := blocks[target].terminator.get_targets():
                target = further[0]
            yield end.loc.line, _exception(blocks[target].terminator)


def _in_helper(callee: Any, seen: set[Any]) -> Iterator[Raised]:
    if isinstance(callee, types.Dispatcher) and callee not in seen:
        for compiled in callee.dispatcher.overloads.values():
            ours = (compiled.metadata or {}).get("polyacc")
            if hasattr(code := ours.code if ours else compiled.type_annotation, "blocks"):
                yield from (raised for _, raised in _raises(code.blocks, code.typemap, seen | {callee}))


def _exception(statement: Any) -> Raised:
    """Arguments that are computed at run time are left out."""
    args = tuple(arg for arg in statement.exc_args or () if not isinstance(arg, ir.Var))
    return Raised(statement.exc_class or RuntimeError, args)
