"""Vector loops and unroll-and-jam: independent iterations in the lanes of vectors, or side by side."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from ..codegen.values import DIVISIONS, as_shift
from ..ppcg.plan.nodes import If, Let, Loop, OpenLoop, Plan, Step, map_steps, walk_steps
from ..scop.effects import Load, Store, Trap, While, accesses, operands, rewrite_one, uses, walk
from ..scop.expr import ZERO, Expr, Substitution, const, index, postorder, var
from ..scop.functions import LIBM
from .vector_math import is_approximate

LANE, ROW = index("lane"), index("row")
MOST_OPERATIONS = 1500
"""In all the copies of a body. More would take long to compile."""
_OPERATIONS_A_CALL = 64
"""With fewer, what vectors save goes into taking them apart and saving them around each call."""


@dataclass(frozen=True, eq=False)
class Replicated(Loop):
    """A loop from zero to a constant, whose iterations all run at once."""

    private: frozenset[str] = frozenset()
    """The stack memories of which each iteration has a copy. The copies start undefined and end with the loop."""


@dataclass(frozen=True, eq=False)
class Vector(Replicated):
    """Each iteration is a lane. A branch that depends on the lane becomes a mask."""

    ahead: Mapping[Expr, Expr] = field(default_factory=dict)
    """Later values of some indices. The vectors of global memory that they will reach are prefetched."""


class Jammed(Replicated):
    """Unroll and jam: the iterations share the loops inside, and the loads that they have in common."""


def in_lanes(
    count: int, steps: Iterable[Step], private: Iterable[str] = (), ahead: Mapping[Expr, Expr] | None = None
) -> Vector:
    return Vector(LANE, ZERO, const(count), tuple(steps), hint="unroll", private=frozenset(private), ahead=ahead or {})


def in_rows(count: int, steps: Iterable[Step], private: Iterable[str] = ()) -> Jammed:
    return Jammed(ROW, ZERO, const(count), tuple(steps), hint="unroll", private=frozenset(private))


def suits_slp(plan: Plan) -> bool:
    """Whether LLVM may pack like operations into vectors, as for the coordinates of a point.

    It would also gather from the rows of a jammed loop, at a tenth of the speed.
    """
    return not any(isinstance(step, Jammed) for kernel in plan.kernels for step in walk_steps(kernel.body))


def is_plain(steps: Iterable[Step]) -> bool:
    """Whether the steps are of the kinds that vector and jammed loops can have."""
    kinds = Let | Load | Store | Trap | If | Loop
    return all(isinstance(step, kinds) and not isinstance(step, OpenLoop) for step in walk_steps(steps))


def suits_vectors(steps: Sequence[Step], name: str) -> bool:
    """Whether iterations of the loop over `name` take the same inner loops, and do only what vectors have."""
    every = list(walk_steps(steps))
    if not is_plain(step for step in every if not isinstance(step, If | Loop | While) or isinstance(step, OpenLoop)):
        return False
    if not all(_can_wait(step, steps, name) for step in every if isinstance(step, While)):
        return False
    if any(name in (step.start.free | step.stop.free) for step in every if isinstance(step, Loop)):
        return False
    values = list(postorder(operands(step for step in every if isinstance(step, Load | Store | Trap | While))))
    if len(every) + len(values) > MOST_OPERATIONS:
        return False
    varying = {name, *(node.value for node in values if node.op == "var")}
    return outweighs_scalar_work([node for node in values if not varying.isdisjoint(node.free)])


def outweighs_scalar_work(nodes: Sequence[Expr]) -> bool:
    """Whether vectors repay doing, one lane after another, those operations that have no vector form."""
    return sum(bool(node.args) for node in nodes) >= _OPERATIONS_A_CALL * sum(map(_is_scalar_work, nodes))


def _can_wait(loop: While, around: Sequence[Step], name: str) -> bool:
    """Whether lanes can share an opaque loop: it only reads, and goes through memory in the same way in each."""
    if not all(isinstance(effect, Load | Trap) for effect in loop.body):
        return False
    # What the body stores may be private to a lane.
    stored = {step.array for step in walk_steps(around) if isinstance(step, Store)}
    varying = affected(list(walk_steps(around)), {name}, stored) - {name}
    return all(varying.isdisjoint(each.free) for load in accesses(loop.body) for each in load.subscripts)


def affected(steps: Sequence[Step], names: set[str], private: Collection[str]) -> set[str]:
    """`names`, and the vars whose values follow from them or from `private` memories."""
    sources: list[tuple[Expr, set[str]]] = []
    names = set(names)
    for effect in walk(step for step in steps if isinstance(step, Load | While)):
        if isinstance(effect, Load):
            sources.append((effect.result, uses([effect])))
            names |= effect.result.free if effect.array in private else set()
        elif isinstance(effect, While):
            control = set().union(*(each.free for each in (effect.again, *effect.guard)))
            for each in effect.carried:
                sources += [(each.var, control | each.initial.free | each.next.free), (each.final, set(each.var.free))]
    while more := {name.value for name, used in sources if not names.isdisjoint(used)} - names:
        names |= more
    return names


def _is_scalar_work(node: Expr) -> bool:
    if node.op in DIVISIONS:
        return not as_shift(node)
    return node.op == "call" and node.value in LIBM and not is_approximate(node)


def never_unrolled(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps with their loops of unknown length kept as they are, for code that runs seldom."""

    def roll(step: Step) -> list[Step] | None:
        if isinstance(step, Loop) and (step.start.op, step.stop.op) != ("const", "const"):
            return [replace(step, body=never_unrolled(step.body), hint="rolled")]
        return None if isinstance(step, If) else [step]

    return map_steps(steps, roll)


