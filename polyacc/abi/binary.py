"""A compiled region, and the conventions between its code and the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..scop.expr import Expr
from ..scop.interface import Assumption, Buffer, Interface
from .target import Target

Bounds = tuple[tuple[Expr, Expr], ...]
"""The start and the stop along each axis of a buffer."""
Choices = Mapping[str, Expr | int | str]
"""Values for the fields of `Settings`. An expression depends on the sizes of the call."""
Role = Literal["parallel", "reduction", "search", "scan", "scatter", "ranking", "wavefront", "host", "sequential"]
"""What becomes of a loop."""

# What `run` returns. A device's host program may also return the status of a failed launch.
DONE, INTERRUPTED, BROKEN, TRAPPED, NO_MEMORY, FAILED = 0, -1, -2, -3, -4, -5


class Environment:
    """The words that a device's `run` receives. The kernels' handles and the temporaries' addresses follow."""

    LAUNCH, STREAM, BATCHER, PAUSES_ANYWHERE, STATUS, FIXED = range(6)


@dataclass(frozen=True, eq=False)
class Transfer:
    buffer: Buffer
    upload: Expr
    """When the device needs the old contents."""
    written: bool
    needed: Bounds
    """A box around the old contents that it then needs."""
    changed: Bounds
    """If it is written, a box around what may be. Each element of it is surely written, or else needed."""
    solid: bool = False
    """Whether all of that box is surely written."""


@dataclass(frozen=True, eq=False)
class LoopNote:
    """What became of one of the user's loops."""

    line: int
    name: str
    kernel: str
    role: Role
    reason: str = ""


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
    """`code` is an object file for the host, with `probe` and `run`, and for a device `enter` and `queue`.

    `probe` answers in this order, a word each: the work as a double, and whether each assumption is
    broken. For each transfer there follow whether it needs its upload,
    and the start and the stop along each axis of its `needed` and then of its `changed` box.
    """

    target: Target
    interface: Interface
    assumptions: tuple[Assumption, ...]
    transfers: tuple[Transfer, ...]
    computed_outputs: tuple[int, ...]
    """The outputs that kernels write."""
    may_trap: bool
    converges: bool
    """Whether its host program waits for the device now and then, to learn whether a loop has converged."""
    kernels: tuple[KernelInfo, ...]
    loops: tuple[LoopNote, ...]
    code: bytes
    ptx: str
    llvm: str
    """The kernels before optimisation."""
    listing: str
    """The schedule and the plan, for people."""


class Failure(NamedTuple):
    cause: str
    """`raise`, `division`, `bounds` or `memory`."""
    line: int
    array: str = ""


@dataclass(frozen=True)
class Sequential:
    """`code` has the function `run(frame)`. It returns 0, or the number of the failure, from 1."""

    code: bytes
    failures: tuple[Failure, ...]
