"""A counter that passes through a loop which the data ends."""

from dataclasses import replace

from ....scop.effects import Effect, While, rewrite_one, uses
from ....scop.expr import Expr, Substitution, const


def from_zero(loop: While, counter: Expr) -> tuple[While, dict[Expr, Expr]]:
    """If the loop only adds to the integer `counter`, the same loop from zero, and its results in terms of that one's.

    while c: n += f()   ->   k = 0; while c: k += f();   n += k
    """
    holders = {counter}
    if counter.type != "i64" or not _only_adds(loop, holders):
        return loop, {}
    finals = {each.final: counter + each.final for each in loop.carried if each.final in holders}
    return rewrite_one(loop, Substitution({counter: const(0)})), finals


def _only_adds(effect: Effect, holders: set[Expr]) -> bool:
    """`holders` are the vars that are the counter plus something else. It grows by the loop's."""
    if not isinstance(effect, While):
        return _names(holders).isdisjoint(uses([effect]))
    entering = [each for each in effect.carried if _depends(each.initial, holders)]
    if not all(_is_offset(each.initial, holders) for each in entering):
        return False
    holders.update(each.var for each in entering)
    if not all(_only_adds(inner, holders) for inner in effect.body):
        return False
    leaving = [each for each in effect.carried if each in entering or _depends(each.next, holders)]
    used = uses([effect])
    if not all(_is_offset(each.next, holders) and (each in entering or each.var.value not in used) for each in leaving):
        return False
    holders.update(each.final for each in leaving)
    return _names(holders).isdisjoint(uses([replace(effect, carried=(), body=())]))


def _names(holders: set[Expr]) -> set[str]:
    return {each.value for each in holders}


def _depends(value: Expr, holders: set[Expr]) -> bool:
    return not _names(holders).isdisjoint(value.free)


def _is_offset(value: Expr, holders: set[Expr]) -> bool:
    """Whether it is one of the holders plus terms that depend on none."""
    if value in holders:
        return True
    dependent = [k for k, arg in enumerate(value.args) if _depends(arg, holders)]
    allowed = {"add": ([0], [1]), "sub": ([0],), "select": ([1, 2],)}.get(value.op, ())
    return dependent in allowed and all(_is_offset(value.args[k], holders) for k in dependent)
