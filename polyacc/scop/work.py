"""The arithmetic and the memory traffic that a region needs, as it is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import islpy as isl

from .affine import both, dimensions
from .counted import as_counted, swept
from .counting import count
from .dependences import union, unwritten_reads
from .effects import Effect, For, Load, While, accesses, operands, walk
from .expr import (
    BYTES,
    FALSE,
    FLOATS,
    ONE,
    Expr,
    Substitution,
    conjuncts,
    const,
    maximum,
    minimum,
    postorder,
    product,
    select,
)
from .floats import float_product, float_total, volume
from .functions import LIBM
from .model import Array, Scop, Statement
from .ragged.lengths import usual_length

_ARITHMETIC = ("fadd", "fsub", "fmul", "fdiv", "frem", "call")
_SIGNS = ("fabs", "copysign")
_ROUNDS, _INNER_ROUNDS = 100, 4
"""What a loop of which nothing is known is taken to run, and one inside another."""
_MANY_ROUNDS = 10_000
"""So many make a dozen such loops worth threads."""


def float_operations(statement: Statement) -> list[Expr]:
    """Those of one instance. What is the same in all the instances is left out, and a function counts as one."""
    return [
        node
        for node in postorder(operands(statement.body))
        if node.free and node.type in FLOATS and node.op in _ARITHMETIC and node.value not in _SIGNS
    ]


class Prices(NamedTuple):
    """What each kind of floating-point operation costs on some processor."""

    plain: float
    division: float
    """Also a square root."""
    function: float

    def of(self, operation: Expr) -> float:
        if operation.op == "call" and operation.value in LIBM:
            return self.function
        return self.division if operation.op == "fdiv" or operation.value == "sqrt" else self.plain


def has_opaque_loop(statement: Statement) -> bool:
    return any(isinstance(effect, While) for effect in walk(statement.body))


def mean_length(
    loop: For, body: Sequence[Effect], arrays: Mapping[str, Array], spans: Mapping[str, Expr] | None = None
) -> Expr | None:
    """Of a counted loop in `body` that runs along ragged rows: the number of their elements over that of their ends.

    `spans` may tell, by the name of an array of offsets, how far its last is from its first. 0 tells nothing.
    """
    ends = loop.start.free | loop.stop.free
    if not ends:
        return maximum(loop.stop - loop.start, 0)
    if usual := usual_length(loop):
        return maximum(usual, 0)
    lists = [buffer for each in accesses(loop.body) if (buffer := arrays[each.array].buffer) and buffer.rows]
    if lists:
        return lists[0].shape[1] // maximum(lists[0].shape[0], 1)
    tables = [each for each in accesses(body) if isinstance(each, Load) and each.result.value in ends]
    rows, elements = ([product(arrays[each.array].extents) for each in found] for found in (tables, swept(loop)))
    if spans and elements and _are_neighbours(tables) and (span := spans.get(tables[0].array)):
        elements.append(select(span > 0, span, elements[0]))
    return reduce(minimum, elements) // reduce(maximum, rows, ONE) if rows and elements else None


def _are_neighbours(loads: Sequence[Load]) -> bool:
    """Whether they are `offsets[i]` and `offsets[i + 1]`, so that each row ends where the next begins."""
    if len(loads) != 2 or loads[0].array != loads[1].array or len(loads[0].subscripts) != 1:
        return False
    first, second = (each.subscripts[0] for each in loads)
    return not any(node.op == "mul" for node in postorder([first])) and (first + 1 is second or second + 1 is first)


def _axes_along(loop: For, arrays: Mapping[str, Array]) -> list[Expr]:
    """The extents of the axes that it goes along, unless they are broadcast. It is no longer than any of them."""

    def goes_along(subscript: Expr) -> bool:
        moving = (node for node in postorder([subscript]) if loop.index.value in node.free and node.args)
        return loop.index.value in subscript.free and all(node.op in ("add", "select") for node in moving)

    always = (each for each in loop.body if isinstance(each, Load) and not each.guard)
    axes = (zip(each.subscripts, arrays[each.array].extents, strict=False) for each in always)
    return [extent for axis in axes for subscript, extent in axis if goes_along(subscript) and not extent.free]


def most_rounds(loop: While) -> Expr | None:
    """The limit of its counter, as in `while n < limit and ...`."""
    carried = {each.var.value for each in loop.carried}
    for test in (each for each in conjuncts(loop.again) if each.op in ("slt", "sle", "sgt", "sge")):
        counter, limit = test.args if test.op.startswith("sl") else test.args[::-1]
        if limit.type == "i64" and not limit.free and not carried.isdisjoint(counter.free):
            return maximum(limit, 1)
    return None


def opaque_rounds(
    body: Sequence[Effect], arrays: Mapping[str, Array], is_long: Expr = FALSE, spans: Mapping[str, Expr] | None = None
) -> Expr:
    """A guess, as a double, at how often one instance repeats its innermost effects.

    If it `is_long`, an outermost loop that the data ends is taken to run to its limit, or else for a long time.
    """

    def length(loop: While, is_outermost: bool) -> Expr:
        if (counted := as_counted(loop)) and (mean := mean_length(counted, body, arrays, spans)):
            return reduce(minimum, _axes_along(counted, arrays), mean) + 1
        if not is_outermost:
            return const(_INNER_ROUNDS)
        most = most_rounds(loop)
        return select(is_long, most or _MANY_ROUNDS, minimum(most, _ROUNDS) if most else _ROUNDS)

    def rounds(effects: Sequence[Effect]) -> Expr:
        loops = (effect for effect in effects if isinstance(effect, While))
        each = [float_product([volume([length(loop, effects is body)]), rounds(loop.body)]) for loop in loops]
        return float_total(each) if each else const(1, "double")

    return rounds(body)


def flops(scop: Scop, known: Mapping[Expr, Expr]) -> int | None:
    """Both sides of a branch on the data count. None if the data, or an input that is not `known`, bounds a loop."""
    if any(has_opaque_loop(each) or each.until for each in scop.statements) or not (sizes := _sizes(scop, known)):
        return None
    return sum(len(float_operations(s)) * _points(s.domain, sizes) for s in scop.statements)


def traffic(scop: Scop, known: Mapping[Expr, Expr]) -> int | None:
    """The bytes of the arguments whose old value may be read, plus those that may be written."""
    if not (sizes := _sizes(scop, known)):
        return None
    statements = [s.restricted(s.domain.intersect_params(sizes), s.name) for s in scop.statements]
    total = 0
    for name, array in scop.arrays.items():
        if array.buffer:
            extents = list(map(Substitution(known), array.extents))
            if any(extent.op != "const" for extent in extents):
                return None
            inside = both(*(f"0 <= i{k} < {extent.value}" for k, extent in enumerate(extents)))
            elements = isl.Set(f"{{ {name}[{dimensions(len(extents))}] : {inside} }}")
            written = [a.relation for s in statements for a in s.accesses_to(name) if a.writes]
            for relations in filter(None, (written, list(unwritten_reads(statements, name)))):
                cells = union(relation.range() for relation in relations).intersect(elements)
                total += BYTES[array.type] * _points(cells, sizes)
    return total


def _sizes(scop: Scop, known: Mapping[Expr, Expr]) -> isl.Set | None:
    value = Substitution(known)
    values = {name: value(parameter) for name, parameter in scop.parameters.items()}
    if any(found.op != "const" for found in values.values()):
        return None
    return isl.Set(f"[{', '.join(values)}] -> {{ : {both(*(f'{name} = {v.value}' for name, v in values.items()))} }}")


def _points(points: isl.Set, sizes: isl.Set) -> int:
    found = count(points.intersect_params(sizes).project_out_all_params(), {}).at({})
    assert found is not None
    return found
