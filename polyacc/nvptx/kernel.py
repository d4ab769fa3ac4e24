"""The primitives of a kernel, as NVPTX has them."""

import math
from collections.abc import Callable

from ..codegen.kernel import KernelWriter
from ..codegen.steps import in_memory
from ..ppcg.plan.async_copy import VECTOR_BYTES, AwaitCopies, Copy, GroupCopies
from ..ppcg.plan.nodes import Atomic, Barrier, Fence, Memory, Shuffle, Step, WarpBarrier
from ..ppcg.plan.tensor_cores import LoadMatrices, MatrixProduct
from ..scop.expr import BYTES, FALSE, FLOATS, ONE, ZERO, Expr, bits, const, make, power_of_two, select
from ..scop.functions import LIBM
from .library import LIBDEVICE, corrected
from .mma import load_matrices, multiply_matrices

_UNFLUSHED = 2.0**-101
"""Adding a float32 of this magnitude gives no subnormal number, and rounds one away."""
_SHORTENINGS = {
    ("float16", "float"): ("cvt.rn.f16.f32", 70),
    ("float16", "double"): ("cvt.rn.f16.f64", 70),
    ("bfloat16", "float"): ("cvt.rn.bf16.f32", 80),
}
"""Each instruction, and its first architecture. Those for 8 bits saturate, where `ml_dtypes` overflows."""


