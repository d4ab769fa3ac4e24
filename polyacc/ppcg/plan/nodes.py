"""A plan: a host program and its kernels, as structured code with nothing polyhedral left in it.

Loads and stores have one subscript, an offset into a `Memory`. A var or an index can be used
by the steps that follow its definition in the same list, and by all that is nested in them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

from ...abi.binary import Choices, LoopNote, Transfer
from ...scop.effects import Effect, Load, Store, While, may_trap, operands
from ...scop.expr import BYTES, FALSE, ONE, TRUE, ZERO, Expr, index, lift, var
from ...scop.interface import Assumption, Buffer, Interface

THREAD = tuple(index(f"thread.{axis}") for axis in "xyz")
BLOCK = tuple(index(f"block.{axis}") for axis in "xyz")
Triple = tuple[Expr, Expr, Expr]
Hint = Literal["", "unroll", "rolled"]
Addressing = Callable[[str, tuple[Expr, ...]], tuple[Expr, ...]]
"""From an array and subscripts to the one offset in its memory."""

_MOST_STATIC_SHARED_BYTES = 48 << 10

STATUS = ".status"
"""The memory that holds the end of the frame: the trap flag, the outputs, and then a counter that starts at 0.
On a device, the flags of convergence loops follow.

Like every memory that is not one of the SCoP's arrays, it has a dot in its name, which no array has.
"""


@dataclass(frozen=True, eq=False)
class Memory:
    space: Literal["argument", "status", "global", "shared", "stack"]
    """The first three outlive a kernel. `shared` belongs to a block and `stack` to a thread."""
    type: str
    size: Expr = ONE
    buffer: Buffer | None = None
    word: int = 0
    """Where in `STATUS` it lies."""
    volatile: bool = False
    """Whether other blocks write it while the kernel runs."""
    within: str = ""
    """The memory whose allocation it takes over, if it has none of its own."""

    @property
    def unit(self) -> int:
        """The bytes that an offset in it counts, and that its elements are aligned to."""
        return self.buffer.unit if self.buffer else BYTES[self.type]

    @property
    def padded_bytes(self) -> int:
        """For a constant size, so that what follows it is aligned for vectors."""
        return int(-(-self.size.value * BYTES[self.type] // 16) * 16)


@dataclass(frozen=True, eq=False)
class Let:
    name: Expr
    value: Expr


@dataclass(frozen=True, eq=False)
class Loop:
    index: Expr
    start: Expr
    stop: Expr
    body: tuple[Step, ...]
    step: Expr = ONE
    hint: Hint = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenLoop(Loop):
    """A loop whose length the data decides."""

    line: int
    until: Expr = FALSE
    """It also ends after an iteration in which this holds."""
    is_bounded: bool = False
    """Whether it stays within an array, and so ends even on the garbage that follows a trap."""


@dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    body: tuple[Step, ...]
    otherwise: tuple[Step, ...] = ()


class Once(If):
    """Exactly one thread of a launch runs its body. A kernel has at most one."""


class Finally(Once):
    """That is after all the blocks have done their part."""


class Primitive:
    """A step that targets spell in their own ways. Its `str` is its line in a listing."""

    synchronises: ClassVar[bool] = False
    """Whether threads wait for one another in it."""

    def addressed(self, offset: Addressing) -> Primitive:
        return self


@dataclass(frozen=True, eq=False)
class Atomic(Primitive):
    """`array[offset] = op(array[offset], value)` in one piece. `result` gets the old value.

    A float64 `value` may go with an array of float32.
    """

    op: str
    array: str
    subscripts: tuple[Expr, ...]
    value: Expr
    result: Expr | None = None

    def addressed(self, offset: Addressing) -> Atomic:
        return replace(self, subscripts=offset(self.array, self.subscripts))

    def __str__(self) -> str:
        return f"atomic {self.op}({self.array}{list(self.subscripts)}, {self.value})"


@dataclass(frozen=True, eq=False)
class Barrier(Primitive):
    """All the threads of the block wait for one another."""

    synchronises = True

    def __str__(self) -> str:
        return "barrier"


class WarpBarrier(Barrier):
    """Only those of the warp do. A kernel that has one has no other step that synchronises."""

    def __str__(self) -> str:
        return "warp barrier"


@dataclass(frozen=True, eq=False)
class Fence(Primitive):
    """Other blocks see the thread's earlier accesses before its later ones."""

    def __str__(self) -> str:
        return "fence"