def jam(loop: Jammed, copy_of: Callable[[str, int], str]) -> tuple[Step, ...]:
    """Write the iterations out. `copy_of` names a private memory's copy for a row.

    for row in 0, 1: for k: s += A[i + row, k] * x[k]   ->   for k: s0 += A[i, k] * x[k]; s1 += A[i + 1, k] * x[k]
    """
    varying = {loop.index.value}
    names: dict[Expr, None] = {}
    for step in walk_steps(loop.body):
        if isinstance(step, Load):
            names[step.result] = None
            varying.add(step.result.value)
        elif isinstance(step, Let) and not varying.isdisjoint(step.value.free):
            names[step.name] = None
            varying.add(step.name.value)
    rows = [
        _Row(
            Substitution({loop.index: const(row), **{name: _renamed(name, row) for name in names}}),
            {memory: copy_of(memory, row) for memory in loop.private},
        )
        for row in range(loop.stop.value)
    ]
    return tuple(_jammed(loop.body, rows, varying))


def _renamed(name: Expr, row: int) -> Expr:
    return index(f"{name.value}.{row}") if name.op == "index" else var(f"{name.value}.{row}", name.type)


@dataclass(frozen=True)
class _Row:
    change: Substitution
    memories: dict[str, str]

    def copy(self, step: Step) -> Step:
        change = self.change
        match step:
            case Let():
                return Let(change(step.name), change(step.value))
            case If():
                return If(change(step.condition), *(tuple(map(self.copy, arm)) for arm in (step.body, step.otherwise)))
            case Loop():
                body = tuple(map(self.copy, step.body))
                return _sharing(replace(step, start=change(step.start), stop=change(step.stop), body=body), [self])
            case Load():
                step = replace(step, array=self.memories.get(step.array, step.array), result=change(step.result))
            case Store():
                step = replace(step, array=self.memories.get(step.array, step.array))
        assert isinstance(step, Load | Store | Trap)
        return rewrite_one(step, change)


def _sharing(loop: Loop, rows: Sequence[_Row]) -> Loop:
    """A vector loop inside has the rows' copies for its private memories."""
    if not isinstance(loop, Replicated):
        return loop
    return replace(loop, private=frozenset(row.memories.get(name, name) for row in rows for name in loop.private))


def _jammed(steps: Sequence[Step], rows: Sequence[_Row], varying: set[str]) -> Iterator[Step]:
    def is_common(step: Step) -> bool:
        if isinstance(step, Loop):
            return varying.isdisjoint(step.start.free | step.stop.free)
        return isinstance(step, If) and varying.isdisjoint(step.condition.free)

    for common, group in groupby(steps, is_common):
        run = list(group)
        if not common:
            yield from (row.copy(step) for row in rows for step in run)
            continue
        for step in run:
            if isinstance(step, If):
                yield If(step.condition, *(tuple(_jammed(arm, rows, varying)) for arm in (step.body, step.otherwise)))
            elif isinstance(step, Loop):
                yield _sharing(replace(step, body=tuple(_jammed(step.body, rows, varying))), rows)
