"""Compile and run kernels in the process of a Dask worker: on its GPU or on its CPU."""

from __future__ import annotations

import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from ..abi.binary import DONE, Binary, Sequential
from ..abi.chip import Chip
from ..abi.target import Target, TargetKind, TargetPolicy
from ..errors import BugWarning, DeviceError, OffloadWarning
from ..jit.call import demands
from ..jit.call.cores import thread_count
from ..jit.call.costs import THREADS
from ..jit.call.variants import COMPILING, WORKER
from ..ppcg.scheduling.reorder_policy import ReorderPolicy
from ..runtime import cuda, journal
from ..runtime.device import Device, Fault
from ..runtime.emulator import EMULATOR
from ..runtime.launcher import Trapped
from ..runtime.program import Origin, Program, SequentialProgram, Words
from ..runtime.run import run_on_device
from ..runtime.threads import Pool
from ..scop.expr import Expr, Substitution, const, float_value, postorder
from ..scop.interface import Assumption, Variant, find_variant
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

    policy: TargetPolicy
    on_cpu: Target
    """The other targets differ from it only in their kind and chip."""
    file: str


class Launch(NamedTuple):
    kernel: Packed
    frame: Words


def launch_all(launches: Sequence[Launch], where: Where) -> None:
    """Raises what numba would."""
    done = _on_device(launches, where, device) if launches and (device := _device(where)) else 0
    for launch in launches[done:]:
        program = _program(launch, where, where.on_cpu) if launch.kernel.has_loops else None
        if program and program.run(launch.frame.ctypes.data, _POOL.address) == DONE:
            LAUNCHED["cpu"] += 1
        else:  # a program that fails leaves the arrays as they were
            _sequentially(launch)


def _device(where: Where) -> Device | None:
    if where.policy.is_automatic:
        return cuda.usable_device(own_gpu())
    if not where.policy.requires_gpu:
        return EMULATOR if where.policy.kind.has_device else None
    try:
        return None if (device := cuda.open_device(own_gpu())).lost else device
    except Fault as fault:
        raise DeviceError(f'the function has target="cuda", but this Dask worker has no usable GPU: {fault}') from None


def _on_device(launches: Sequence[Launch], where: Where, device: Device) -> int:
    """The windows stay on the device for all the steps. Returns how many of these have their results on the host."""
    if not any(launch.kernel.has_loops for launch in launches):
        return 0
    gpu = device if isinstance(device, cuda.Cuda) else None
    kind, chip = (TargetKind.CUDA, gpu.chip) if gpu else (TargetKind.EMULATE, Chip())
    target = replace(where.on_cpu, kind=kind, chip=chip)
    if gpu and where.policy.is_automatic and not _repays_copies(launches, target):
        return 0
    ready = [journal.Launch(program, each.frame) for each in launches if (program := _program(each, where, target))]
    if len(ready) < len(launches):
        return 0
    done, fault = run_on_device(device, ready)
    topic = "memory" if getattr(fault, "out_of_memory", True) else "fault"
    if gpu and fault and not isinstance(fault, Trapped) and topic not in _WARNED:
        _WARNED.add(topic)
        warnings.warn(f"a task of polyacc.distribute ran on the CPU instead: {fault}", OffloadWarning, stacklevel=1)
    LAUNCHED.update([kind.value] * done)
    return done


def _repays_copies(launches: Sequence[Launch], target: Target) -> bool:
    """By the cost model of a call. The tasks on all the cores share one GPU, so it has to beat them together."""
    here, there, transfers = 0.0, 0.0, 0.0
    for launch in launches:
        inputs, estimates = _once((launch.kernel.identity, target, "costs"), _estimates, launch.kernel, target)
        words = launch.frame.tolist()
        on_cpu, kernels, copies = _seconds(estimates, tuple((name, words[k]) for name, k in inputs), thread_count())
        here, there, transfers = here + on_cpu, there + kernels, max(transfers, copies)
    return there + transfers < here


def _estimates(packed: Packed, target: Target) -> tuple[list[tuple[Expr, int]], tuple[Expr, ...]]:
    """The sizes that they depend on, each with its word of the frame, and the estimates."""
    scop = pickle.loads(packed.pickled).scop(frozenset())
    own = demands.demand(scop, ReorderPolicy(target.exact), demands.Origin(True, frozenset(), frozenset(), {}))
    estimates = tuple(each.node for each in (own.on_cpu, own.kernels(target.chip), own.transfers(scop.interface)))
    words = scop.interface.word
    return [(node, words[node]) for node in postorder(estimates) if node in words], estimates


@lru_cache(1024)
def _seconds(estimates: tuple[Expr, ...], sizes: tuple[tuple[Expr, int], ...], threads: int) -> list[float]:
    known = {name: const(word, name.type) for name, word in sizes}
    return list(map(float_value, map(Substitution({**known, THREADS: const(threads, "double")}), estimates)))


def _once(key: object, make: Callable[..., _T], *args: object) -> _T:
    if key not in _BUILT:
        with COMPILING.held:
            if key not in _BUILT:
                _BUILT[key] = make(*args)
    built: _T = _BUILT[key]
    return built


def _program(launch: Launch, where: Where, target: Target) -> Program | None:
    """The variant whose assumptions hold for a tile. There is none if the nest has nothing parallel."""

    def compiled(variant: Variant) -> Program | None:
        return _once((launch.kernel.identity, target, variant), _compile, launch.kernel, where, target, variant.dropped)

    def broken_in(variant: Variant) -> list[Assumption]:
        return program.probe(launch.frame.ctypes.data).broken if (program := compiled(variant)) else []

    variant, broken = find_variant(broken_in)
    return None if broken else compiled(variant)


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
    kernel, sequential = _once(launch.kernel.identity, _compile_sequential, launch.kernel)
    if not (failure := sequential.run(launch.frame)):
        LAUNCHED["sequential"] += 1
        return
    if failure.cause == "bounds":
        raise IndexError("index is out of bounds")
    if failure.cause == "memory":
        raise MemoryError(f"there is no memory for the scratch arrays of `{kernel.function}`")
    raise kernel.raised[failure.line].exception()


def _compile_sequential(packed: Packed) -> tuple[TileKernel, SequentialProgram]:
    built: Sequential | Rejection = WORKER.run(partial(build_sequential, packed))
    kernel: TileKernel = pickle.loads(packed.pickled)
    if isinstance(built, Rejection):
        raise RuntimeError(f"line {kernel.line} of `{kernel.function}` cannot be compiled: {built.bug or built.reason}")
    COMPILED["sequential"] += 1
    return kernel, SequentialProgram(built)
