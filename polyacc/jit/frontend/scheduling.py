"""What `f.schedule(...)` returns, and how a function comes to run by it."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import ScheduleError
from ...schedules import names, replay
from ...schedules.printing import format_tree
from ...schedules.script import Argument, Script, ScriptStep
from ...schedules.tree import Tree, blocks
from ...scop.model import Scop
from ...scop.rejection import Rejection
from ..call.variants import COMPILING


@dataclass(frozen=True)
class Loop:
    """A handle. It serves in later schedules too, until a step replaces the loop."""

    name: str
    line: int


@dataclass(frozen=True)
class Block:
    """A handle for a statement."""

    name: str
    line: int
    loops: tuple[Loop, ...]
    """Those around it in the schedule that it came from, outermost first."""


LoopLike = Loop | str
BlockLike = Block | str
Saved = str | os.PathLike[str]

UNCHOSEN = Script(region=-1)
"""Has a function's regions found as they are for any schedule, and gives none of them one."""


class Schedule:
    """The loops of a function, after some steps. Print it to see them.

    Each step returns a new schedule, or raises `ScheduleError` if it could change the answer.
    """

    def __init__(self, scop: Scop, tree: Tree, script: Script, signature: tuple[Any, ...]) -> None:
        self._scop, self._tree, self._script, self._signature = scop, tree, script, signature

    def __reduce__(self) -> Any:
        return replayed, (self._scop, self._tree.exact, self._script, self._signature)

    def __str__(self) -> str:
        with COMPILING.held, replay.bounded():
            return format_tree(self._tree)

    __repr__ = __str__

    @property
    def steps(self) -> tuple[str, ...]:
        """Those that led here, as they are saved."""
        return tuple(map(str, self._script.steps))

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(self.get_block(block.name) for block in blocks(*self._tree.body))

    def get_block(self, name: BlockLike) -> Block:
        """A block is named after the array that it writes: `C`, and then `C_1`."""
        block = names.find_block(self._tree, str(_scalar(name)))
        return Block(block.name, block.statement.line, tuple(Loop(k.name, k.line) for k in self._tree.path(block)))

    def save(self, path: Saved) -> None:
        """Write the steps to a text file."""
        self._script.write(path)

    def replay(self, steps: Schedule | Saved) -> Schedule:
        """Go on with the steps of another schedule or of a saved one. Each is checked again."""
        schedule = self
        for call in script_of(steps).steps:
            schedule = schedule._after(call)
        return schedule

    def split(self, loop: LoopLike, factor: int, into: Sequence[str] | None = None) -> Schedule:
        """Cut a loop into an outer one, and an inner one of `factor` iterations. `j` becomes `jo` and `ji`."""
        return self._step("split", loop, factor, into=into)

    def tile(self, loops: Sequence[LoopLike], sizes: Sequence[int], into: Sequence[str] | None = None) -> Schedule:
        """Split some nested loops, and move the outer parts outside. `i, j` become `io, jo, ii, ji`."""
        return self._step("tile", loops, sizes, into=into)

    def reorder(self, *loops: LoopLike) -> Schedule:
        """Nest some loops in this order, outermost first."""
        return self._step("reorder", *loops)

    def fuse(self, *loops: LoopLike, into: str | None = None) -> Schedule:
        """Make one loop of loops that are nested in one another, or of loops that follow one another."""
        return self._step("fuse", *loops, into=into)

    def fission(self, loop: LoopLike, after: BlockLike | LoopLike | None = None) -> Schedule:
        """Cut a loop in two `after` a block or a loop in it, or else give each part of its body a loop of its own."""
        return self._step("fission", loop, after=after)

    def skew(self, loop: LoopLike, by: LoopLike, factor: int = 1) -> Schedule:
        """Shift a loop's range by `factor` times the index of a loop around it."""
        return self._step("skew", loop, by=by, factor=factor)

    def unroll(self, loop: LoopLike) -> Schedule:
        """Repeat the body of a loop whose length has a fixed limit."""
        return self._step("unroll", loop)

    def vectorize(self, loop: LoopLike) -> Schedule:
        """Run an innermost loop in the lanes of vectors."""
        return self._step("vectorize", loop)

    def parallel(self, loop: LoopLike) -> Schedule:
        """Share a loop among the CPU's cores, or among all the threads of a GPU."""
        return self._step("parallel", loop)

    def bind(self, loop: LoopLike, axis: str) -> Schedule:
        """Run a loop along an axis of the GPU's grid or block, such as `blockIdx.x` or `threadIdx.y`."""
        return self._step("bind", loop, axis)

    def cache_read(self, array: str, at: LoopLike, memory: str = "local") -> Schedule:
        """Begin each iteration of `at` with a copy of what it reads of an array, in `local` or `shared` memory."""
        return self._step("cache_read", array, at=at, memory=memory)

    def cache_write(self, array: str, at: LoopLike, memory: str = "local") -> Schedule:
        """Let each iteration of `at` work on a copy of its part of an array, and store that at its end."""
        return self._step("cache_write", array, at=at, memory=memory)

    def decompose_reduction(self, block: BlockLike, at: LoopLike) -> Schedule:
        """Make the initialisation of a reduction `C` the block `C_init`, just before loop `at`."""
        return self._step("decompose_reduction", block, at=at)

    def rfactor(self, loop: LoopLike, block: BlockLike | None = None) -> Schedule:
        """Give each iteration of a loop of the reduction `C` a partial result, which the block `C_rf` computes."""
        return self._step("rfactor", loop, block=block)

    def auto(self) -> Schedule:
        """Let the compiler finish what is left."""
        return self._step("auto")

    def _step(self, name: str, *args: object, **options: object) -> Schedule:
        given = tuple((key, _plain(value)) for key, value in options.items() if value is not None)
        return self._after(ScriptStep(name, tuple(map(_plain, args)), given))

    def _after(self, call: ScriptStep) -> Schedule:
        with COMPILING.held:
            tree = replay.apply(self._tree, call)
        return Schedule(self._scop, tree, replace(self._script, steps=(*self._script.steps, call)), self._signature)


