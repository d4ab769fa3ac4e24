"""`polyacc translate`."""

from collections.abc import Sequence

from .. import files
from ..abi.target import TargetKind
from ..formats.binary import binary_bytes
from ..formats.common import read_text
from ..formats.plan import parse_plan
from ..stages import compiling
from ..usage import UsageError
from .stage_flags import StageParser, destination, emit, working_on


def main(words: Sequence[str]) -> int:
    parser = StageParser("translate", "FILE.plan", "Check a .plan against the dependences, and generate its code.")
    parser.output("the result. Text goes to standard output by default")
    parser.choice("--emit", ("bin", "ptx", "llvm"), "a binary, or the kernels as text", default="bin")
    if not (flags := parser.options(words)):
        return 0
    path = destination(flags.output, flags.operand)
    with working_on(flags.operand):
        planned = parse_plan(read_text(flags.operand, "plan"))
        if flags.emit != "bin":
            binary = compiling.kernels(planned, [TargetKind.CUDA])[TargetKind.CUDA]
            emit(path, binary.ptx if flags.emit == "ptx" else binary.llvm)
        elif path:
            files.write(path, binary_bytes(compiling.translate(planned)))
        else:
            raise UsageError("a binary needs a file: give -o FILE, or --emit ptx for text")
    return 0
