"""Find the calls of the math library whose last bit can decide something: a bin, a branch, or a tie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from .effects import For, Load, Store, While, operands, walk
from .expr import FLOATS, INVERSE, Expr, float_value, postorder
from .functions import ROUNDED_LIBM
from .model import Scop, Statement

_STEPS = ("fptosi", "fptoui", "fmod", "floor", "ceil", "trunc", "rint", "nearbyint", "round")
"""The operations that jump at an integer."""
_EQUALITIES = ("foeq", "fone", "fueq", "fune")


def rounded_calls(scop: Scop) -> Iterator[tuple[Statement, Expr]]:
    """As in `int(log(x) / log(b))` or `x ** y == z`."""
    return _calls_behind(scop, _jumps)


def tied_calls(scop: Scop) -> Iterator[tuple[Statement, Expr]]:
    """As in `log(x) >= limit` or `sqrt(log(b) - log(x))`, where `x` may be `b`."""
    return _calls_behind(scop, _may_tie)


def _calls_behind(scop: Scop, decides: Callable[[Expr], bool]) -> Iterator[tuple[Statement, Expr]]:
    """The calls that lead to an operation that `decides`.

    A result counts wherever it goes, also by way of an array. A call that is the same for the whole region is left to
    the host, unless it may have to tie with one that is not.
    """
    if not any(_is_call(node) for s in scop.statements for node in postorder(operands(s.body))):
        return
    slices = [_Slice(statement, decides) for statement in scop.statements]
    arrays: set[str] = set()
    while (loaded := set[str]().union(*(each.grow(arrays) for each in slices))) != arrays:
        arrays = loaded
    calls = [(each.statement, node) for each in slices for node in each.nodes if _is_call(node)]
    varying = {call.value for _, call in calls if call.free}
    yield from ((statement, call) for statement, call in calls if call.value in varying)


class _Slice:
    """The floats of a statement that lead to a decision."""

    def __init__(self, statement: Statement, decides: Callable[[Expr], bool]) -> None:
        self.statement, self._effects = statement, list(walk(statement.body))
        deciding = (node for node in postorder(operands(statement.body)) if node.free and decides(node))
        self.nodes = _floats_behind([arg for node in deciding for arg in node.args])

    def grow(self, arrays: set[str]) -> set[str]:
        """Given that these arrays hold such floats, the arrays that they are loaded from."""
        stored = [effect.value for effect in self._effects if isinstance(effect, Store) and effect.array in arrays]
        carried = [each for loop in self._effects if isinstance(loop, For | While) for each in loop.carried]
        while True:
            live = (each for each in carried if each.var in self.nodes or each.final in self.nodes)
            found = _floats_behind([*stored, *(value for each in live for value in (each.initial, each.next))])
            if found <= self.nodes:
                return {each.array for each in self._effects if isinstance(each, Load) and each.result in self.nodes}
            self.nodes |= found


def _floats_behind(roots: list[Expr]) -> set[Expr]:
    return {node for node in postorder(roots, lambda node: node.type in FLOATS) if node.type in FLOATS}


def _is_call(node: Expr) -> bool:
    return node.op == "call" and node.value in ROUNDED_LIBM


def _jumps(node: Expr) -> bool:
    if node.op not in _EQUALITIES:
        return (node.value if node.op == "call" else node.op) in _STEPS
    if any(map(_is_extreme, node.args)):
        return any(arg.op == "fsub" for arg in node.args)
    return node.args[0] is not node.args[1]


def _may_tie(node: Expr) -> bool:
    """Only where a tie is likely. Between two values that vary, equal arguments still make one."""
    if node.op not in INVERSE and node.op != "fsub":
        return False
    fixed, varying = ([arg for arg in node.args if bool(arg.free) == varies] for varies in (False, True))
    if any(map(_is_call, postorder(fixed))):
        return True
    if not fixed or node.op in ("fsub", "ford", "funo") or _is_extreme(fixed[0]):
        return False
    return _is_call(varying[0].args[0] if varying[0].op == "fpext" else varying[0])


def _is_extreme(value: Expr) -> bool:
    """Every library reaches zero and infinity at the same arguments."""
    return value.op == "const" and value.type in FLOATS and abs(float_value(value)) in (0, math.inf)
