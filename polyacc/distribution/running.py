"""Compile and run kernels in the process of a Dask worker: on its GPU if it has one, and else on its CPU."""

from __future__ import annotations

import ctypes
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ..abi.binary import DONE, Binary
from ..abi.chip import Chip
from ..abi.settings import Config
from ..abi.target import Target, TargetKind
from ..codegen.sequential import Sequential
from ..errors import BugWarning, DeviceError, OffloadWarning
from ..jit.call.variants import COMPILING, WORKER
from ..runtime import cuda
from ..runtime.device import Device, Fault
from ..runtime.emulator import Emulator
from ..runtime.program import ObjectCode, Origin, ProbeResult, Program, Words
from ..runtime.session import Session, Trapped
from ..runtime.threads import Pool
from ..scop.rejection import Rejection
from .kernels import Packed, TileKernel, build, build_sequential
from .seats import own_gpu

_T = TypeVar("_T")
_POOL = Pool(lambda: 1)
"""Dask's own threads fill the cores."""
_BUILT: dict[object, Any] = {}
_WARNED: set[str] = set()

COMPILED: Counter[str] = Counter()
"""The kernels that this process has compiled, by their target. `sequential` is code for one thread as written."""
LAUNCHED: Counter[str] = Counter()
"""The same for the tiles that it has run."""


class Where(NamedTuple):
    """The options of the function that concern a worker."""

    target: str
    exact: bool
    math: str | None
    config: Config
    file: str
    lineinfo: bool

    def for_kind(self, kind: str, chip: Chip) -> Target:
        return Target(TargetKind(kind), self.exact, chip, self.math, self.config, self.file if self.lineinfo else None)


class Launch(NamedTuple):
    kernel: Packed
    frame: Words


def launch_all(launches: Sequence[Launch], where: Where) -> None:
    """Raises what numba would."""
    if launches and (device := _device(where)) and _on_device(launches, where, device):
        return
    for launch in launches:
        program, _ = _program(launch, where, where.for_kind("cpu", Chip())) if launch.kernel.has_loops else (None, None)
        if program and program.run(launch.frame.ctypes.data, _POOL.address) == DONE:
            LAUNCHED["cpu"] += 1
        else:  # a program that fails leaves the arrays as they were
            _sequentially(launch)


def _device(where: Where) -> Device | None:
    if where.target == "auto":
        return cuda.usable_device(own_gpu())
    if where.target != "cuda":
        return Emulator() if where.target == "emulate" else None
    try:
        return None if (device := cuda.open_device(own_gpu())).lost else device
    except Fault as fault:
        raise DeviceError(f'the function has target="cuda", but this Dask worker has no usable GPU: {fault}') from None


def _on_device(launches: Sequence[Launch], where: Where, device: Device) -> bool:
    """The windows stay on the device for all the steps. If this is False, they have not changed."""
    if not any(launch.kernel.has_loops for launch in launches):
        return False
    is_gpu = isinstance(device, cuda.Cuda)
    target = where.for_kind("cuda", device.chip) if isinstance(device, cuda.Cuda) else where.for_kind("emulate", Chip())
    programs = [_program(launch, where, target) for launch in launches]
    session = Session(device, _no_owner if len(launches) > 1 else None)
    try:
        for launch, (program, answers) in zip(launches, programs, strict=True):
            if not program or not answers or not session.admit(program, launch.frame):
                return False
            session.run(program, launch.frame, answers)
        session.commit()
    except Trapped:
        return False
    except (Fault, MemoryError) as fault:
        if is_gpu and (kind := "memory" if getattr(fault, "out_of_memory", True) else "fault") not in _WARNED:
            _WARNED.add(kind)
            warnings.warn(f"a task of polyacc.distribute ran on the CPU instead: {fault}", OffloadWarning, stacklevel=1)
        return False
    finally:
        session.close()
    LAUNCHED[target.kind] += len(launches)
    return True


def _no_owner(address: int) -> Any:
    raise AssertionError("the task keeps its windows alive itself")


def _once(key: object, make: Callable[[], _T]) -> _T:
    if key not in _BUILT:
        with COMPILING.held:
            if key not in _BUILT:
                _BUILT[key] = make()
    built: _T = _BUILT[key]
    return built


def _program(launch: Launch, where: Where, target: Target) -> tuple[Program | None, ProbeResult | None]:
    """The variant whose assumptions hold for a tile. There is none if the nest has nothing parallel."""
    dropped = frozenset[str]()
    while program := _once(
        (launch.kernel.identity, target, dropped), partial(_compile, launch.kernel, where, target, dropped)
    ):
        if not (answers := program.probe(launch.frame.ctypes.data)).broken:
            return program, answers
        if not (more := {each.key for each in answers.broken if each.key} - dropped):
            break
        dropped |= more
    return None, None


def _compile(packed: Packed, where: Where, target: Target, dropped: frozenset[str]) -> Program | None:
    built: Binary | Rejection = WORKER.run(partial(build, packed, target, dropped))
    kernel: TileKernel = pickle.loads(packed.pickled)
    if isinstance(built, Binary):
        COMPILED[target.kind] += 1
        return Program(built, Origin(kernel.function, where.file, kernel.line))
    if built.bug:
        message = f"`{kernel.function}`: a bug in polyacc leaves line {kernel.line} to slower code:\n{built.bug}"
        warnings.warn(message, BugWarning, stacklevel=1)
    return None


def _sequentially(launch: Launch) -> None:
    kernel, sequential, run = _once(launch.kernel.identity, partial(_compile_sequential, launch.kernel))
    if not (status := run(launch.frame.ctypes.data)):
        LAUNCHED["sequential"] += 1
        return
    failure = sequential.failures[status - 1]
    if failure.cause == "bounds":
        raise IndexError("index is out of bounds")
    if failure.cause == "memory":
        raise MemoryError(f"there is no memory for the scratch arrays of `{kernel.function}`")
    raise kernel.raised[failure.line].exception()


def _compile_sequential(packed: Packed) -> tuple[TileKernel, Sequential, Callable[[int], int]]:
    built: Sequential | Rejection = WORKER.run(partial(build_sequential, packed))
    kernel: TileKernel = pickle.loads(packed.pickled)
    if isinstance(built, Rejection):
        raise RuntimeError(f"line {kernel.line} of `{kernel.function}` cannot be compiled: {built.bug or built.reason}")
    COMPILED["sequential"] += 1
    return kernel, built, ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(ObjectCode(built.code).address("run"))
