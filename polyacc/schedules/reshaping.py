"""The steps that change the shape of loops. `Checked` decides afterwards whether the result is legal."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..errors import ScheduleError
from ..ppcg.analysis.loop_bounds import Scanner
from ..scop.affine import both
from ..scop.expr import Expr, index, maximum
from ..scop.floats import Double, volume
from ..scop.interface import Assumption
from .names import claim, find_loop, find_node, listed, loop_names, new_names, stem
from .tree import Block, Flattened, For, Node, Tree, blocks, fixed_ends, map_blocks, nested, points, walk

MOST_FACTOR = 1 << 16
_MOST_SKEW = 16
_MOST_FLATTENED = 2**61


def _plain(tree: Tree, name: str) -> For:
    loop = find_loop(tree, name)
    if loop.mode:
        state = {"unroll": "unrolled", "vectorize": "vectorised", "parallel": "parallel"}.get(loop.mode, "bound")
        raise ScheduleError(f"`{loop.name}` is {state} already. Give loops their shape first")
    return loop


def _check_uncached(loop: For) -> None:
    if loop.caches:
        raise ScheduleError(f"`{loop.name}` has a cache already. Give loops their shape first")


def _recounted(
    tree: Tree,
    nodes: Iterable[Node],
    new: Sequence[str],
    values: Mapping[str, Expr],
    limits: str = "",
    flattened: Flattened | None = None,
) -> tuple[Node, ...]:
    """Count by the variables `new`, which give the old ones their `values`.

    An initialisation follows only if it runs in all the loops that this involves.
    """
    ties = tree.affine.where(both(tree.affine.constraints(index(n).equals(v) for n, v in values.items()), limits))
    involved = {*values, *(name for value in values.values() for name in value.free)} - set(new)

    def recount(block: Block) -> Block:
        if not involved <= set(block.counters):
            return block
        block = replace(block.with_variables(new, ties, values), inits=tuple(map(recount, block.inits)))
        return replace(block, flattened=(*block.flattened, flattened)) if flattened else block

    return map_blocks(nodes, recount)


def split(tree: Tree, loop: str, factor: int, into: Sequence[str] | None = None) -> Tree:
    """for j: f(j)   ->   for jo: for ji in range(4): f(4 * jo + ji)"""
    old = _plain(tree, loop)
    if not 1 <= factor <= MOST_FACTOR:
        raise ScheduleError(f"a factor has to be from 1 to {MOST_FACTOR}")
    names = new_names(tree, into, [stem(old.name) + suffix for suffix in "oi"], [old])
    tree, (outer, inner) = tree.with_variables(*names)
    value = index(outer) * factor + index(inner) + (fixed_ends(points(old), old.variable)[0] or 0)
    body = _recounted(tree, old.body, [outer, inner], {old.variable: value}, f"0 <= {inner} < {factor}")
    within = replace(old, name=names[1], variable=inner, body=body)
    return tree.replaced(old, For(names[0], outer, old.line, (within,)))


def tile(tree: Tree, loops: Sequence[str], sizes: Sequence[int], into: Sequence[str] | None = None) -> Tree:
    """for i: for j: ...   ->   for io: for jo: for ii: for ji: ..."""
    old = _distinct([_plain(tree, name) for name in loops])
    if len(sizes) != len(old):
        raise ScheduleError(f"there are {len(old)} loops, so there have to be {len(old)} sizes")
    names = new_names(tree, into, [stem(loop.name) + suffix for suffix in "oi" for loop in old], old)
    if clashes := {loop.name for loop in old} & set(names):
        raise ScheduleError(f"the new loops need names other than {listed(sorted(clashes))}")
    for k, (loop, size) in enumerate(zip(old, sizes, strict=True)):
        tree = split(tree, loop.name, size, names[k :: len(old)])
    return reorder(tree, *names)


def _distinct(found: list[For]) -> list[For]:
    if len(set(found)) < len(found) or not found:
        raise ScheduleError("this takes some loops, and each only once")
    return found


def _check_perfect(chain: Sequence[For]) -> None:
    for outer, inner in itertools.pairwise(chain):
        if others := [node.name for node in outer.body if node is not inner]:
            raise ScheduleError(
                f"loop `{outer.name}` holds {listed(others)} besides `{inner.name}`. `fission` can separate them"
            )


def reorder(tree: Tree, *loops: str) -> Tree:
    """The loops take one another's places, so that they are nested in this order. Those between them stay."""
    wanted = _distinct([find_loop(tree, name) for name in loops])
    innermost = max(wanted, key=lambda loop: len(tree.path(loop)))
    chain = (*tree.path(innermost), innermost)
    if strays := [loop.name for loop in wanted if loop not in chain]:
        raise ScheduleError(
            f"`{innermost.name}` is not inside {listed(strays)}. Only the loops of one nest have an order"
        )
    chain = chain[min(map(chain.index, wanted)) :]
    turns = iter(wanted)
    order = [next(turns) if loop in wanted else loop for loop in chain]
    moved = [k for k, loop in enumerate(chain) if loop is not order[k]]
    if not moved:
        return tree
    part = slice(moved[0], moved[-1] + 1)
    _check_perfect(chain[part])
    return tree.replaced(chain[moved[0]], nested(order[part], chain[moved[-1]].body))


def skew(tree: Tree, loop: str, by: str, factor: int = 1) -> Tree:
    """for i: for j in range(n): f(j)   ->   for i: for j in range(i, n + i): f(j - i)"""
    old, outer = _plain(tree, loop), find_loop(tree, by)
    if outer not in tree.path(old):
        raise ScheduleError(f"`{old.name}` can be skewed only by a loop around it, and `{outer.name}` is none")
    if not 0 < abs(factor) <= _MOST_SKEW:
        raise ScheduleError(f"the factor has to be from -{_MOST_SKEW} to {_MOST_SKEW}, and not 0")
    tree, (name,) = tree.with_variables(stem(old.name))
    body = _recounted(tree, old.body, [name], {old.variable: index(name) - index(outer.variable) * factor})
    return tree.replaced(old, replace(old, variable=name, body=body))


