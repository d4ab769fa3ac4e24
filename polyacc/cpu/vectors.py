"""The steps of a `Vector` loop as LLVM instructions: whole, masked and scattered accesses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from ..codegen.steps import Steps, in_memory, unit_type
from ..ppcg.analysis.linear import Linear
from ..ppcg.plan.nodes import If, Let, Loop, Step, walk_steps
from ..scop.effects import Guard, Load, Store, Trap, While, rewrite_one
from ..scop.expr import BYTES, TRUE, ZERO, Expr, Substitution, all_of, conjuncts, const, make, select, var
from ..scop.names import DataName
from .demote_ints import Narrowing
from .lanes import Lanes
from .processor import host
from .vectorize import LANE, Vector, affected

_WORTH_A_BRANCH = 3


class VectorWriter:
    """The steps of one `Vector` loop. A mask is a tuple of conditions, which becomes part of each guard."""

    def __init__(self, scalars: Steps, loop: Vector, end_if: Callable[[str], None]) -> None:
        """`scalars` writes the code around the loop, and `end_if` ends the task if a subscript is out of bounds."""
        self._scalars, self._function, self._end_if = scalars, scalars.function, end_if
        self._lanes = Lanes(scalars, loop.stop.value)
        self._ahead = Substitution(loop.ahead)
        self._private = dict.fromkeys(loop.private, "")
        self._indices: dict[Expr, Expr] = {}
        """Those that depend on the lane, which are written out so that it shows how an address does."""
        self._read: set[tuple[str, Expr]] = set()
        """The elements that every lane has loaded."""
        self._written: set[tuple[str, Expr]] = set()
        """And those that every lane has stored."""

    def emit(self, steps: Iterable[Step], mask: tuple[Expr, ...] = ()) -> None:
        outer = dict(self._indices), set(self._read), set(self._written)
        with self._lanes.scope():
            for step in steps:
                self._emit(step, mask, Narrowing(self._indices))
        self._indices, self._read, self._written = outer

    def _emit(self, step: Step, mask: tuple[Expr, ...], explicit: Substitution) -> None:
        lanes, scalars = self._lanes, self._scalars
        match step:
            case Let() if lanes.varies(value := explicit(step.value)):
                self._indices[step.name] = value
            case Let():
                self._bind(step.name, scalars.value(explicit(step.value)))
            case If() if lanes.varies(condition := explicit(step.condition)):
                frozen = var(self._function.name("mask"), "i1")
                lanes.define(frozen, lanes.value(condition))
                if mask or not _is_boundary(step, condition):
                    self._in_some_lanes(step, mask, frozen)
                    return
                is_full = lanes.count(lanes.value(~frozen), "eq", 0)
                with self._function.when(is_full, lambda: self._in_some_lanes(step, mask, frozen)):
                    self.emit(step.body)
            case If():
                otherwise = (lambda: self.emit(step.otherwise, mask)) if step.otherwise else None
                with self._function.when(scalars.value(explicit(step.condition)), otherwise):
                    self.emit(step.body, mask)
            case Loop():
                start, stop, stride = (scalars.value(explicit(end)) for end in (step.start, step.stop, step.step))
                short = step.start.op == step.stop.op == "const" and step.hint != "rolled"
                hints = () if short else ['!"llvm.loop.unroll.disable"']
                with self._function.loop(start, stop, stride, hints) as position, lanes.scope():
                    self._bind(step.index, position)
                    self.emit(step.body, mask)
            case While():
                self._while(replace(step, guard=(*mask, *step.guard)), explicit)
            case Trap():
                self._trap(all_of((*mask, *map(explicit, step.guard))))
            case Load() | Store():
                guard, checks = (*mask, *map(explicit, step.guard)), tuple(map(explicit, step.in_bounds))
                if checks:
                    self._end_if(scalars.value(all_of(self._in_any_lane(all_of(guard) & ~all_of(checks)))))
                offset = explicit(step.subscripts[0])
                offset = offset * lanes.width + LANE if step.array in self._private else offset
                self._prefetch(step, offset)
                if isinstance(step, Load):
                    self._load(step, offset, all_of(guard))
                else:
                    self._store(step.array, offset, all_of(guard), explicit(step.value))
            case _:
                raise AssertionError(f"a vector loop cannot contain {step}")

    def _in_some_lanes(self, step: If, mask: tuple[Expr, ...], condition: Expr) -> None:
        with self._skipped_if_idle(step.body, all_of((*mask, condition))):
            self.emit(step.body, (*mask, condition))
        self.emit(step.otherwise, (*mask, ~condition))

    def _while(self, loop: While, explicit: Substitution) -> None:
        """Go round until no lane is active. The others keep their last values. What no lane affects stays scalar."""
        lanes, function, active = self._lanes, self._function, var(self._function.name("active"), "i1")
        loop = rewrite_one(loop, explicit)
        state = {active: (all_of(loop.guard), active & loop.again)}
        state |= {each.var: (each.initial, select(active, each.next, each.var)) for each in loop.carried}
        varying = affected([loop], lanes.varying, self._private)
        if not varying.isdisjoint(all_of((*loop.guard, loop.again)).free):
            varying.add(active.value)
        types = {name: lanes.type(name.type) if name.value in varying else name.type for name in state}
        slots = {name: function.at_entry(f"alloca {type}") for name, type in types.items()}

        def save(name: Expr, value: Expr) -> None:
            text = lanes.value(value) if name.value in varying else self._scalars.value(value)
            function.do(f"store {types[name]} {text}, ptr {slots[name]}")

        def restore(name: Expr, called: Expr) -> None:
            bind = lanes.define if name.value in varying else self._bind
            bind(called, function.let(f"load {types[name]}, ptr {slots[name]}"))

        for name, (initial, _) in state.items():
            save(name, initial)
        start, after = function.name("b"), function.name("b")
        function.jump(start)
        function.begin(start)
        with lanes.scope():
            for name in state:
                restore(name, name)
            for effect in loop.body:
                self._emit(effect, (active,), Substitution({}))
            for name, (_, following) in state.items():
                save(name, following)
            if self._scalars.trapped:
                function.leave_if(self._scalars.anyone_trapped(), after)
            function.branch(self._scalars.value(all_of(self._in_any_lane(state[active][1]))), start, after)
        function.begin(after)
        for each in loop.carried:
            restore(each.var, each.final)

    def _skipped_if_idle(self, steps: Sequence[Step], mask: Expr) -> AbstractContextManager[None]:
        """A branch around steps that take longer than its mispredictions would."""
        if sum(isinstance(step, Store) for step in walk_steps(steps)) < _WORTH_A_BRANCH:
            return nullcontext()
        return self._function.when(self._lanes.count(self._lanes.value(mask), "ne", 0))

    def _bind(self, name: Expr, value: str) -> None:
        self._indices.pop(name, None)
        self._read.clear()
        self._written.clear()
        self._lanes.define(name, None)
        self._scalars.bind(name, value)

    def _trap(self, condition: Expr) -> None:
        self._scalars.emit([Trap(self._in_any_lane(condition), 0)])

    def _in_any_lane(self, condition: Expr) -> Guard:
        if self._lanes.varies(condition):
            mask, condition = self._lanes.value(condition), var("lane.any", "i1")
            self._scalars.bind(condition, self._lanes.count(mask, "ne", 0))
        return conjuncts(condition)

    def _address(self, array: str, position: str, index_type: str = "i64") -> str:
        memory = self._scalars.memories[array]
        type = in_memory(memory.type)
        if self._private.get(array) == "":
            slots = f"[{memory.size.value} x {self._lanes.type(type)}]"
            self._private[array] = "ptr " + self._function.at_entry(f"alloca {slots}")
        base = self._private.get(array) or self._scalars.base(array)
        return self._function.let(f"getelementptr {unit_type(memory)}, {base}, {index_type} {position}")

    def _in_lane(self, array: str, offset: Expr, lane: int) -> str:
        """One lane's address."""
        own, lanes = Substitution({LANE: const(lane)})(offset), self._lanes
        position = lanes.element("i64", lanes.value(offset), lane) if lanes.varies(own) else self._scalars.value(own)
        return self._address(array, position)

    def _lowest(self, array: str, offset: Expr) -> str:
        """The address of a vector whose lanes have consecutive elements."""
        return self._in_lane(array, offset, 0 if self._direction(offset) > 0 else self._lanes.width - 1)

    def _direction(self, offset: Expr) -> int:
        """1 or -1 if the lanes have consecutive elements, and else 0."""
        moving = {term: slope for term, slope in Linear.of(offset).terms if self._lanes.varies(term)}
        return moving[LANE] if moving in ({LANE: 1}, {LANE: -1}) else 0

    def _ordered(self, element: str, vector: str, direction: int) -> str:
        """From the order of the lanes to that of memory, or back."""
        return self._lanes.shuffled(element, vector, reversed(range(self._lanes.width))) if direction < 0 else vector

    def _masked(self, array: str, offset: Expr, guard: Expr) -> tuple[str, list[str]]:
        """The end of the name of a masked access, and its arguments for where and in which lanes."""
        lanes, direction, memory = self._lanes, self._direction(offset), self._scalars.memories[array]
        if direction:
            kind, place = "p0", "ptr " + self._lowest(array, offset)
        else:
            kind = f"v{lanes.width}p0"
            place = f"{lanes.type('ptr')} {self._address(array, lanes.value(offset), lanes.type('i64'))}"
        mask = self._ordered("i1", lanes.value(guard), direction)
        arguments = [place, f"i32 {memory.unit}", f"{lanes.type('i1')} {mask}"]
        return f"{lanes.suffix(in_memory(memory.type))}.{kind}", arguments

    def _prefetch(self, access: Load | Store, offset: Expr) -> None:
        later, is_near = self._ahead(offset), self._scalars.memories[access.array].space in ("stack", "shared")
        if later is not offset and not is_near and self._direction(offset) and (access.array, offset) not in self._read:
            address = self._in_lane(access.array, later, self._lanes.width - 1)
            self._function.call("void", "llvm.prefetch.p0", f"ptr {address}", "i32 0", "i32 3", "i32 1")

    def _load(self, load: Load, offset: Expr, guard: Expr) -> None:
        lanes, let, direction = self._lanes, self._function.let, self._direction(offset)
        if not lanes.varies(offset):
            self._scalars.emit([Load(self._in_any_lane(guard), load.line, load.array, (offset,), load.result)])
            lanes.define(load.result, None)
            return
        element, align = in_memory(load.result.type), self._scalars.memories[load.array].unit
        type = lanes.type(element)
        if guard is not TRUE and not self._is_register(load.array, offset):
            suffix, where = self._masked(load.array, offset, guard)
            name = f"llvm.masked.{'load' if direction else 'gather'}.{suffix}"
            vector = self._function.call(type, name, *where, f"{type} zeroinitializer")
        elif direction:
            if not offset.varies_with(DataName):
                self._read.add((load.array, offset))
            vector = let(f"load {type}, ptr {self._lowest(load.array, offset)}, align {align}")
        else:
            addresses = [self._in_lane(load.array, offset, lane) for lane in range(lanes.width)]
            vector = lanes.joined(
                element, [let(f"load {element}, ptr {address}{_if_packed(element, align)}") for address in addresses]
            )
        vector = self._ordered(element, vector, direction)
        if element != load.result.type:
            vector = let(f"trunc {type} {vector} to {lanes.type('i1')}")
        lanes.define(load.result, vector)

    def _is_register(self, array: str, offset: Expr) -> bool:
        """Whether it is a fixed cell of a private memory, which every lane may read and write back."""
        return array in self._private and Substitution({LANE: ZERO})(offset).op == "const"

    def _may_write_back(self, array: str, offset: Expr) -> bool:
        """No other task writes what every lane has loaded, but the user's other threads may, unless it is written."""
        is_own = (array, offset) in self._read and not self._scalars.memories[array].buffer
        return is_own or (array, offset) in self._written

    def _store(self, array: str, offset: Expr, guard: Expr, value: Expr) -> None:
        lanes, function, direction = self._lanes, self._function, self._direction(offset)
        if guard is not TRUE and (self._is_register(array, offset) or self._may_write_back(array, offset)):
            old = var(function.name("old"), value.type)
            self._load(Load((), 0, array, (), old), offset, TRUE)
            guard, value = TRUE, make("select", value.type, guard, value, old)
        if guard is TRUE and self._direction(offset) and not offset.varies_with(DataName):
            self._written.add((array, offset))
        element, align = in_memory(value.type), self._scalars.memories[array].unit
        type, vector = lanes.type(element), self._ordered(element, lanes.value(make("zext", element, value)), direction)

        if value.op == "select" and array not in self._private:
            vector = lanes.opaque(element, vector)  # or else LLVM makes a masked store of it

        def plain() -> None:
            if direction:
                function.do(f"store {type} {vector}, ptr {self._lowest(array, offset)}, align {align}")
            for lane in () if direction else range(lanes.width):
                part = lanes.element(element, vector, lane)
                function.do(
                    f"store {element} {part}, ptr {self._in_lane(array, offset, lane)}{_if_packed(element, align)}"
                )

        def masked() -> None:
            suffix, where = self._masked(array, offset, guard)
            name = f"llvm.masked.{'store' if direction else 'scatter'}.{suffix}"
            function.call("void", name, f"{type} {vector}", *where)

        def unless_empty() -> None:
            with function.when(lanes.count(mask, "ne", 0)), lanes.scope():
                masked()

        if guard is TRUE:
            plain()
        elif not lanes.varies(guard):
            with function.when(self._scalars.value(guard)), lanes.scope():
                plain()
        elif direction and host().has_quick_masks:
            masked()
        else:  # Masked stores are slow here, and most masks are full or empty.
            mask = lanes.value(guard)
            with function.when(lanes.count(mask, "eq", -1), unless_empty), lanes.scope():
                plain()


def _is_boundary(step: If, condition: Expr) -> bool:
    """Whether a test of the indices, such as `i >= 1`, guards a few loads, and so is likely to pass in all the lanes.

    Those then do without masks. On an EPYC with AVX2, masked loads stream three times as slowly.
    """
    is_straight = all(isinstance(each, Let | Load | Store) for each in step.body)
    has_loads = any(isinstance(each, Load) for each in step.body)
    are_bounds = all(term.op in ("sge", "sgt", "sle", "slt") for term in conjuncts(condition))
    return is_straight and has_loads and are_bounds and not condition.varies_with(DataName)


def _if_packed(element: str, align: int) -> str:
    """The end of an access to one element, which LLVM otherwise takes to be aligned."""
    return f", align {align}" if align < BYTES[element] else ""
