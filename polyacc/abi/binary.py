"""A compiled region, and the conventions between its code and the runtime."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..ppcg.plan.nodes import Choices, LoopNote, Transfer
from ..schedules.script import Script
from ..scop.expr import Expr
from ..scop.interface import Assumption, Interface
from .chip import Chip
from .settings import Config

# What `run` returns. A device's host program may also return the status of a failed launch.
DONE, INTERRUPTED, BROKEN, TRAPPED, NO_MEMORY, FAILED = 0, -1, -2, -3, -4, -5


class Environment:
    """The words that a device's `run` receives. The kernels' handles and the temporaries' addresses follow."""

    LAUNCH, STREAM, BATCHER, STATUS, FIXED = range(5)


class InPlace:
    """The words of a channel, through which a binary launches on arrays that are on the GPU already.

    They begin as an `Environment` does. `MIRRORS` is null, or points at a count and then four words for each
    stretch of stand-ins: its start, its stop, the distance to the device's memory, and whether it may be written.
    With `NO_MEMORY` comes the size that the scratch memory is `WANTED` to have. With `FAILED` come the driver's status,
    and the position in `DRIVER` of the function that gave it, which is past the end for a launch.
    """

    CONTEXT, MIRRORS, SCRATCH, CAPACITY, WANTED, FAILURE, FAILED_IN, FUNCTIONS = range(Environment.STATUS, 11)
    DRIVER = (
        "cuCtxPushCurrent",
        "cuCtxPopCurrent",
        "cuMemsetD8Async",
        "cuMemcpyDtoDAsync",
        "cuMemcpyDtoHAsync",
        "cuStreamSynchronize",
    )


class Watch:
    """The words of `watch`, through which a profile times a binary for the CPU. The tallies are null otherwise."""

    REGION, KERNELS, NOW, ADD_SINCE, WORDS = range(5)
    TALLY = 6
    """The words from one kernel's tally to the next."""


@dataclass(frozen=True)
class Target:
    kind: str
    """`cuda`, `emulate` or `cpu`."""
    exact: bool
    chip: Chip = field(default_factory=Chip)
    math: str | None = None
    config: Config = field(default_factory=Config)
    source_file: str | None = None
    """The file that line info in the PTX points at, if there is to be any."""
    script: Script | None = None
    """The user's schedule for the region."""
    in_place: bool = False
    """Whether the binary has the functions of `codegen/in_place.py` too."""


@dataclass(frozen=True, eq=False)
class KernelInfo:
    name: str
    line: int
    summary: str
    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    dynamic_shared_bytes: int
    choices: Choices


@dataclass(frozen=True, eq=False)
class Binary:
    """`code` is an object file for the host, with the functions `probe` and `run`.

    `probe` answers in this order, a word each: the work as a double, whether each assumption is
    broken, and the bytes of each temporary. For each transfer there follow whether it needs its upload,
    and the start and the stop along each axis of its `needed` and then of its `changed` box.
    """

    target: Target
    interface: Interface
    assumptions: tuple[Assumption, ...]
    transfers: tuple[Transfer, ...]
    temporaries: int
    computed_outputs: tuple[int, ...]
    """The outputs that kernels write."""
    may_trap: bool
    needs_status: bool
    kernels: tuple[KernelInfo, ...]
    loops: tuple[LoopNote, ...]
    code: bytes
    ptx: str
    llvm: str
    """The kernels before optimisation."""
    listing: str
    """The schedule and the plan, for people."""
