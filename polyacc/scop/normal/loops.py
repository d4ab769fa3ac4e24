"""Normal forms of loops and subscripts: unrolling, fusion and reversal, where a mapping needs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import islpy as isl

from ..affine import Affine, loop_index, outputs
from ..assumptions import keeps_size
from ..dependences import Dependence, dependences, nests, union
from ..effects import Load, Store, While, map_accesses, prune, rewrite, walk
from ..expr import Expr, Substitution, postorder
from ..model import Access, Scop, Statement
from ..names import SourceIndex
from ..polynomials import Polynomial
from ..statements import with_body
from . import LATER_FORMS
from .reindexing import reindexed, slope, solved

_MOST_BUFFERS = 3
"""That take turns. A wave equation has three."""
_MOST_STATEMENTS = 8
"""Of a nest that is unrolled or fused. isl's time grows with their square."""
_MOST_LAG = 8
_TIME = loop_index(0)


def _each_nest(scop: Scop, change: Callable[[list[Statement]], Sequence[Statement] | None]) -> Scop:
    """`change` is offered the nests whose statements are straight code and whose loops the user promises nothing of."""
    changed = ((_is_plain(nest) and change(nest)) or nest for nest in nests(scop.statements))
    return scop.with_statements(statement for nest in changed for statement in nest)


def _is_plain(nest: Sequence[Statement]) -> bool:
    return len(nest) <= _MOST_STATEMENTS and not any(
        any(loop.owns or loop.until for loop in statement.loops)
        or any(access.digits for access in statement.accesses)
        or any(isinstance(effect, While) for effect in walk(statement.body))
        for statement in nest
    )


def plain_subscripts(scop: Scop) -> Scop:
    """Replace a subscript that chooses by the index that it always equals, as after broadcasting `a[:, k:k + 1]`."""

    def simplified(statement: Statement) -> Statement:
        found = {
            a.effect: new for a in statement.accesses if (new := _plain(scop, statement, a)) != a.effect.subscripts
        }

        def change(effect: Load | Store) -> list[Load | Store]:
            return [replace(effect, subscripts=found.get(effect, effect.subscripts))]

        return with_body(scop, statement, map_accesses(statement.body, change)) if found else statement

    return _each_nest(scop, lambda nest: list(map(simplified, nest)))


def _plain(scop: Scop, statement: Statement, access: Access) -> tuple[Expr, ...]:
    affine = Affine(parameters=scop.parameters, closed=True)

    def plain(axis: int, subscript: Expr) -> Expr:
        chooses = any(node.op == "select" and node.free for node in postorder([subscript]))
        for index in map(loop_index, range(statement.depth if chooses and not access.effect.guard else 0)):
            if (
                outputs(access.relation, axis, axis + 1)
                .reset_tuple_id(isl.dim_type.out)
                .is_subset(
                    affine.map(statement.name, statement.depth, "", [index], "").reset_tuple_id(isl.dim_type.out)
                )
            ):
                return index
        return subscript

    return tuple(plain(*each) for each in enumerate(access.effect.subscripts))


def unroll_turns(scop: Scop) -> Scop:
    """Unroll a time loop whose buffers take turns, so that each sweep has its own.

    for t: u[(t + 1) % 2, :] = f(u[t % 2, :])   ->   for t: u[1, :] = f(u[0, :]); u[0, :] = f(u[1, :])
    for t: b = f(a) if t % 2 else a = f(b)      ->   for t: a = f(b); b = f(a)
    """

    def unrolled(nest: list[Statement]) -> list[Statement] | None:
        stores = [store.effect for statement in nest if statement.depth > 1 for store in statement.stores]
        guards = (each for store in stores for each in store.guard if LATER_FORMS not in scop.dropped)
        subscripts = [*(each for store in stores for each in store.subscripts), *guards]
        periods = {period for node in postorder(subscripts) if node.free == {_TIME.value} and (period := _period(node))}
        if len(periods) != 1 or any(scop.arrays[a.array].scope for s in nest for a in s.accesses):
            return None
        (period,), span = periods, nest[-1].position[1] + 1
        if period > _MOST_BUFFERS or not _only_time_carries(scop, nest):
            return None
        return [each for turn in range(period) for s in nest for each in _in_turn(scop, s, turn, period, turn * span)]

    return _each_nest(scop, unrolled)


def _period(node: Expr) -> int | None:
    """The `p` of `x % p`, or of `x & 1`."""
    if node.op not in ("floormod", "and") or node.type != "i64" or node.args[1].op != "const":
        return None
    return max(int(node.args[1].value), 0) if node.op == "floormod" else 2 * (node.args[1].value == 1)


def _only_time_carries(scop: Scop, nest: Sequence[Statement]) -> bool:
    is_affine = all(access.exact for statement in nest for access in statement.stores)
    return is_affine and {each.level for each in dependences(scop, nest) if each.is_carried} == {0}


class _Remainders(Substitution):
    """`(2 * t + 1) % 2` becomes 1."""

    def rewrite(self, node: Expr) -> Expr:
        if not (period := _period(node)):
            return node
        value = Polynomial.of(node.args[0])
        is_fixed = not any(factor % period for term, factor in value.terms.items() if term)
        return Polynomial({(): value.constant % period}).value if is_fixed else node


def _in_turn(scop: Scop, statement: Statement, turn: int, period: int, shift: int) -> Iterator[Statement]:
    moved = reindexed(scop, statement, [_TIME * period + turn, *map(loop_index, range(1, statement.depth))])
    moved = moved.restricted(moved.domain, f"{statement.name}t{turn}")
    first, second, *inner = statement.position
    moved = replace(moved, position=(first, second + shift, *inner))
    body = prune(rewrite(moved.body, _Remainders()), set())
    if body and not moved.domain.is_empty():
        yield with_body(scop, moved, body)