class PtxKernelWriter(KernelWriter):
    global_pointer = "ptr addrspace(1)"
    library_prefix = LIBDEVICE
    converts_halves = True

    def convert_narrow(self, node: Expr, operand: str, value: Callable[[Expr], str], lanes: int = 0) -> str:
        source = node.args[0].type
        instruction, architecture = _SHORTENINGS.get((node.value, source), ("", math.inf))
        if self.target.chip.architecture < architecture:
            return super().convert_narrow(node, operand, value, lanes)
        assembly = f'asm "{instruction} $0, $1;", "=h,{source[0]}"({source} {operand})'
        return self.function.let(f"call i16 {assembly} nounwind memory(none)")

    def _call(self, node: Expr, args: list[str]) -> str:
        result = super()._call(node, args)
        return corrected(self, node, args, result) if node.value in LIBM else result

    def _atomic(self, step: Atomic) -> None:
        """`atom.global.add.f32` flushes subnormal numbers to zero, which only shows if the term is tiny."""
        value = self._operand(step)
        if (step.op, value.type) != ("fadd", "float") or self.memories[step.array].space == "shared":
            return super()._atomic(step)
        assert not step.result
        function, term, pointer = self.function, self.value(value), self.element(step.array, *step.subscripts)
        is_tiny = make("folt", "i1", make("call", "float", value, value="fabs"), const(_UNFLUSHED, "float"))

        def by_instruction() -> None:  # some versions of LLVM would make a loop of `atomicrmw`
            address = function.let(f"ptrtoint {pointer} to i64")
            self._ordered("red.global.add.f32 [$0], $1", "l,f,", f"i64 {address}", f"float {term}")

        with function.when(self.value(is_tiny), by_instruction):
            self._add_by_swapping(pointer, term)

    def _add_by_swapping(self, pointer: str, term: str) -> None:
        """A term that changes nothing, as most zeros do, only loads."""
        function, let = self.function, self.function.let
        again, after = function.name("b"), function.name("b")
        function.jump(again)
        function.begin(again)
        old = let(f"load atomic i32, {pointer} monotonic, align 4")
        total = let(f"fadd float {let(f'bitcast i32 {old} to float')}, {term}")
        new = let(f"bitcast float {total} to i32")
        function.leave_if(let(f"icmp eq i32 {old}, {new}"), after)
        outcome = let(f"cmpxchg {pointer}, i32 {old}, i32 {new} monotonic monotonic")
        function.branch(let(f"extractvalue {{ i32, i1 }} {outcome}, 1"), after, again)
        function.begin(after)

    def coordinate(self, kind: str, axis: int) -> str:
        register = f"llvm.nvvm.read.ptx.sreg.{'tid' if kind == 'thread' else 'ctaid'}.{'xyz'[axis]}"
        value = self.function.call("i32", register)
        extent = (self.kernel.block if kind == "thread" else self.kernel.grid)[axis]
        if extent.op == "const":
            within = self.function.let(f"icmp ult i32 {value}, {extent.value}")
            self.function.call("void", "llvm.assume", f"i1 {within}")
        return self.function.let(f"zext i32 {value} to i64")

    def shared(self, memory: Memory) -> str:
        if self.kernel.dynamic_shared_bytes:
            self.function.module.add("@dynamic_shared = external addrspace(3) global [0 x i8], align 16")
            address = (
                f"getelementptr i8, ptr addrspace(3) @dynamic_shared, i64 {self.reserve_shared(memory.padded_bytes)}"
            )
            return f"ptr addrspace(3) {self.function.at_entry(address)}"
        name = f"@{self.kernel.name}{self.function.name('_shared')}"
        type = f"[{memory.size.value} x {in_memory(memory.type)}]"
        self.function.module.add(f"{name} = internal addrspace(3) global {type} undef, align 16")
        return f"ptr addrspace(3) {name}"

    def special(self, step: Step) -> None:
        match step:
            case WarpBarrier():
                self.function.call("void", "llvm.nvvm.bar.warp.sync", "i32 -1")
            case Barrier():
                self.function.call("void", "llvm.nvvm.barrier0")
            case Fence():
                self._ordered("fence.acq_rel.gpu")
            case Shuffle():
                self.bind(step.result, self._shuffle(step.value.type, self.value(step.value), self.value(step.mask)))
            case MatrixProduct():
                multiply_matrices(self, step)
            case LoadMatrices():
                load_matrices(self, step)
            case Copy(is_async=True):
                self._start_copy(step)
            case GroupCopies():
                self._ordered("cp.async.commit_group")
            case AwaitCopies():
                self._ordered(f"cp.async.wait_group {step.pending}")
            case _:
                super().special(step)

    def _in_32_bits(self, node: Expr, args: list[str]) -> str:
        """A GPU has no divider. A divisor that the host knows becomes a multiplier and a shift."""
        parts = _reciprocal(node.args[1]) if node.op in ("udiv", "urem") and node.args[1].op != "const" else ()
        if not parts or not all(map(self.outside, parts)):
            return super()._in_32_bits(node, args)
        let, (multiplier, shift) = self.function.let, map(self.value, parts)
        dividend, divisor_text = (let(f"trunc i64 {arg} to i32") for arg in args)
        wide = (let(f"zext i32 {factor} to i64") for factor in (let(f"shl i32 {dividend}, 1"), multiplier))
        high = let(f"trunc i64 {let('lshr i64 ' + let('mul i64 ' + ', '.join(wide)) + ', 32')} to i32")
        result = let(f"lshr i32 {high}, {shift}")
        if node.op == "urem":
            result = let(f"sub i32 {dividend}, {let(f'mul i32 {result}, {divisor_text}')}")
        return let(f"sext i32 {result} to i64")

    def _ordered(self, instruction: str, constraints: str = "", *args: str) -> None:
        """An instruction across which no access of memory may move."""
        self.function.do(f'call void asm sideeffect "{instruction};", "{constraints}~{{memory}}"({", ".join(args)})')

    def _start_copy(self, copy: Copy) -> None:
        """Whole vectors go past the L1 cache. Single elements need it, as other copies share their sectors."""
        let, itemsize = self.function.let, BYTES[self.memories[copy.target].type]
        first, size = let(f"ptrtoint {self.element(copy.target, copy.position)} to i32"), copy.count * itemsize
        target = let(f"add i32 {first}, {let(f'trunc {self.typed(copy.shift * itemsize)} to i32')}")
        source = let(f"ptrtoint {self.element(copy.array, *copy.subscripts)} to i64")
        read = let(f"select i1 {self.value(copy.present)}, i32 {size}, i32 0")
        instruction = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global [$0], [$1], {size}, $2"
        self._ordered(instruction, "r,l,r,", f"i32 {target}", f"i64 {source}", f"i32 {read}")

    def _shuffle(self, type: str, value: str, mask: str) -> str:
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

    def define(self, parameters: list[tuple[str, str]]) -> None:
        self.function.do("ret void")
        name, module = self.kernel.name, self.function.module
        self.function.define(f"ptx_kernel void @{name}({', '.join(map(' '.join, parameters))}) convergent")
        # The old spelling of this bound, as the attribute means nothing before LLVM 21.
        bound = module.metadata(f"ptr @{name}", '!"maxntidx"', f"i32 {self.kernel.most_threads}")
        module.add(f"!nvvm.annotations = !{{{bound}}}")
        is_alone = all(extent is ONE for extent in self.kernel.grid)  # ptxas might spill to make room for more blocks
        if blocks := 1 if is_alone else self.kernel.least_blocks:
            least = module.metadata(f"ptr @{name}", '!"minctasm"', f"i32 {blocks}")
            module.add(f"!nvvm.annotations = !{{{least}}}")


def _reciprocal(divisor: Expr) -> tuple[Expr, Expr]:
    """`m` and `s` for which `n // divisor == (2 * n * m) >> (32 + s)`, if `n` is below 2 ** 31."""
    shift = const(64) - make("call", "i64", divisor - 1, FALSE, value="ctlz")
    multiplier = make("udiv", "i64", power_of_two(shift + 31), divisor) + 1
    return make("trunc", "i32", select(divisor > 0, multiplier, ZERO)), make("trunc", "i32", shift & const(31))
