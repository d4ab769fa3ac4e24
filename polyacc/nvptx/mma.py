"""A warp's matrix product as `mma` instructions, and the loads of its factors."""

import itertools
from collections.abc import Sequence

from ..codegen.kernel import KernelWriter
from ..codegen.text import Function
from ..ppcg.plan.tensor_cores import Instruction, LoadMatrices, MatrixProduct
from ..scop.expr import FLOATS, const

_CONSTRAINTS = {"double": "d", "float": "f", "i32": "r"}
_SUMS = {"double": "f64", "float": "f32", "i32": "s32"}


def multiply_matrices(writer: KernelWriter, product: MatrixProduct) -> None:
    function, type, tall = writer.function, product.instruction.sum_type, product.instruction.rows // 8
    left = [_registers(writer, product, product.left, row) for row in range(product.rows)]
    right = [_registers(writer, product, product.right, column) for column in range(product.columns)]
    result = f"{{{', '.join([type] * 2 * tall)}}}"
    for first, column in itertools.product(range(0, product.rows, tall), range(product.columns)):
        rows = range(first, first + tall)
        slots = (2 * (product.columns * row + column) + e for row in rows for e in range(2))
        cells = [writer.element(product.sum, const(slot)) for slot in slots]
        old = [f"{type} {function.let(f'load {type}, {cell}')}" for cell in cells]
        tall_left = [register for both in zip(*(left[row] for row in rows), strict=True) for register in both]
        sums = function.let(f"call {result} {_assembly(_opcode(product), tall_left, right[column], old)}")
        for k, cell in enumerate(cells):
            function.do(f"store {type} {function.let(f'extractvalue {result} {sums}, {k}')}, {cell}")


def load_matrices(writer: KernelWriter, step: LoadMatrices) -> None:
    function, count = writer.function, len(step.slots)
    result = f"{{{', '.join(['i32'] * count)}}}" if count > 1 else "i32"
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' if step.transposed else ''}.b16.p3"
    words = function.call(result, name, writer.element(step.source, step.position))
    for number, slot in enumerate(step.slots):
        word = function.let(f"extractvalue {result} {words}, {number}") if count > 1 else words
        halves = function.let(f"bitcast i32 {word} to <2 x i16>")
        for k in range(2):
            half = function.let(f"extractelement <2 x i16> {halves}, i32 {k}")
            function.do(f"store i16 {half}, {writer.element(step.target, const(slot + k))}")


def _opcode(product: MatrixProduct) -> str:
    instruction, sums = product.instruction, _SUMS[product.instruction.sum_type]
    left, right = ("us"[signed] + "8" if sums == "s32" else instruction.format for signed in product.signed)
    return f"mma.sync.aligned.m{instruction.rows}n8k{instruction.depth}.row.col.{sums}.{left}.{right}.{sums}"


def _assembly(opcode: str, left: list[str], right: list[str], sums: list[str]) -> str:
    numbers, args = (f"${k}" for k in itertools.count()), left + right + sums
    groups = ("{" + ", ".join(itertools.islice(numbers, len(group))) + "}" for group in (sums, left, right, sums))
    inputs = [_CONSTRAINTS[arg.split()[0]] for arg in args]
    constraints = ",".join([f"={inputs[-1]}"] * len(sums) + inputs)
    return f'asm "{opcode} {", ".join(groups)};", "{constraints}"({", ".join(args)}) convergent nounwind memory(none)'


def _registers(writer: KernelWriter, product: MatrixProduct, memory: str, block: int) -> list[str]:
    """A lane's factors for one block of 8 rows or columns, rounded and packed. Each has its type before it."""
    instruction, function = product.instruction, writer.function
    places = (writer.element(memory, const(block * instruction.share + h)) for h in range(instruction.share))
    factors = [function.let(f"load {instruction.factor_type}, {place}") for place in places]
    return [
        _packed(function, instruction, factors[first : first + instruction.packed])
        for first in range(0, len(factors), instruction.packed)
    ]


def _packed(function: Function, instruction: Instruction, factors: Sequence[str]) -> str:
    let = function.let
    if instruction.factor_type not in FLOATS:
        return "i32 " + let(f"bitcast {_vector(function, instruction.factor_type, factors)} to i32")
    match instruction.format:
        case "tf32":
            return _converted(function, "cvt.rna.tf32.f32 $0, $1", factors)
        case "f16":
            halves = let(f"fptrunc {_vector(function, 'float', factors)} to <2 x half>")
            return "i32 " + let(f"bitcast <2 x half> {halves} to i32")
        case "bf16":
            return _converted(function, "cvt.rn.bf16x2.f32 $0, $2, $1", factors)
    return f"double {factors[0]}"


def _converted(function: Function, instruction: str, floats: Sequence[str]) -> str:
    args, constraints = ", ".join(f"float {value}" for value in floats), "=r" + ",f" * len(floats)
    return "i32 " + function.let(f'call i32 asm "{instruction};", "{constraints}"({args}) nounwind memory(none)')


def _vector(function: Function, type: str, parts: Sequence[str]) -> str:
    whole, value = f"<{len(parts)} x {type}>", "poison"
    for k, part in enumerate(parts):
        value = function.let(f"insertelement {whole} {value}, {type} {part}, i32 {k}")
    return f"{whole} {value}"