@dataclass(frozen=True, eq=False)
class Shuffle(Primitive):
    """`result` is the `value` of the thread whose place in the warp is ours xor `mask`. The whole block takes part."""

    result: Expr
    value: Expr
    mask: Expr
    synchronises = True

    def __str__(self) -> str:
        return f"{self.result} = shuffle({self.value}, {self.mask})"


class Pause(Primitive):
    """In a host loop: the arrays are as after some iterations of the source's loop, so signal handlers may run."""

    def __str__(self) -> str:
        return "pause for signals"


@dataclass(frozen=True, eq=False)
class Poll(Primitive):
    """In a host loop: if it `is_due`, wait for the device. `result` is whether the `flag` is then set, or a trap's."""

    result: Expr
    flag: str
    is_due: Expr

    def __str__(self) -> str:
        return f"{self.result} = now and then, wait and see whether {self.flag} is set or a kernel has trapped"


@dataclass(frozen=True, eq=False)
class Kernel:
    """As a step of the host program, one launch. On the CPU a block is a task for one thread."""

    name: str
    line: int
    summary: str
    grid: Triple
    block: Triple
    most_threads: int
    memories: Mapping[str, Memory]
    """Those that live no longer than the kernel."""
    body: tuple[Step, ...]
    choices: Choices = field(default_factory=dict)
    """The settings that it was made with, as far as they have an effect on it."""
    narrow: frozenset[Expr] = frozenset()
    """The operations whose integers all fit in 32 bits, and the indices whose loops do."""
    whole_grid: Triple | None = None
    """If it is launched in slices, all of them together."""
    plain_body: tuple[Step, ...] = ()
    """One with the same traps, to take a precheck from if the real body cannot be sliced."""
    least_blocks: int = 0
    """If set, a multiprocessor has to hold only so many at once, and ptxas may use the registers that this leaves."""

    @property
    def dynamic_shared_bytes(self) -> int:
        """Past a limit, shared memory cannot be declared, and the launch has to ask for it."""
        size = sum(memory.padded_bytes for memory in self.memories.values() if memory.space == "shared")
        return size if size > _MOST_STATIC_SHARED_BYTES else 0


Step = Effect | Let | Loop | If | Primitive | Kernel


@dataclass(frozen=True, eq=False)
class Plan:
    interface: Interface
    assumptions: tuple[Assumption, ...]
    transfers: tuple[Transfer, ...]
    memories: Mapping[str, Memory]
    host: tuple[Step, ...]
    outputs: tuple[Expr | None, ...]
    work: Expr
    """Roughly how many statement instances run, as a double."""
    loops: tuple[LoopNote, ...]
    prechecks: Expr = FALSE
    """When a device that works in place finds the traps beforehand, so that nothing needs saving."""
    written_late: frozenset[Buffer] = frozenset()
    """Those that its kernels leave as they are if any traps."""

    @property
    def kernels(self) -> list[Kernel]:
        return kernels_in(self.host)

    @cached_property
    def may_trap(self) -> bool:
        return launches_may_trap(self.host)

    @property
    def flags(self) -> list[str]:
        """Those of its convergence loops on a device."""
        return [step.flag for step in walk_steps(self.host) if isinstance(step, Poll)]

    @property
    def spoilable(self) -> list[Transfer]:
        """The transfers of the old values that a trap may find overwritten."""
        changed = (each for each in self.transfers if each.written and not each.buffer.is_new)
        return [each for each in changed if self.may_trap and each.buffer not in self.written_late]

    @property
    def status_words(self) -> int:
        """Of `STATUS`, or 0 if that is not needed."""
        used = [memory.word + 1 for memory in self.memories.values() if memory.space == "status"]
        return max([len(self.outputs) + 2, *used]) if used or self.may_trap else 0


