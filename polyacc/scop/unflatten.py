"""Loop de-coalescing: a loop that walks a matrix by one flat index becomes a nest, whose subscripts are affine.

for k in range(n * m): a[k // m, k % m] = b[k]   ->   for q in range(n): for r in range(m): a[q, r] = b[q * m + r]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from .effects import Carried, Effect, For, Trap, While, accesses, rewrite
from .expr import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    Substitution,
    ceil_div,
    conjuncts,
    index,
    make,
    minimum,
    postorder,
    select,
    var,
)

_DIVISIONS = ("floordiv", "floormod")


def unflatten(effects: Iterable[Effect]) -> tuple[Effect, ...]:
    return tuple(new for effect in effects for new in _unflattened(effect))


def _unflattened(effect: Effect) -> Iterator[Effect]:
    if isinstance(effect, For) and (width := _row_length(effect)):
        yield Trap(conjuncts(*effect.guard, width <= 0, effect.stop > 0), effect.line, "a divisor is not positive")
        yield from _unflattened(_nest(effect, width))
    else:
        yield replace(effect, body=unflatten(effect.body)) if isinstance(effect, For | While) else effect


def _usual(value: Expr) -> Expr:
    """What it is if no subscript is negative and no axis is broadcast."""
    while value.op == "select" and value.args[0].op == "usually":
        value = value.args[1]
    return value


def _row_length(loop: For) -> Expr | None:
    """A run-time value by which an access divides the index. It takes the remainder too, or the rows are whole."""
    if loop.start is not ZERO or loop.stop.free:
        return None
    for access in accesses(loop.body):
        nodes = [n for n in postorder(access.subscripts) if n.op in _DIVISIONS and _usual(n.args[0]) is loop.index]
        for width in (node.args[1] for node in nodes):
            used = {node.op for node in nodes if node.args[1] is width}
            is_walk = len(used) == 2 or ("floordiv" in used and _is_factor(width, loop.stop))
            if is_walk and width.op != "const" and not width.free:
                return width
    return None


def _is_factor(width: Expr, stop: Expr) -> bool:
    return stop.op == "mul" and width in stop.args


class _Divide(Substitution):
    """Divide each arm of a usual case by itself, so that the division of the index comes to light."""

    def __init__(self, width: Expr) -> None:
        super().__init__()
        self._width = width

    def rewrite(self, node: Expr) -> Expr:
        if node.op not in _DIVISIONS or node.args[1] is not self._width or _usual(node.args[0]) is node.args[0]:
            return node
        condition, yes, no = node.args[0].args
        return select(condition, *(self.rewrite(make(node.op, node.type, arm, self._width)) for arm in (yes, no)))


def _nest(loop: For, width: Expr) -> For:
    flat, stop = loop.index, loop.stop
    row, column = index(f"{flat.value}.row"), index(f"{flat.value}.column")
    if _is_factor(width, stop):
        rows, length, inside = stop.args[stop.args[0] is width], width, TRUE
    else:
        whole = make("usually", "i1", (stop % width).equals(0), value="a loop over a flattened array ends within a row")
        rows, inside = ceil_div(stop, width), whole | (row * width + column < stop)
        length = select(whole, width, minimum(width, stop))  # a row may be far longer than the loop
    known = {flat >= 0: TRUE, flat < 0: FALSE, flat < stop: TRUE, flat >= stop: FALSE}
    rename = Substitution({**known, flat // width: row, flat % width: column, flat: row * width + column})
    divide = _Divide(width)

    def change(value: Expr) -> Expr:
        return rename(divide(value))

    outer, inner = [], []
    for each in loop.carried:
        before, after = (var(f"{each.var.value}.{end}", each.var.type) for end in ("before", "after"))
        outer.append(replace(each, var=before, next=after))
        inner.append(Carried(each.var, before, select(inside, change(each.next), each.var), after, each.name))
    body = tuple(replace(effect, guard=conjuncts(inside, *effect.guard)) for effect in rewrite(loop.body, change))
    columns = For((), loop.line, loop.name, column, ZERO, length, tuple(inner), body)
    return replace(loop, index=row, stop=rows, carried=tuple(outer), body=(columns,))
