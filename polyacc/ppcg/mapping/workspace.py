"""The names and memories of a kernel that is being built."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...abi.binary import Choices
from ...abi.settings import Settings
from ...scop.expr import ONE, ZERO, Expr, const, index, maximum, product, var
from ...scop.model import Scop, arrays_of
from ..plan.nodes import Kernel, Memory, Step, Triple, load, store
from ..scheduling.schedule import Node, Parallel, members_in
from .storage import MOST_ON_STACK, Layout, Storage, address, row_major


class Workspace:
    def __init__(
        self, scop: Scop, storage: Storage, node: Node, name: str, settings: Settings, lasting: dict[str, Memory]
    ) -> None:
        self.scop = scop
        self.name = name
        self.settings = settings
        self.memories: dict[str, Memory] = {}
        self._storage = storage
        self._lasting = lasting
        self._numbers = itertools.count()
        self._layouts: dict[str, Layout] = {}
        self._arrays = arrays_of(member.statement for member in members_in([node]))
        shapes = {name: storage.private_extents(name, node) for name in self._arrays if isinstance(node, Parallel)}
        self.private = {name: extents for name, extents in shapes.items() if extents is not None}
        """The temporaries of which a point needs one copy, and the shape of that."""

    def var(self, type: str) -> Expr:
        return var(f"w{next(self._numbers)}", type)

    def index(self) -> Expr:
        return index(f"k{next(self._numbers)}")

    def type_of(self, array: str) -> str:
        return self.scop.arrays[array].type

    def move(self, source: str, first: Expr | int, target: str, second: Expr | int, *guard: Expr) -> list[Step]:
        """`target[second] = source[first]`, from one of the kernel's own memories. The `guard` is on the store."""
        value = self.var(self.memories[source].type)
        return [load(source, first, value), store(target, second, value, *guard)]

    def _add(self, memory: Memory) -> str:
        name = f"{memory.space}.{next(self._numbers)}"
        self.memories[name] = memory
        return name

    def stack(self, type: str, size: int = 1) -> str:
        return self._add(Memory("stack", type, const(size)))

    def shared(self, type: str, size: int) -> str:
        return self._add(Memory("shared", type, const(size)))

    def scratch(self, number: int, type: str, size: int) -> str:
        """Shared memory that is free again after the next barrier, and so serves every reduction in turn."""
        name = f"scratch{number}.{type}.{size}"
        self.memories[name] = Memory("shared", type, const(size))
        return name

    def lasting(self, type: str, size: Expr, volatile: bool = False) -> str:
        name = f"{self.name}.{next(self._numbers)}"
        self._lasting[name] = Memory("global", type, size, volatile=volatile)
        return name

    def counter(self) -> str:
        self._lasting["status.counter"] = Memory("status", "i32", word=1 + len(self.scop.outputs))
        return "status.counter"

    def fits_stack(self, name: str) -> bool:
        size = product(self.private[name])
        return size.op == "const" and size.value <= MOST_ON_STACK

    def is_on_stack(self, name: str) -> bool:
        return name in self._layouts and self._layouts[name].memory.space == "stack"

    def _private_strides(self, name: str, unit: Expr) -> tuple[Expr, ...]:
        return (ZERO,) * self.scop.arrays[name].scope + row_major(self.private[name], unit)

    def put_on_stack(self, name: str, slot: Expr = ZERO, slots: int = 1) -> None:
        """With `slots`, a thread has that many points under way at once, and `slot` tells them apart."""
        memory = Memory("stack", self.type_of(name), product(self.private[name]) * slots)
        self._layouts[name] = Layout(memory, self._private_strides(name, const(slots)), slot)

    def put_small_on_stack(self) -> None:
        for name in filter(self.fits_stack, self.private):
            self.put_on_stack(name)

    def put_in_shared(self, name: str, slot: Expr = ZERO, slots: int = 1) -> None:
        """For a scalar of a block, or with `slots` for one of each of its points."""
        self._layouts[name] = Layout(Memory("shared", self.type_of(name), const(slots)), (), slot)

    def put_in_slabs(self, name: str, owner: Expr = ZERO, most: Expr | int = 1, owners: Expr | None = None) -> None:
        """Global memory with a copy for each owner. Given their number, the copies are interleaved for coalescing."""
        size = product(self.private[name])
        memory = Memory("global", self.type_of(name), size * most)
        unit, origin = (owners, owner) if owners else (ONE, owner * size)
        self._layouts[name] = Layout(memory, self._private_strides(name, unit), origin)

    def leave_out(self, names: Iterable[str]) -> None:
        """For temporaries whose accesses have all been redirected, so that they need no memory."""
        gone = set(names)
        self._arrays = [name for name in self._arrays if name not in gone]

    def kernel(
        self,
        line: int,
        summary: str,
        steps: Iterable[Step],
        grid: Sequence[Expr],
        threads: int,
        choices: Choices | None = None,
        block: Sequence[Expr] = (),
    ) -> Kernel:
        """A block has `threads` in a row, or at most so many in the shape `block`. Axes that are left out are 1."""
        shapes = _triple(grid), _triple(block or [const(threads)])
        return Kernel(self.name, line, summary, *shapes, threads, self.memories, self.finish(steps), choices or {})

    def finish(self, steps: Iterable[Step]) -> tuple[Step, ...]:
        """Give the remaining arrays their lasting layouts, and turn subscripts into offsets."""
        for name in self._arrays:
            layout = self._layouts[name] = self._layouts.get(name) or self._storage.lasting(name)
            memory, other = layout.memory, self._lasting.get(name)
            if memory.space in ("stack", "shared"):
                self.memories[name] = memory
            else:  # an alternative kernel may have laid it out in another way
                self._lasting[name] = replace(memory, size=maximum(memory.size, other.size)) if other else memory
        return address(steps, self._layouts)


def _triple(extents: Sequence[Expr]) -> Triple:
    x, y, z, *_ = (*extents, ONE, ONE)
    return x, y, z
