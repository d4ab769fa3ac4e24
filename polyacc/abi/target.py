"""What a region is compiled for."""

from dataclasses import dataclass, field
from enum import StrEnum

from .chip import Chip
from .settings import Config


class TargetKind(StrEnum):
    """Its text is the name that users, files and messages have for it."""

    CUDA = "cuda"
    EMULATE = "emulate"
    CPU = "cpu"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def has_device(self) -> bool:
        """Whether kernels run as grids of blocks in a memory of their own, and not as tasks on the caller's arrays."""
        return self is not TargetKind.CPU

    @property
    def is_gpu(self) -> bool:
        """Whether kernels are PTX for the driver, and not machine code for this processor."""
        return self is TargetKind.CUDA


@dataclass(frozen=True)
class Target:
    kind: TargetKind
    exact: bool
    chip: Chip = field(default_factory=Chip)
    math: str | None = None
    config: Config = field(default_factory=Config)
    source_file: str | None = None
    """The file that line info in the PTX points at, if there is to be any."""
