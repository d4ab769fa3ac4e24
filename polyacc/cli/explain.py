"""`polyacc explain`."""

from collections.abc import Sequence

from ..jit.options import TARGETS
from ..usage import UsageError
from .source_flags import OPERAND, decorated, read_arguments
from .stage_flags import INPUTS, StageParser, add_tuning


def main(words: Sequence[str]) -> int:
    parser = StageParser("explain", OPERAND, "Say what a call would do with each loop, and why. Nothing is run.")
    parser.flag("--inputs", str, "FILE", INPUTS)
    parser.choice("--target", TARGETS, "in place of the decorator's")
    add_tuning(parser)
    if not (flags := parser.options(words)):
        return 0
    if not flags.inputs:
        raise UsageError("--inputs is missing; see --help")
    function = decorated(flags, flags.target)
    bound = read_arguments(function, flags.inputs)
    print(function.explain(*bound.args, **bound.kwargs))
    return 0
