"""One kernel as an LLVM function. Each target fills in the primitives."""

from __future__ import annotations

from ..abi.target import Target
from ..ppcg.plan.async_copy import Aligned, Copy, Run, plain_accesses
from ..ppcg.plan.nodes import (
    BLOCK,
    STATUS,
    THREAD,
    Atomic,
    Kernel,
    Let,
    Loop,
    Memory,
    Plan,
    Primitive,
    Step,
    walk_steps,
)
from ..ppcg.plan.tensor_cores import LoadMatrices
from ..scop.effects import Load, Store, While, written
from ..scop.expr import BYTES, Expr, postorder
from ..scop.fastmath import DECISIVE
from ..scop.functions import ROUNDED_LIBM
from ..scop.names import HostIndex
from .steps import Steps, in_memory
from .text import Function, Module

_MOST_PARAMETERS = 400
"""A launch takes 4 KB of them."""

Signature = tuple[str | Expr, ...]
"""What the host passes, one word each: the address of a memory by its name, or a value."""


class KernelWriter(Steps):
    """Whatever is the same for all threads is computed by the host, and becomes a parameter."""

    global_pointer = "ptr"
    has_hosts_library = False

    def __init__(self, module: Module, plan: Plan, kernel: Kernel, target: Target) -> None:
        memories = {STATUS: Memory("status", "i32", volatile=True), **plan.memories, **kernel.memories}
        super().__init__(Function(module), memories)
        self.target = target
        self.kernel = kernel
        self.narrow = kernel.narrow
        self.steps = list(walk_steps(kernel.body))
        self.synchronises = any(isinstance(step, Primitive) and step.synchronises for step in self.steps)
        self._own = {step.name.value for step in self.steps if isinstance(step, Let)}
        self._may_trap = plan.may_trap
        self._parameters: dict[str | Expr, str] = {}
        self._bases: dict[str, str] = {}
        self.shared_bytes = 0
        self.library_calls: list[Expr] = []
        """Those that the kernel makes itself, and whose last bits differ between libraries."""

    def coordinate(self, kind: str, axis: int) -> str:
        """The `thread` within its block or the `block` within the grid, as an i64."""
        raise NotImplementedError

    def shared(self, memory: Memory) -> str:
        raise NotImplementedError

    def reserve_shared(self, size: int) -> int:
        """The offset of so many bytes, where all that a block shares is one piece."""
        self.shared_bytes += size
        return self.shared_bytes - size

    def copy_now(self, copy: Copy) -> None:
        function, type = self.function, self.memories[copy.target].type
        vector, source = f"<{copy.count} x {in_memory(type)}>", self.element(copy.array, *copy.subscripts)
        present, before = self.value(copy.present), function.block
        with function.when(present):
            value, loaded = function.let(f"load {vector}, {source}, align {copy.count * BYTES[type]}"), function.block
        value = function.let(f"phi {vector} [{value}, %{loaded}], [zeroinitializer, %{before}]")
        for k in range(copy.count):
            part = function.let(f"extractelement {vector} {value}, i32 {k}")
            function.do(f"store {in_memory(type)} {part}, {self.element(copy.target, copy.position + copy.shift + k)}")

    def _loop(self, loop: Loop) -> None:
        if isinstance(loop, Run):
            self._run(loop)
        else:
            super()._loop(loop)

    def _run(self, run: Run) -> None:
        """The iterations are written out. They take their elements from vectors, which are stored after the last."""
        let, count = self.function.let, run.stop.value
        types = {name: self.memories[name].type for name in plain_accesses(run.body) if name in run.arrays}
        places: dict[str, str] = {}
        vectors: dict[str, str] = {}
        for lane in range(count):
            with self.scope():
                self.bind(run.index, str(lane))
                for step in run.body:
                    if not isinstance(step, Load | Store) or not (type := types.get(name := step.array)):
                        self.emit([step])
                        continue
                    vector = f"<{count} x {type}>"
                    if name not in places:
                        places[name] = f"{self.element(name, *step.subscripts)}, align {count * BYTES[type]}"
                        vectors[name] = let(f"load {vector}, {places[name]}") if isinstance(step, Load) else "poison"
                    if isinstance(step, Load):
                        self.bind(step.result, let(f"extractelement {vector} {vectors[name]}, i32 {lane}"))
                    else:
                        element = self.typed(step.value)
                        vectors[name] = let(f"insertelement {vector} {vectors[name]}, {element}, i32 {lane}")
        for name in dict.fromkeys(step.array for step in run.body if isinstance(step, Store) and step.array in types):
            self.function.do(f"store <{count} x {types[name]}> {vectors[name]}, {places[name]}")

    def _is_aligned(self, test: Aligned) -> str:
        let, bits = self.function.let, "0"
        for start in test.starts:
            bits = let(f"or i64 {bits}, {let(f'ptrtoint {self.element(test.array, *start)} to i64')}")
        itemsize = BYTES[(memory := self.memories[test.array]).type]
        size, following = test.count * itemsize, test.starts[0][0] + itemsize // memory.unit
        aligned = let(f"icmp eq i64 {let(f'and i64 {bits}, {size - 1}')}, 0")
        return let(f"and i1 {aligned}, {self.value(test.second[0].equals(following))}")

    def define(self, parameters: list[tuple[str, str]]) -> None:
        """Finish the function, given each parameter's type with its attributes, and its name."""
        raise NotImplementedError

    def write(self) -> Signature:
        function = self.function
        if self._may_trap:
            self.trapped = function.at_entry("alloca i1")
            function.do(f"store i1 false, ptr {self.trapped}")
        for kind, names in (("thread", THREAD), ("block", BLOCK)):
            for axis, name in enumerate(names):
                self.bind(name, self.coordinate(kind, axis))
        self.emit(self.kernel.body)
        if self._may_trap:
            with function.when(function.let(f"load i1, ptr {self.trapped}")):
                function.do(f"store volatile i32 1, {self.base(STATUS)}")
        # `noalias` would let LLVM carry a value across a barrier, behind which another thread has changed it.
        changing = {STATUS} | (self._written() if self.synchronises else set())
        self.define([(self._parameter_type(key, changing), name) for key, name in self._parameters.items()])
        return tuple(self._parameters)

    def _parameter_type(self, key: str | Expr, changing: set[str]) -> str:
        if isinstance(key, Expr):
            return in_memory(key.type)
        return self.global_pointer if key in changing else f"{self.global_pointer} noalias"

    def _written(self) -> set[str]:
        stores = written(step for step in self.steps if isinstance(step, Store | While))
        return stores | {step.array for step in self.steps if isinstance(step, Atomic)}

    def _parameter(self, key: str | Expr) -> str:
        return self._parameters.setdefault(key, f"%a{len(self._parameters)}")

    def outside(self, node: Expr) -> str | None:
        if not node.varies_only_with(HostIndex) or not node.free.isdisjoint(self._own):
            return None
        is_offset = node.op == "add" and node.args[1].op == "const"
        if is_offset or (node.args and len(self._parameters) > _MOST_PARAMETERS):
            return None
        if not self.has_hosts_library and any(each.flags & DECISIVE for each in postorder([node])):
            return None
        name = self._parameter(node)
        return self.function.at_entry(f"trunc i8 {name} to i1") if node.type == "i1" else name

    def _compute(self, node: Expr, args: list[str]) -> str:
        if node.op == "call" and node.value in ROUNDED_LIBM and not self.has_hosts_library:
            self.library_calls.append(node)
        return super()._compute(node, args)

    def base(self, memory: str) -> str:
        if memory not in self._bases:
            self._bases[memory] = self._new_base(memory, self.memories[memory])
        return self._bases[memory]

    def _new_base(self, name: str, memory: Memory) -> str:
        if memory.space == "stack":
            return "ptr " + self.function.at_entry(f"alloca [{memory.size.value} x {in_memory(memory.type)}]")
        return self.shared(memory) if memory.space == "shared" else f"{self.global_pointer} {self._parameter(name)}"

    def special(self, step: Step) -> None:
        """A target adds the primitives that it has."""
        match step:
            case Copy():
                self.copy_now(step)
            case LoadMatrices():
                self.emit(step.spelled_out())
            case Aligned():
                self.bind(step.result, self._is_aligned(step))
            case _:
                raise AssertionError(f"a kernel cannot contain {step}")