def fuse_rows(scop: Scop) -> Scop:
    """Fuse the loops over a row if no loop is parallel for one of them, so that the nest can become a wavefront.

    for i: a[i, 1:] += a[i - 1, 1:]; for j: a[i, j] += a[i, j - 1]   ->   for i: for j: both
    """

    def fused(nest: list[Statement]) -> list[Statement] | None:
        depth, rows = nest[0].depth - 1, nests(nest, nest[0].depth - 1)
        is_rows = all(each.depth == depth + 1 and each.shared_loops(nest[0]) >= depth for each in nest)
        if depth < 1 or len(rows) < 2 or not is_rows or not all(a.exact for s in nest for a in s.accesses):
            return None
        if any(scop.arrays[access.array].scope > depth for statement in nest for access in statement.accesses):
            return None
        found = dependences(scop, nest)
        in_order = {each.level for each in found if each.is_carried and not each.commutes}
        if not in_order >= set(range(depth + 1)) or (lags := _lags(rows, found, depth)) is None:
            return None
        named = next((row[0].loops for row in rows if row[0].loops[-1].name), nest[0].loops)
        outer, first = list(map(loop_index, range(depth))), nest[0].position[:-1]
        moved = (reindexed(scop, s, [*outer, loop_index(depth) - lags[k]]) for k, row in enumerate(rows) for s in row)
        return [replace(each, loops=named, position=(*first, k)) for k, each in enumerate(moved)]

    return _each_nest(scop, fused)


def _lags(rows: Sequence[Sequence[Statement]], found: Sequence[Dependence], depth: int) -> list[int] | None:
    """The least shift of each loop at which it needs nothing from a later iteration of the loops before it."""
    lags: list[int] = []
    for row in rows:
        least = []
        for each in (d for d in found if d.sink in row and d.source not in row and d.level == depth):
            distance = each.distances(range(depth + 1)).dim_min_val(depth)
            if not distance.is_int() or abs(distance.to_python()) > _MOST_LAG:
                return None
            earlier = next(k for k, other in enumerate(rows) if each.source in other)
            least.append(lags[earlier] - distance.to_python())
        lags.append(max(least, default=0))
    return lags


def follow_substitutions(scop: Scop, exact: bool) -> Scop:
    """Reverse a sum that takes the newest unknown first, so that its loop can be interchanged with the outer one.

    for i downwards: for j > i: x[i] -= u[i, j] * x[j]   ->   for i downwards: for j > i downwards: ...
    """

    def followed(nest: list[Statement]) -> list[Statement] | None:
        sums = [statement for statement in nest if statement.depth > 1]
        if len(sums) != 1 or sums[0].depth > 2 or not (old := _against_the_solution(scop, nest, sums[0])):
            return None
        if not all(each.may_be_reversed(exact) for each in dependences(scop, sums) if each.level == 1):
            return None
        return [reindexed(scop, each, [_TIME, old]) if each in sums else each for each in nest]

    return _each_nest(scop, followed)


def _against_the_solution(scop: Scop, nest: Sequence[Statement], terms: Statement) -> Expr | None:
    """If the inner loop reads a vector in the other direction than the outer one writes it: its index in a new one."""
    index, stores = loop_index(1), (store for each in nest for store in each.stores if store.exact)
    for store in (each for each in stores if len(each.effect.subscripts) == 1 and scop.arrays[each.array].extents):
        (newest,) = store.effect.subscripts
        for read in (each for each in terms.accesses_to(store.array) if each.exact and terms.reductions):
            (subscript,) = read.effect.subscripts
            are_plain = newest.free == _TIME.free and subscript.free == index.free
            if are_plain and {slope(newest, _TIME), slope(subscript, index)} == {1, -1}:
                return solved(subscript, index, Substitution({_TIME: index})(newest))
    return None


def assume_ends_apart(scop: Scop) -> Scop:
    """Assume that a loop which works inwards from both ends of an axis stops before the middle, if that frees it.

    for j in range(m): e[j] *= d[j]; e[n - 1 - j] *= d[j]   ->   parallel, if 2 * m <= n
    """
    for nest in (each for each in nests(scop.statements) if _is_plain(each)):
        for depth, statement, name in _mirrored(nest):
            loop = statement.loops[depth]
            reason = f"a loop reaches the same elements of `{scop.arrays[name].name}` from both ends"
            key = f"{loop.line}: {reason}"
            carried = [each for each in dependences(scop, nest) if each.level == depth and each.is_carried]
            if not carried or key in scop.dropped:
                continue
            meeting = union(each.relation.params() for each in carried)
            if keeps_size(statement.domain, meeting):
                scop = scop.assuming(meeting, reason, loop.line, key)
    return scop


def _mirrored(nest: Sequence[Statement]) -> Iterator[tuple[int, Statement, str]]:
    """The loops whose index goes up one store to an array and down another, each with a statement and that array."""
    stores = [(statement, store) for statement in nest for store in statement.stores]
    for (first, one), (second, other) in combinations(stores, 2):
        pairs = zip(one.effect.subscripts, other.effect.subscripts, strict=True) if one.array == other.array else ()
        for ours, theirs in (pair for pair in pairs if all(each.varies_only_with(SourceIndex) for each in pair)):
            for depth, index in enumerate(map(loop_index, range(first.shared_loops(second)))):
                if {slope(ours, index), slope(theirs, index)} == {1, -1}:
                    yield depth, first, one.array
