"""Assignments between arrays in host memory, by native threads: one alone gets a fifth of what the bus can carry.

Python runs signal handlers between its instructions. All the assignments of one `assign` are one foreign call, so no
handler sees half of them, and Ctrl-C cannot strike there.
"""

from __future__ import annotations

import ctypes
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from ctypes import Structure, c_int64, c_void_p
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..abi import layouts
from ..abi.pool import Copy, PoolState
from ..codegen.native import host_object
from .program import ObjectCode
from .threads import Pool

_TASK_BYTES = 1 << 17
_THREAD_BYTES = 1 << 18
"""Waking a thread takes about as long as copying this much."""
_MOST_THREADS = 8
"""On a Xeon with 16 cores, one thread copies 8 GB/s, four 20, eight 27, and sixteen no more."""
_POOL = Pool(lambda: min(_MOST_THREADS, os.cpu_count() or 1))


class Assignment(NamedTuple):
    """`target[...] = source`, for arrays of one shape with elements of 1, 2, 4, 8 or 16 bytes."""

    target: NDArray[Any]
    source: NDArray[Any]
    baseline: NDArray[Any] | None = None
    """Where the source has the same bits as this, the target is not stored to."""

    @staticmethod
    def masked(target: NDArray[Any], source: NDArray[Any], mask: NDArray[np.bool_]) -> Assignment:
        baseline = source.copy()
        baseline[..., None].view(np.uint8)[..., 0] ^= mask
        return Assignment(target, source, baseline)


class Axis(Structure):
    """An extent, and the stride of each array along it."""

    _fields_ = tuple((name, c_int64) for name in ("extent", "target", "source", "baseline"))


class Layout(Structure):
    """An `Assignment` for native code."""

    _fields_ = (
        ("first_task", c_int64),
        ("elements", c_int64),
        ("itemsize", c_int64),
        ("target", c_void_p),
        ("source", c_void_p),
        ("baseline", c_void_p),  # or null
        ("axes", Axis * 0),  # from the innermost outwards
    )


def assign(assignments: Iterable[Assignment]) -> None:
    """They are made in no order, so targets that overlap have to get the same values."""
    kept, owners, size = [], array("q"), 0
    for target, source, baseline in assignments:
        assert target.shape == source.shape
        old, old_strides = (0, (0,) * target.ndim) if baseline is None else (baseline.ctypes.data, baseline.strides)
        axes = _joined(target.shape, target.strides, source.strides, old_strides)
        head = len(owners), target.size, target.itemsize, target.ctypes.data, source.ctypes.data, old
        kept.append((layout := array("q", head + axes), target, source, baseline))
        owners.extend([layout.buffer_info()[0]] * -(-target.nbytes // _TASK_BYTES))
        size += target.nbytes
    if owners:
        run, wanted = _native(), size // _THREAD_BYTES
        run(_POOL.address, *owners.buffer_info(), min(wanted, _POOL.start()) if wanted > 1 else 1)


@lru_cache(256)
def _joined(shape: Sequence[int], *strides: Sequence[int]) -> tuple[int, ...]:
    """The words of as few `Axis` structures as will do."""
    axes: list[list[int]] = []
    for extent, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= extent
        elif extent != 1:
            axes.append([extent, *steps])
    return tuple(chain(*axes)) or (1, 0, 0, 0)


@cache
def _native() -> Callable[[int, int, int, int], None]:
    pool = layouts.read("polyacc.cpu", "pool.ll", pool=PoolState, copy=Copy)
    ours = layouts.read(
        __package__, "assignments.ll", assignment=Layout, axis=Axis, innermost=Axis, TASK_BYTES=_TASK_BYTES
    )
    code = ObjectCode(host_object(pool + ours, 1))
    _POOL.worker_code = code.address("pool.work")
    return ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64)(code.address("assign"))
