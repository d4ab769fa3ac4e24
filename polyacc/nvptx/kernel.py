"""The primitives of a kernel, as NVPTX has them."""

import itertools

from ..codegen.kernel import KernelWriter
from ..codegen.steps import in_memory
from ..ppcg.plan import MatrixProduct, Memory
from ..scop.expr import FLOATS, bits


class PtxKernelWriter(KernelWriter):
    global_pointer = "ptr addrspace(1)"

    def library_function(self, name: str) -> str:
        return f"__nv_{name}"

    def coordinate(self, kind: str, axis: int) -> str:
        register = f"llvm.nvvm.read.ptx.sreg.{'tid' if kind == 'thread' else 'ctaid'}.{'xyz'[axis]}"
        value = self.function.call("i32", register)
        extent = (self.kernel.block if kind == "thread" else self.kernel.grid)[axis]
        if extent.op == "const":
            self.function.call(
                "void", "llvm.assume", f"i1 {self.function.let(f'icmp ult i32 {value}, {extent.value}')}"
            )
        return self.function.let(f"zext i32 {value} to i64")

    def shared(self, memory: Memory) -> str:
        if self.kernel.dynamic_shared_bytes:
            self.function.module.add("@dynamic_shared = external addrspace(3) global [0 x i8], align 16")
            address = f"getelementptr i8, ptr addrspace(3) @dynamic_shared, i64 {self.reserve_shared(memory)}"
            return f"ptr addrspace(3) {self.function.at_entry(address)}"
        name = f"@{self.kernel.name}{self.function.name('_shared')}"
        type = f"[{memory.size.value} x {in_memory(memory.type)}]"
        self.function.module.add(f"{name} = internal addrspace(3) global {type} undef, align 16")
        return f"ptr addrspace(3) {name}"

    def barrier(self) -> None:
        self.function.call("void", "llvm.nvvm.barrier0")

    def fence(self) -> None:
        self.function.do('call void asm sideeffect "fence.acq_rel.gpu;", "~{memory}"()')

    def shuffle(self, type: str, value: str, mask: str) -> str:
        let, integer = self.function.let, f"i{bits(type)}"
        value = let(f"bitcast {type} {value} to {integer}") if type in FLOATS else value
        wide = value if integer == "i64" else let(f"zext {integer} {value} to i64")
        mask, result = let(f"trunc i64 {mask} to i32"), "0"
        for shift in range(0, bits(type), 32):
            half = let(f"trunc i64 {let(f'lshr i64 {wide}, {shift}')} to i32")
            theirs = self.function.call(
                "i32", "llvm.nvvm.shfl.sync.bfly.i32", "i32 -1", f"i32 {half}", f"i32 {mask}", "i32 31"
            )
            placed = let(f"shl i64 {let(f'zext i32 {theirs} to i64')}, {shift}")
            result = let(f"or i64 {result}, {placed}")
        result = result if integer == "i64" else let(f"trunc i64 {result} to {integer}")
        return let(f"bitcast {integer} {result} to {type}") if type in FLOATS else result

    def multiply_matrices(self, product: MatrixProduct) -> None:
        """With the instruction for 16 rows where the chip has it, and else with the one for 8."""
        function, rows = self.function, 2 if self.target.chip.architecture >= 90 else 1
        registers = (f"${k}" for k in itertools.count())
        groups = ("{" + ", ".join(itertools.islice(registers, count)) + "}" for count in (2 * rows, rows, 1, 2 * rows))
        instruction = f"mma.sync.aligned.m{8 * rows}n8k4.row.col.f64.f64.f64.f64 {', '.join(groups)};"
        constraints, result = (
            ",".join(["=d"] * 2 * rows + ["d"] * (3 * rows + 1)),
            f"{{{', '.join(['double'] * 2 * rows)}}}",
        )
        for row, column in itertools.product(range(0, 4, rows), range(4)):
            cells = [self.element(product.sum, 8 * (row + r) + 2 * column + e) for r in range(rows) for e in range(2)]
            factors = [*(self.element(product.left, row + r) for r in range(rows)), self.element(product.right, column)]
            args = ", ".join(f"double {function.let(f'load double, ptr {address}')}" for address in factors + cells)
            sums = function.let(
                f'call {result} asm "{instruction}", "{constraints}"({args}) convergent nounwind memory(none)'
            )
            for k, cell in enumerate(cells):
                function.do(f"store double {function.let(f'extractvalue {result} {sums}, {k}')}, ptr {cell}")

    def define(self, parameters: list[tuple[str, str]]) -> None:
        self.function.do("ret void")
        name, module = self.kernel.name, self.function.module
        self.function.define(f"ptx_kernel void @{name}({', '.join(map(' '.join, parameters))}) convergent")
        # The old spelling of this bound, as the attribute means nothing before LLVM 21.
        bound = module.metadata(f"ptr @{name}", '!"maxntidx"', f"i32 {self.kernel.most_threads}")
        module.add(f"!nvvm.annotations = !{{{bound}}}")