def walk_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps and those nested in their loops and branches, but not in kernels."""
    for step in steps:
        yield step
        if isinstance(step, Loop | If):
            yield from walk_steps(step.body + (step.otherwise if isinstance(step, If) else ()))


def kernels_in(steps: Iterable[Step]) -> list[Kernel]:
    return [step for step in walk_steps(steps) if isinstance(step, Kernel)]


def launches_may_trap(host: Iterable[Step]) -> bool:
    steps = (step for kernel in kernels_in(host) for step in walk_steps(kernel.body))
    return may_trap(step for step in steps if isinstance(step, Effect))


def own_operands(step: Step) -> list[Expr]:
    """The expressions that a step evaluates, without those of the steps nested in it."""
    if isinstance(step, Let):
        return [step.value]
    if isinstance(step, Loop):
        return [step.start, step.stop, step.step, *([step.until] if isinstance(step, OpenLoop) else [])]
    if isinstance(step, Effect):
        return list(operands([replace(step, body=()) if isinstance(step, While) else step]))
    fields = (value if isinstance(value, tuple) else (value,) for value in vars(step).values())
    return [value for each in fields for value in each if isinstance(value, Expr)]


def map_steps(steps: Iterable[Step], change: Callable[[Step], Iterable[Step] | None]) -> tuple[Step, ...]:
    """Replace each step by those that `change` gives. With None it stays, and those nested in it are offered."""
    mapped: list[Step] = []
    for step in steps:
        if (new := change(step)) is not None:
            mapped += new
        elif isinstance(step, If):
            mapped.append(type(step)(step.condition, map_steps(step.body, change), map_steps(step.otherwise, change)))
        else:
            mapped.append(replace(step, body=map_steps(step.body, change)) if isinstance(step, Loop) else step)
    return tuple(mapped)


@dataclass(frozen=True)
class Surroundings:
    """Of a launch in the host program, from the outermost inwards."""

    bindings: tuple[Loop | Let, ...] = ()
    conditions: tuple[Expr, ...] = ()
    """Under which it is reached."""

    @property
    def loops(self) -> list[Loop]:
        return [binding for binding in self.bindings if isinstance(binding, Loop)]


def map_launches(
    steps: Iterable[Step], change: Callable[[Kernel, Surroundings], Step], around: Surroundings | None = None
) -> tuple[Step, ...]:
    """Replace each kernel of a host program."""
    bindings, conditions = (around.bindings, around.conditions) if around else ((), ())

    def inside(body: Iterable[Step], condition: Expr, *loop: Loop) -> tuple[Step, ...]:
        return map_launches(body, change, Surroundings((*bindings, *loop), (*conditions, condition)))

    mapped: list[Step] = []
    for step in steps:
        match step:
            case Kernel():
                step = change(step, Surroundings(bindings, conditions))
            case Loop():
                step = replace(step, body=inside(step.body, step.start < step.stop, step))
            case If():
                step = If(step.condition, inside(step.body, step.condition), inside(step.otherwise, ~step.condition))
            case Let():
                bindings += (step,)
        mapped.append(step)
    return tuple(mapped)


def when(condition: Expr, steps: Iterable[Step]) -> list[Step]:
    body = tuple(steps)
    return list(body) if condition is TRUE or not body else [] if condition is FALSE else [If(condition, body)]


def unless_set(flag: str, kernel: Kernel) -> Kernel:
    """The kernel does nothing if a word is not 0. All its threads have to see the same value there."""
    fetch = load(flag, 0, var(f"{flag}.{kernel.name}", "i32"))
    return replace(kernel, body=(fetch, If(fetch.result.equals(0), kernel.body)))


def for_range(name: Expr, start: Expr | int, stop: Expr | int, steps: Iterable[Step], step: Expr | int = 1) -> Loop:
    return Loop(name, lift(start), lift(stop), tuple(steps), lift(step))


def rolled(name: Expr, start: Expr | int, stop: Expr | int, steps: Iterable[Step], step: Expr | int = 1) -> Loop:
    """A loop that LLVM is to leave as it is."""
    return replace(for_range(name, start, stop, steps, step), hint="rolled")


def unrolled(name: Expr, count: int, steps: Iterable[Step]) -> Loop:
    return replace(for_range(name, 0, count, steps), hint="unroll")


def over_box(names: Sequence[Expr], extents: Sequence[Expr | int], steps: list[Step], hint: Hint = "") -> list[Step]:
    """A nest of loops from zero, with the first of `names` outermost."""
    for name, extent in zip(reversed(names), reversed(extents), strict=True):
        steps = [Loop(name, ZERO, lift(extent), tuple(steps), hint=hint)]
    return steps


def load(memory: str, offset: Expr | int, result: Expr, *guard: Expr) -> Load:
    return Load(tuple(term for term in guard if term is not TRUE), 0, memory, (lift(offset),), result)


def store(memory: str, offset: Expr | int, value: Expr, *guard: Expr) -> Store:
    return Store(tuple(term for term in guard if term is not TRUE), 0, memory, (lift(offset),), value)
