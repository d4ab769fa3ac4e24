"""`polyacc opt`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..files import Malformed
from ..formats.common import blaming, read_text
from ..formats.device import Device, parse_device
from ..formats.plan import plan_text
from ..formats.scop import parse_scop
from ..scop.effects import For, walk
from ..stages import compiling
from ..usage import UsageError
from .stage_flags import StageParser, add_tuning, destination, emit, tuned, typical_device, working_on


def main(words: Sequence[str]) -> int:
    parser = StageParser("opt", "FILE.scop", "Schedule a .scop for a device, and write the .plan.")
    parser.output("the .plan (standard output)")
    parser.flag("--device", str, "FILE", "from `polyacc query` (this machine's GPU, or else sm_90)")
    parser.flag("--arch", typical_device, "sm_NN", "or a typical card of this architecture")
    add_tuning(parser)
    if not (flags := parser.options(words)):
        return 0
    if flags.device and flags.arch:
        raise UsageError("give --device or --arch, not both")
    path = destination(flags.output, flags.operand, flags.device)
    device = _device(flags.device) if flags.device else flags.arch or compiling.local_device()
    with working_on(flags.operand):
        function = parse_scop(read_text(flags.operand, "scop"))
        has_slices = any(isinstance(effect, For) and not effect.name for effect in walk(function.region.effects))
        if flags.exact and not function.options.exact and has_slices:
            raise Malformed("the order of NumPy's operations is settled earlier: give --exact to `polyacc extract`")
        function = replace(function, options=tuned(function.options, flags, function.name))
        emit(path, plan_text(compiling.optimise(function, device)))
    return 0


def _device(path: str) -> Device:
    with blaming(path):
        return parse_device(read_text(path, "device"))
