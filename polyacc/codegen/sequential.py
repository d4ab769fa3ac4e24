"""A region as it was written, for one thread of the host. It assumes nothing, and checks every subscript."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..abi.binary import Failure, Sequential
from ..ppcg.mapping.storage import row_major
from ..ppcg.plan.nodes import Memory, Plan, Primitive, Step
from ..scop.effects import Allocate, Carried, Effect, For, Guard, Load, Store, Trap, While, operands, rewrite
from ..scop.expr import BYTES, FALSE, Expr, all_of, any_of, const, dot, maximum, postorder, product, var
from ..scop.floats import Double, volume
from ..scop.interface import Source
from ..scop.memory import element_strides
from ..scop.reader import Unassuming, read
from . import native
from .host import HeapHostWriter
from .text import Module
from .values import DIVISIONS


def build_sequential(source: Source, use_isl: bool, begin: Callable[[str], None]) -> Sequential:
    """A job for the compile worker."""
    begin("translate")
    names = (buffer.name for buffer in (*source.interface.buffers, *source.locals))
    return compile_sequential(source, *read(source, {name: name for name in names}))


def compile_sequential(source: Source, effects: Sequence[Effect], outputs: Sequence[Expr]) -> Sequential:
    plain = Unassuming()
    effects, outputs = rewrite(effects, plain), tuple(map(plain, outputs))
    lowering = _Lowering(source, [*operands(effects), *outputs])
    steps = tuple(lowering.steps(effects))
    plan = Plan(source.interface, (), (), lowering.memories, steps, outputs, const(0, "double"), ())
    module = Module()
    _Writer(module, plan, {}).write()
    return Sequential(native.host_object(str(module), 1, portable=True), tuple(lowering.failures))


def tested_for_zero(trap: Trap) -> Expr | None:
    """`x`, if the trap's last condition is `x == 0`."""
    test = trap.guard[-1] if trap.guard else FALSE
    return test.args[0] if test.op in ("eq", "foeq") and test.args[1] is const(0, test.args[1].type) else None


@dataclass(frozen=True, eq=False)
class _Fail(Primitive):
    condition: Expr
    status: int


@dataclass(frozen=True, eq=False)
class _Reallocate(Primitive):
    guard: Guard
    array: str
    size: Expr
    status: int


class _Lowering:
    """To steps: each loop becomes a `While`, and each access gets its check and one offset."""

    def __init__(self, source: Source, values: Sequence[Expr]) -> None:
        self.failures: list[Failure] = []
        buffers = [replace(b, alignment=1) if b.layout == "A" else b for b in source.interface.buffers]
        self.memories = {b.name: Memory("argument", b.type, buffer=b) for b in buffers}
        self.memories |= {b.name: Memory("global", b.type) for b in source.locals}
        self._parts = {b.name: (const(b.parts),) * (b.parts > 1) for b in (*source.interface.buffers, *source.locals)}
        self._shapes: dict[str, tuple[Guard, tuple[Expr, ...], Sequence[Expr]]] = {
            b.name: ((), b.shape + self._parts[b.name], element_strides(b)) for b in buffers
        }
        """When each array exists, its extents and its strides."""
        self._divisors = {node.args[1] for node in postorder(values) if node.op in ("fdiv", *DIVISIONS)}

    def _status(self, cause: str, line: int, array: str = "") -> int:
        if (failure := Failure(cause, line, array)) not in self.failures:
            self.failures.append(failure)
        return self.failures.index(failure) + 1

    def steps(self, effects: Iterable[Effect]) -> Iterator[Step]:
        for effect in effects:
            match effect:
                case Trap():
                    cause = "division" if tested_for_zero(effect) in self._divisors else "raise"
                    yield _Fail(all_of(effect.guard), self._status(cause, effect.line))
                case Allocate():
                    yield from self._allocation(effect)
                case Load() | Store():
                    exists, extents, strides = self._shapes[effect.array]
                    outside = any_of((s < 0) | (s >= n) for s, n in zip(effect.subscripts, extents, strict=True))
                    status = self._status("bounds", effect.line, effect.array)
                    yield _Fail(all_of(effect.guard) & (outside | ~all_of(exists)), status)
                    offset = dot(effect.subscripts, strides)
                    yield replace(effect, subscripts=(offset,))
                case For() | While():
                    loop = _as_while(effect) if isinstance(effect, For) else effect
                    yield replace(loop, body=tuple(self.steps(loop.body)))  # type: ignore[arg-type]

    def _allocation(self, allocation: Allocate) -> Iterator[Step]:
        name, guard = allocation.array, allocation.guard
        extents = tuple(maximum(extent, 0) for extent in allocation.extents) + self._parts[name]
        self._shapes[name] = guard, extents, row_major(extents)
        status = self._status("memory", allocation.line, name)
        yield _Fail(all_of(guard) & (Double(volume(extents)) > 2**56), status)
        yield _Reallocate(guard, name, product(extents) * BYTES[self.memories[name].type] + 1, status)


def _as_while(loop: For) -> While:
    counter = Carried(loop.index, loop.start, loop.index + 1, var(f"{loop.index.value}.end", "i64"))
    guard = (*loop.guard, loop.start < loop.stop)
    return While(guard, loop.line, counter.next < loop.stop, (*loop.carried, counter), loop.body)


class _Writer(HeapHostWriter):
    def special(self, step: Step) -> None:
        if isinstance(step, _Reallocate):
            with self._guarded(step.guard):
                self.function.call("void", "free", f"ptr {self.global_address(step.array)}")
                self._allocate(step.array, self.value(step.size), step.status)
        elif isinstance(step, _Fail) and step.condition is not FALSE:
            self.fail_if(self.value(step.condition), step.status)

    def write(self) -> None:
        self._clear_addresses()
        self.emit(self.plan.host)
        self.write_outputs()
        self._free_and_return(self.arrive())
        self.function.define("i32 @run(ptr %frame)")
