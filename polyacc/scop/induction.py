"""Induction variable substitution: closed forms for integers that a loop advances by a fixed step."""

from dataclasses import replace

from .effects import For, results, rewrite, walk
from .expr import ZERO, Expr, Substitution, make, select


def solve_inductions(loop: For) -> tuple[For, dict[Expr, Expr]]:
    """Replace counters by functions of the loop's index, so that they can be subscripts.

        for i in range(n): a[k] = ...; k += s   ->   for i in range(n): a[k0 + s * i] = ...

    Also returns the value after the loop of every scalar that it carried.
    """
    varying = {loop.index.value, *(carried.var.value for carried in loop.carried)}
    varying.update(result.value for effect in walk(loop.body) for result in results(effect))
    forwards = make("usually", "i1", loop.stop >= loop.start, value="a range ends before it starts")
    trips = select(forwards, loop.stop - loop.start, ZERO)
    inside, after = {}, {}
    for carried in loop.carried:
        step = _step(carried.next, carried.var) if carried.var.type == "i64" else None
        if step and varying.isdisjoint(step.free):
            inside[carried.var] = carried.initial + step * (loop.index - loop.start)
            after[carried.var] = carried.initial + step * trips
        else:
            after[carried.var] = carried.final
    solved = Substitution(inside)
    unsolved = tuple(replace(c, next=solved(c.next)) for c in loop.carried if c.var not in inside)
    return replace(loop, carried=unsolved, body=rewrite(loop.body, solved)), after


def _step(following: Expr, current: Expr) -> Expr | None:
    """`following - current`, if `following` is `current` plus and minus other terms, perhaps under conditions."""
    step = ZERO
    while following is not current:
        if following.op == "select" and not following.args[0].free:
            yes, no = (_step(arm, current) for arm in following.args[1:])
            return step + select(following.args[0], yes, no) if yes and no else None
        if following.op not in ("add", "sub"):
            return None
        rest, term = following.args
        if following.op == "add" and current.value not in rest.free:
            rest, term = term, rest
        step = step + term if following.op == "add" else step - term
        following = rest
    return step
