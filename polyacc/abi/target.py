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


class TargetPolicy(StrEnum):
    """The option `target`."""

    AUTO = "auto"
    CUDA = "cuda"
    EMULATE = "emulate"
    CPU = "cpu"

    @property
    def is_automatic(self) -> bool:
        """Whether the cost model chooses among numba's loops, the CPU and a GPU, if there is one."""
        return self is TargetPolicy.AUTO

    @property
    def requires_gpu(self) -> bool:
        return self is TargetPolicy.CUDA

    @property
    def kind(self) -> TargetKind:
        """What it compiles for, or for `auto` at best."""
        return TargetKind.CUDA if self.is_automatic else TargetKind(self)


@dataclass(frozen=True)
class Target:
    kind: TargetKind
    exact: bool
    chip: Chip = field(default_factory=Chip)
    math: str | None = None
    config: Config = field(default_factory=Config)
    source_file: str | None = None
    """The file that line info in the PTX points at, if there is to be any."""