def _plain(value: object) -> Argument:
    return tuple(map(_scalar, value)) if isinstance(value, tuple | list) else _scalar(value)


def _scalar(value: object) -> str | int:
    if isinstance(value, Loop | Block):
        return value.name
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    raise ScheduleError(f"a step takes names, handles and integers, and {value!r} is none of these.")


def script_of(steps: Schedule | Saved) -> Script:
    if isinstance(steps, Schedule):
        return steps._script
    if not isinstance(steps, str | os.PathLike):
        raise TypeError(f"expected a schedule or the path of a saved one, not {steps!r}")
    return Script.read(steps)


def signature_of(steps: Schedule | Saved) -> tuple[Any, ...] | None:
    """The types of the arguments that a schedule was made with."""
    return steps._signature if isinstance(steps, Schedule) else None


def chosen_region(function: str, lines: Sequence[int], rejections: Sequence[Rejection], number: object) -> int:
    """Of the regions with loops, which begin at `lines`."""
    if not lines:
        why = next((f"line {each.line}: {each.reason}" for each in rejections), "it has no loop over arrays")
        raise ScheduleError(f"`{function}` has nothing to schedule: {why}.")
    if number is None and len(lines) == 1:
        return 0
    if type(number) is not int or not 0 <= number < len(lines):
        listed = ", ".join(f"region={k} (line {line})" for k, line in enumerate(lines))
        problem = f"`{function}` has " + (f"{len(lines)} regions" if number is None else f"no region {number!r}")
        raise ScheduleError(f"{problem}, and a schedule is for one. `schedule` can take {listed}.")
    return number


def replayed(scop: Scop, exact: bool, script: Script, signature: tuple[Any, ...]) -> Schedule:
    with COMPILING.held:
        return Schedule(scop, replay.replay(scop, script, exact), script, signature)