def fuse(tree: Tree, *loops: str, into: str | None = None) -> Tree:
    """Make one loop of loops that are nested in one another, or of loops that follow one another."""
    old = _distinct([_plain(tree, name) for name in loops])
    if len(old) < 2:
        raise ScheduleError("this takes at least two loops")
    is_nest = old[0] in tree.path(old[1])
    for loop in old[:-1] if is_nest else old:
        _check_uncached(loop)
    default = "_".join(stem(loop.name) for loop in old) if is_nest else stem(old[0].name)
    (name,) = new_names(tree, None if into is None else [into], [default], old)
    if not is_nest:
        return _join(tree, old, name)
    for outer, inner in itertools.pairwise(old):
        if inner not in outer.body:
            raise ScheduleError(f"`{inner.name}` is not directly inside `{outer.name}`")
    _check_perfect(old)
    merged = old[-1]
    for outer in reversed(old[:-1]):
        tree, merged = _flatten(tree, outer.variable, merged, name)
    return tree.replaced(old[0], replace(merged, line=old[0].line))


def _join(tree: Tree, old: Sequence[For], name: str) -> Tree:
    """for i: f(i); for j: g(j)   ->   for i: f(i); g(i), each where it has such an iteration"""
    path = tree.path(old[0])
    siblings = path[-1].body if path else tree.body
    if list(siblings[siblings.index(old[0]) :][: len(old)]) != old:
        raise ScheduleError(
            f"{listed(loop.name for loop in old)} are neither nested in that order, nor do they follow one another"
        )
    tree, (variable,) = tree.with_variables(name)
    parts = (_recounted(tree, loop.body, [variable], {loop.variable: index(variable)}) for loop in old)
    if all(loop.variable in tree.backwards for loop in old):
        tree = replace(tree, backwards=tree.backwards | {variable})
    joined = For(name, variable, old[0].line, tuple(node for part in parts for node in part))
    body = tuple(joined if node is old[0] else node for node in siblings if node not in old[1:])
    return tree.replaced(path[-1], replace(path[-1], body=body)) if path else replace(tree, body=body)


def _flatten(tree: Tree, outer: str, loop: For, name: str) -> tuple[Tree, For]:
    """for i: for j in range(m): f(i, j)   ->   for k: f(k // m, k % m), over the box around the two loops"""
    inner, members = loop.variable, (each for block in blocks(loop) for each in (block, *block.inits))
    sets = [block.points for block in members if {outer, inner} <= set(block.counters)]
    tree, (flat,) = tree.with_variables(name)
    least, greatest = fixed_ends(sets, inner)
    if least is not None and greatest is not None and (width := greatest - least + 1) <= MOST_FACTOR:
        values = {outer: index(flat) // width + (fixed_ends(sets, outer)[0] or 0), inner: index(flat) % width + least}
        return tree, replace(loop, name=name, variable=flat, body=_recounted(tree, loop.body, [flat], values))

    rows, columns = (Scanner.outermost(tree.affine).range(each, sets)[0] for each in (outer, inner))
    height, length = (maximum(side.extent, 1) for side in (rows, columns))
    count, parameter, corner = height * length, f"count_{flat}", (rows.start, columns.start)
    too_many = Double(volume([height, length])) > _MOST_FLATTENED
    assumption = Assumption(too_many, f"the fused loop `{name}` has too many iterations to count", loop.line)
    scop = tree.scop
    scop = replace(scop, parameters={**scop.parameters, parameter: count}, assumptions=(*scop.assumptions, assumption))
    tree, (row, column) = replace(tree, scop=scop).with_variables(tree.labels[outer], tree.labels[inner])
    values, flattened = {outer: index(row), inner: index(column)}, Flattened(flat, row, column, corner, length)
    body = _recounted(tree, loop.body, [flat, row, column], values, f"0 <= {flat} < {parameter}", flattened)
    return tree, replace(loop, name=name, variable=flat, body=body)


def fission(tree: Tree, loop: str, after: str | None = None) -> Tree:
    """for i: f(i); g(i)   ->   for i: f(i); for i_1: g(i)"""
    old, taken = find_loop(tree, loop), loop_names(tree)

    def copy(original: For, body: Sequence[Node]) -> For:
        _check_uncached(original)
        return replace(original, name=claim(stem(original.name), taken), body=tuple(body))

    if after is None:
        if len(old.body) == 1:
            hint = "`after` can name a place further in, and `decompose_reduction` frees an initialisation"
            raise ScheduleError(f"`{old.name}` holds nothing but `{old.body[0].name}`. {hint}")
        parts: list[Node] = [replace(old, body=old.body[:1]), *(copy(old, [node]) for node in old.body[1:])]
    else:
        last = find_node(tree, after)
        chain = next((path for node, path in walk([old]) if node is last), None)
        if not chain:
            raise ScheduleError(f"`{last.name}` is not inside `{old.name}`")
        head: list[Node] = [last]
        tail: list[Node] = []
        for around, child in zip(chain[::-1], (last, *chain[:0:-1]), strict=True):
            cut = around.body.index(child)
            rest = [*tail, *around.body[cut + 1 :]]
            head, tail = [replace(around, body=(*around.body[:cut], *head))], [copy(around, rest)] if rest else []
        if not tail:
            raise ScheduleError(f"nothing comes after `{last.name}` in `{old.name}`")
        parts = [*head, *tail]
    return tree.replaced(old, *parts)
