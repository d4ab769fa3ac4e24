"""Check the bounds of a row once, before the loop that runs along it.

    for k in range(a, b): check k < n; use(x[k])   ->   if a < b and b > n: trap; else: for k in range(a, b): use(x[k])

A row that starts at a negative subscript is then left to numba too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ..counted import as_counted, defined_in, offset_from
from ..effects import Effect, For, Load, Store, Trap, While, operands, rewrite, walk
from ..expr import FALSE, TRUE, Expr, Substitution, all_of, conjuncts, postorder


def hoist_checks(effects: Iterable[Effect], trapping: Collection[Expr]) -> list[Effect]:
    """The checks `trapping` fail only after a trap, so they need none of their own."""
    hoisted: list[Effect] = []
    for effect in effects:
        if isinstance(effect, For | While):
            effect = replace(effect, body=tuple(hoist_checks(effect.body, trapping)))
        hoisted += _hoisted(effect, trapping) if isinstance(effect, While) else [effect]
    return hoisted


def unwrapped(subscript: Expr) -> Expr:
    """`k`, for `k if k >= 0 else k + n`."""
    is_wrap = subscript.op == "select" and subscript.args[0] is (subscript.args[1] >= 0)
    return subscript.args[1] if is_wrap and subscript.args[2].op == "add" else subscript


def _hoisted(loop: While, trapping: Collection[Expr]) -> Iterator[Effect]:
    checks: list[Expr] = []
    for find in (_evident, _evident, _signs, _bounds):
        if not (counted := as_counted(loop)):
            break
        found = list(find(counted))
        known = Substitution({term: outcome for each in found for term, outcome in ((each, TRUE), (~each, FALSE))})
        carried = tuple(replace(each, next=known(each.next)) for each in loop.carried)
        loop = replace(loop, carried=carried, body=rewrite(loop.body, known))
        checks += found if find is not _evident else ()
    if not checks or not counted:
        yield loop
        return
    is_empty = counted.start >= counted.stop
    fits = is_empty | all_of(_throughout(counted, check) for check in dict.fromkeys(checks) if check not in trapping)
    if fits is not TRUE:
        yield Trap(conjuncts(*loop.guard, ~fits), loop.line)
    yield replace(loop, guard=conjuncts(*loop.guard, fits, *(check for check in checks if check in trapping)))


def _sure_accesses(loop: For) -> list[Load | Store]:
    return [effect for effect in loop.body if isinstance(effect, Load | Store) and not effect.guard]


def _evident(loop: For) -> Iterator[Expr]:
    """What the ends of the loop say of its index plus a constant. Once the sign is known, the other end shows."""
    if loop.start.op != "const" or loop.start.value < 0:
        return
    for node in postorder(operands(walk(loop.body))):
        if node is loop.index or (node.op == "add" and node.args[0] is loop.index and node.args[1].op == "const"):
            offset = 0 if node is loop.index else node.args[1].value
            if -loop.start.value <= offset <= 0:
                yield node >= 0
                yield from [node < loop.stop] if offset else ()


def _signs(loop: For) -> Iterator[Expr]:
    """Not those of a window around some place, as in `x[i + k]`, which may be meant to wrap."""
    varying = defined_in(loop)
    for subscript in (subscript for access in _sure_accesses(loop) for subscript in access.subscripts):
        plain = unwrapped(subscript)
        offset = offset_from(loop.index, plain, varying) if plain is not subscript else None
        if offset and any(each.op == "const" and each.value >= 0 for each in (offset, loop.start)):
            yield plain >= 0


def _bounds(loop: For) -> Iterator[Expr]:
    varying = defined_in(loop)
    for check in (check for access in _sure_accesses(loop) for check in access.in_bounds):
        is_limit = check.op in ("slt", "sge") and varying.isdisjoint(check.args[1].free)
        if varying.isdisjoint(check.free) or (is_limit and offset_from(loop.index, check.args[0], varying)):
            yield check


def _throughout(loop: For, check: Expr) -> Expr:
    """Whether a check holds in all the iterations, if there are any."""
    if loop.index.value not in check.free:
        return check
    first, last = (Substitution({loop.index: end}) for end in (loop.start, loop.stop - 1))
    rises = TRUE if check.args[0] is loop.index else first(check.args[0]) <= last(check.args[0])
    return rises & (last if check.op == "slt" else first)(check)
