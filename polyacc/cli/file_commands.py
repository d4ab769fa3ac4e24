"""The commands that need no Python source: `query`, `opt`, `translate` and `run`."""

from __future__ import annotations

import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from .. import files
from ..abi.target import TargetKind
from ..errors import DeviceError, OffloadWarning
from ..files import Malformed
from ..formats import npz
from ..formats.binary import TARGETS, binary_bytes
from ..formats.common import StageError, blaming, read_text
from ..formats.device import Device, device_text, parse_device
from ..formats.plan import parse_plan, plan_text
from ..formats.scop import parse_scop
from ..runtime import cuda
from ..runtime.device import Fault
from ..scop.effects import For, walk
from ..stages import compiling
from ..stages.loaded import load
from ..usage import UsageError
from .stage_flags import INPUTS, StageParser, add_tuning, destination, emit, tuned

_SECONDS = 60.0
"""Of processor time, as for generating code."""


def query(words: Sequence[str]) -> None:
    parser = StageParser("query", "", "Describe this machine's GPU, or a typical one, for `polyacc opt --device`.")
    parser.output("the description (standard output)")
    parser.flag("--arch", _typical_device, "sm_NN", "describe a card of this architecture instead. It needs no GPU")
    flags = parser.options(words)
    emit(destination(flags.output), device_text(flags.arch or _own_device()))


def _own_device() -> Device:
    try:
        device = cuda.find_device()
    except Fault as fault:
        raise DeviceError(f"there is no usable GPU: {fault}. Use --arch sm_80, say, to describe another") from None
    return Device(device.name, device.chip)


def opt(words: Sequence[str]) -> None:
    parser = StageParser("opt", "FILE.scop", "Schedule a .scop for a device, and write the .plan.")
    parser.output("the .plan (standard output)")
    parser.flag("--device", str, "FILE", "from `polyacc query` (this machine's GPU, or else sm_90)")
    parser.flag("--arch", _typical_device, "sm_NN", "or a typical card of this architecture")
    add_tuning(parser)
    flags = parser.options(words)
    if flags.device and flags.arch:
        raise UsageError("give --device or --arch, not both")
    path = destination(flags.output, flags.operand, flags.device)
    device = _read_device(flags.device) if flags.device else flags.arch or compiling.local_device()
    with _working_on(flags.operand):
        function = parse_scop(read_text(flags.operand, "scop"))
        has_slices = any(isinstance(effect, For) and not effect.name for effect in walk(function.region.effects))
        if flags.exact and not function.options.exact and has_slices:
            raise Malformed("the order of NumPy's operations is settled earlier: give --exact to `polyacc extract`")
        function = replace(function, options=tuned(function.options, flags, function.name))
        emit(path, plan_text(compiling.optimise(function, device)))


def _read_device(path: str) -> Device:
    with blaming(path):
        return parse_device(read_text(path, "device"))


def translate(words: Sequence[str]) -> None:
    parser = StageParser("translate", "FILE.plan", "Check a .plan against the dependences, and generate its code.")
    parser.output("the result. Text goes to standard output by default")
    parser.choice("--emit", ("bin", "ptx", "llvm"), "a binary, or the kernels as text", default="bin")
    flags = parser.options(words)
    path = destination(flags.output, flags.operand)
    with _working_on(flags.operand):
        planned = parse_plan(read_text(flags.operand, "plan"))
        if flags.emit != "bin":
            binary = compiling.kernels(planned, [TargetKind.CUDA])[TargetKind.CUDA]
            emit(path, binary.ptx if flags.emit == "ptx" else binary.llvm)
        elif path:
            files.write(path, binary_bytes(compiling.translate(planned)))
        else:
            raise UsageError("a binary needs a file: give -o FILE, or --emit ptx for text")


def run(words: Sequence[str]) -> None:
    parser = StageParser("run", "FILE.bin", "Run a binary. It needs neither the Python source nor the scheduler.")
    parser.flag("--inputs", str, "FILE", INPUTS)
    parser.add_argument("-o", "--outputs", metavar="FILE", help="an .npz file for the results (else they are printed)")
    parser.choice("--target", TARGETS, "where to run (the GPU, if there is one)")
    flags = parser.options(words, "inputs")
    if flags.outputs == "-":
        raise UsageError("--outputs needs a file")
    path = destination(flags.outputs, flags.operand)
    with _working_on(flags.operand):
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


def _typical_device(architecture: str) -> Device:
    try:
        return Device.typical(architecture)
    except Malformed as fault:
        raise UsageError(fault.cause) from None


@contextmanager
def _working_on(path: str) -> Iterator[None]:
    """Blame the file for its faults, and give up on one that keeps this process busy too long.

    Reading a region and modelling it happen outside the compile worker, and so outside its limits.
    """

    def give_up(*_: object) -> None:
        raise Malformed(f"it is too large or intricate: reading it took more than the limit of {_SECONDS:g} s")

    with blaming(path), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, give_up))
            # It repeats, as an exception in a finaliser is lost.
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS, 1)
        yield
