"""`polyacc run`."""

import sys
import warnings
from collections.abc import Sequence

from ..errors import OffloadWarning
from ..formats import npz
from ..formats.binary import TARGETS
from ..formats.common import StageError, blaming
from ..stages.loaded import load
from ..usage import UsageError
from .stage_flags import INPUTS, StageParser, destination, working_on


def main(words: Sequence[str]) -> int:
    parser = StageParser("run", "FILE.bin", "Run a binary. It needs neither the Python source nor the scheduler.")
    parser.flag("--inputs", str, "FILE", INPUTS)
    parser.add_argument("-o", "--outputs", metavar="FILE", help="an .npz file for the results (else they are printed)")
    parser.choice("--target", TARGETS, "where to run (the GPU, if there is one)")
    if not (flags := parser.options(words)):
        return 0
    if not flags.inputs:
        raise UsageError("--inputs is missing; see --help")
    if flags.outputs == "-":
        raise UsageError("--outputs needs a file")
    path = destination(flags.outputs, flags.operand)
    with working_on(flags.operand):
        function = load(flags.operand, flags.target)
    with blaming(flags.inputs):
        values = npz.read_values(flags.inputs)
    with blaming(flags.inputs), warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", OffloadWarning)
        try:
            result = function.run(function.inputs_among(values))
        except StageError as error:
            raise StageError(f"{flags.inputs}: {error}") from None
    if not flags.target and function.target == "emulate":
        print("polyacc run: the target was the emulator", file=sys.stderr)
    for note in notes:
        print(f"polyacc run: {note.message}", file=sys.stderr)
    results = result if isinstance(result, dict) else {} if result is None else {"return": result}
    if path:
        npz.write_values(path, values | results)
    else:
        print(*(f"{name} = {value}" for name, value in (values | results).items()), sep="\n")
    return 0
