"""What a recogniser is asked about, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ....scop.dependences import Dependence
from ....scop.expr import Expr
from ....scop.model import Scop, Statement
from ..reorder_policy import ReorderPolicy
from ..schedule import Ordered, Placed


@dataclass(frozen=True)
class Candidate:
    """Statements that share the loop at `depth`, which carries a dependence. The loops outside it run on the host."""

    scop: Scop
    policy: ReorderPolicy
    statements: tuple[Statement, ...]
    dependences: tuple[Dependence, ...]
    """All those among them, within one iteration of the host's loops."""
    depth: int

    @cached_property
    def shared_depth(self) -> int:
        """How many loops are around all the statements."""
        return min(self.statements[0].shared_loops(statement) for statement in self.statements)

    @cached_property
    def binding(self) -> tuple[Dependence, ...]:
        """The dependences that the shared loops carry, except those of reductions whose order is free."""
        carried = (d for d in self.dependences if d.level < self.shared_depth)
        return tuple(d for d in carried if not self.policy.relaxes(d, self.depth))

    def members(self, rank: int = 1) -> tuple[Placed, ...]:
        """With the iterations of `rank` loops as the points."""
        loops = range(self.depth, self.depth + rank)
        return tuple(Placed.as_written(statement, self.depth, loops) for statement in self.statements)


@dataclass(frozen=True, eq=False)
class Idiom(Ordered):
    """A loop as a use of a primitive. The points are its iterations."""

    @property
    def host_cost(self) -> tuple[Expr | float, Expr | float]:
        """The CPU's time as parts of numba's: what the threads share, and what one thread does alone."""
        return 0, 1


class Miss(Exception):
    """The loop is of a recogniser's kind, but cannot be taken. The argument says why, in the user's own names."""
