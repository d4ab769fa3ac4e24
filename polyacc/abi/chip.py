"""What the mapping needs to know about a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    """The defaults are an H100's. They serve the emulator, and PTX that is made without a GPU."""

    architecture: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    """The most that one block can have."""
    watchdog_seconds: float = 0
    """After how long a display's watchdog may end a launch, if the GPU has one."""
