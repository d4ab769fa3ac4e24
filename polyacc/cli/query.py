"""`polyacc query`."""

from collections.abc import Sequence

from ..errors import DeviceError
from ..formats.device import Device, device_text
from ..runtime import cuda
from ..runtime.device import Fault
from .stage_flags import StageParser, destination, emit, typical_device


def main(words: Sequence[str]) -> int:
    parser = StageParser("query", "", "Describe this machine's GPU, or a typical one, for `polyacc opt --device`.")
    parser.output("the description (standard output)")
    parser.flag("--arch", typical_device, "sm_NN", "describe a card of this architecture instead. It needs no GPU")
    if flags := parser.options(words):
        emit(destination(flags.output), device_text(flags.arch or _own()))
    return 0


def _own() -> Device:
    try:
        device = cuda.find_device()
    except Fault as fault:
        raise DeviceError(f"there is no usable GPU: {fault}. Use --arch sm_80, say, to describe another") from None
    return Device(device.name, device.chip)
