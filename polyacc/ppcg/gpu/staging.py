"""A tile of an operand on its way from global memory, through registers, to shared memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...scop.effects import accesses
from ...scop.expr import Expr, conjuncts
from ..operands import Operand
from ..plan import THREAD, Let, Step, load, store, unrolled
from ..scan import Scanner
from ..strides import stride
from ..workspace import Workspace
from .shapes import Shape


@dataclass(frozen=True)
class Side:
    """The range of one index that a tile covers."""

    origin: Expr
    length: int


class Stage:
    """Neighbouring threads fetch neighbouring elements. Where no point needs an element, its place holds garbage."""

    def __init__(
        self, space: Workspace, operand: Operand, sides: Mapping[Expr, Side], shape: Shape, scanner: Scanner
    ) -> None:
        self._space, self._operand, self._shape = space, operand, shape
        self._sides = {name: side for name, side in sides.items() if name.value in operand.indices}
        self._loads = list(accesses(operand.loads))
        self._across, self._along = sorted(
            self._sides, key=lambda name: -sum(stride(access, name.value, space.scop.arrays) for access in self._loads)
        )
        self._slow, self._fast = (self._across, self._along) if shape.follows_memory else self._sides
        self._pitch = shape.pitch(self._sides[self._fast].length, operand.value.type)
        self._memory = space.shared(operand.value.type, self._sides[self._slow].length * self._pitch)
        self._turns = self._sides[self._slow].length * self._sides[self._fast].length // shape.size
        self._registers = {result: space.stack(result.type, self._turns) for result in operand.results}
        self._needed = scanner.knowing(*self._sides).guard([operand.instance.points])[0]

    def _each_turn(self, origins: Mapping[Expr, Expr], steps: Callable[[Expr, dict[Expr, Expr]], list[Step]]) -> Step:
        turn, length = self._space.index(), self._sides[self._along].length
        offsets = {
            self._along: THREAD[0] % length,
            self._across: THREAD[0] // length + turn * (self._shape.size // length),
        }
        bind = [Let(name, origins.get(name, side.origin) + offsets[name]) for name, side in self._sides.items()]
        return unrolled(turn, self._turns, [*bind, *steps(turn, offsets)])

    def fetch(self, origins: Mapping[Expr, Expr] | None = None) -> Step:
        """Start the loads, by default of the current tile. Nothing waits for them before `deposit`."""
        loads = [replace(access, guard=conjuncts(self._needed, *access.guard)) for access in self._loads]
        return self._each_turn(
            origins or {},
            lambda turn, _: [*loads, *(store(kept, turn, result) for result, kept in self._registers.items())],
        )

    def deposit(self) -> Step:
        return self._each_turn(
            {},
            lambda turn, offsets: [
                *(load(kept, turn, result) for result, kept in self._registers.items()),
                store(self._memory, self._position(offsets), self._operand.value),
            ],
        )

    def read(self, offsets: Mapping[Expr, Expr], result: Expr) -> Step:
        return load(self._memory, self._position(offsets), result)

    def _position(self, offsets: Mapping[Expr, Expr]) -> Expr:
        return offsets[self._slow] * self._pitch + offsets[self._fast]
