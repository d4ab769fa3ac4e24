"""Which exception each line of a typed function can raise."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from numba.core import ir, types

from .lowering.blocks import assignments, op_of, raising_blocks
from .lowering.scalars import Code

_Raised: TypeAlias = tuple[type[Exception], tuple[Any, ...]]
_DIVIDING = ("truediv", "floordiv", "mod", "itruediv", "ifloordiv", "imod")


def divisions(code: Code) -> dict[int, str]:
    """The lines that divide, each with numba's message for a floating-point divisor of zero."""
    found: dict[int, str] = {}
    for each in assignments(code.blocks):
        name = getattr(each.value.fn, "__name__", "") if op_of(each) in ("binop", "inplace_binop") else ""
        if name in _DIVIDING:
            division = "complex division" if isinstance(code.typemap[each.target.name], types.Complex) else "division"
            found.setdefault(each.loc.line, "modulo by zero" if name.endswith("mod") else f"{division} by zero")
    return found


def raises(code: Code) -> dict[int, _Raised]:
    """The lines that lead to a `raise`, by their test or in a helper that they call, each with the first such."""
    return dict(reversed(list(_raises(code, set()))))


def _raises(code: Code, seen: set[Any]) -> Iterator[tuple[int, _Raised]]:
    blocks, raising = code.blocks, raising_blocks(code.blocks)
    for label in sorted(blocks.keys() - raising):
        end = blocks[label].terminator
        for call in blocks[label].find_exprs("call"):
            yield from ((call.loc.line, raised) for raised in _in_helper(code.typemap[call.func.name], seen))
        for target in (target for target in end.get_targets() if target in raising):
            while further := blocks[target].terminator.get_targets():
                target = further[0]
            yield end.loc.line, _exception(blocks[target].terminator)


def _in_helper(callee: Any, seen: set[Any]) -> Iterator[_Raised]:
    if isinstance(callee, types.Dispatcher) and callee not in seen:
        for code in filter(None, map(Code.kept_by, callee.dispatcher.overloads.values())):
            yield from (raised for _, raised in _raises(code, seen | {callee}))


def _exception(statement: Any) -> _Raised:
    """Arguments that are computed at run time are left out."""
    args = tuple(arg for arg in statement.exc_args or () if not isinstance(arg, ir.Var))
    return statement.exc_class or RuntimeError, args
