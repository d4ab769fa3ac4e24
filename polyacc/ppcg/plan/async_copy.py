"""The primitives that move vectors of global memory, at once or asynchronously (`cp.async`)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...scop.effects import Load, Store
from ...scop.expr import Expr
from .nodes import Addressing, Atomic, Loop, Primitive, Step, walk_steps

VECTOR_BYTES = 16
ASYNC_BYTES = (4, 8, 16)
"""The sizes that an asynchronous copy can have."""
ASYNC_ARCHITECTURE = 80


@dataclass(frozen=True, eq=False)
class Copy(Primitive):
    """`count` neighbouring elements of `array` go to `target[position + shift:]`, or zeros if not `present`.

    Both ends are aligned to the size of the whole. An asynchronous copy has a shared target, and arrives
    at any time before the `AwaitCopies` that covers it.
    """

    target: str
    position: Expr
    shift: Expr
    """A constant, once loops are unrolled."""
    array: str
    subscripts: tuple[Expr, ...]
    count: int
    present: Expr
    is_async: bool

    def addressed(self, offset: Addressing) -> Copy:
        return replace(self, subscripts=offset(self.array, self.subscripts))

    def __str__(self) -> str:
        source = f"{self.count} from {self.array}{list(self.subscripts)} if {self.present}"
        return f"{'start to ' * self.is_async}copy to {self.target}[{self.position + self.shift}]: {source}"


@dataclass(frozen=True, eq=False)
class GroupCopies(Primitive):
    """The thread's asynchronous copies since the last such step become a group, even if there are none."""

    def __str__(self) -> str:
        return "group copies"


@dataclass(frozen=True, eq=False)
class AwaitCopies(Primitive):
    """Wait for all but the latest `pending` of the thread's groups. Other threads see them after a barrier."""

    pending: int

    def __str__(self) -> str:
        return f"await all but {self.pending} groups of copies"


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Loop):
    """A few independent iterations from 0, whose elements of each of the `arrays` make up an aligned vector."""

    arrays: frozenset[str]


def plain_accesses(body: Sequence[Step]) -> dict[str, Load | Store]:
    """An access of each array of which the steps use one element only, and that under no condition."""
    uses = defaultdict(list)
    for step in walk_steps(body):
        if isinstance(step, Load | Store | Atomic):
            uses[step.array].append(step)
    plain: dict[Step, Load | Store] = {
        step: step for step in body if isinstance(step, Load | Store) and not step.guard + step.in_bounds
    }
    return {
        name: plain[steps[0]]
        for name, steps in uses.items()
        if all(step in plain and step.subscripts == steps[0].subscripts for step in steps)
    }


@dataclass(frozen=True, eq=False)
class Aligned(Primitive):
    """Whether a vector of `count` elements may begin at each of `starts`, and `second` follows the first of them."""

    result: Expr
    array: str
    count: int
    starts: tuple[tuple[Expr, ...], ...]
    second: tuple[Expr, ...]

    def addressed(self, offset: Addressing) -> Aligned:
        starts = tuple(offset(self.array, start) for start in self.starts)
        return replace(self, starts=starts, second=offset(self.array, self.second))

    def __str__(self) -> str:
        return f"{self.result} = whether {self.array} is aligned for vectors of {self.count}"
