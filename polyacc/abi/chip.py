"""What the mapping and the cost model need to know about a GPU."""

from dataclasses import dataclass
from typing import NamedTuple


class Card(NamedTuple):
    """Figures of NVIDIA's data sheets."""

    name: str
    multiprocessors: int
    shared_kibibytes: int
    gigabytes: float
    """That its memory carries in a second."""
    teraflops: float
    """In float32, where a multiply-add counts as two."""
    double_ratio: int


TYPICAL = {
    70: Card("V100", 80, 96, 900, 15.7, 2),
    72: Card("Jetson AGX Xavier", 8, 96, 137, 1.4, 32),
    75: Card("T4", 40, 64, 320, 8.1, 32),
    80: Card("A100", 108, 163, 1935, 19.5, 2),
    86: Card("A10", 72, 99, 600, 31.2, 64),
    87: Card("Jetson AGX Orin", 16, 163, 205, 5.3, 64),
    89: Card("L40", 142, 99, 864, 90.5, 64),
    90: Card("H100", 132, 227, 3350, 67, 2),
    100: Card("B200", 148, 227, 7700, 75, 2),
    120: Card("RTX 5090", 170, 99, 1792, 105, 64),
}
"""A card of each architecture."""


@dataclass(frozen=True)
class Chip:
    """The defaults are an H100's. They serve the emulator, and PTX that is made without a GPU.

    Its rates are those of the architecture's typical card, for each multiprocessor. Other cards are within a factor of
    about 1.5, and the generated code so depends on nothing that a stored description of the device lacks.
    """

    architecture: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    """The most that one block can have."""
    watchdog_seconds: float = 0
    """After how long a display's watchdog may end a launch, if the GPU has one."""

    @property
    def _card(self) -> Card:
        return TYPICAL.get(self.architecture, TYPICAL[max(TYPICAL)])

    @property
    def double_ratio(self) -> int:
        """How many float32 instructions it runs in the time of one in float64."""
        return self._card.double_ratio

    @property
    def instruction_rate(self) -> float:
        """Those in float32 that all its threads together run in a second."""
        return 0.5e12 * self._card.teraflops * self.multiprocessors / self._card.multiprocessors

    @property
    def bandwidth(self) -> float:
        """Of its memory, in bytes a second."""
        return 1e9 * self._card.gigabytes * self.multiprocessors / self._card.multiprocessors
