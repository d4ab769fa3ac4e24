"""The state of `codegen/graphs.ll`. Each stream has its own, and so needs no lock."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence

FUNCTIONS = (
    "cuLaunchKernel",
    "cuGraphCreate",
    "cuGraphAddKernelNode",
    "cuGraphInstantiateWithFlags",
    "cuGraphDestroy",
    "cuGraphLaunch",
    "cuGraphExecDestroy",
    "cuStreamSynchronize",
)
_PLACES = 1024
_TAPE_BYTES = 1 << 18
"""A batch ends past 64 KiB, and its last launch takes at most twice the 32 KiB that a kernel's arguments can have."""

_free = ctypes.CDLL(None).free


class _Batch(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("hash", "score", "graph", "copy", "bytes")]


class Batcher(ctypes.Structure):
    failed: int
    _fields_ = (
        ("functions", ctypes.c_uint64 * len(FUNCTIONS)),
        ("stream", ctypes.c_uint64),
        ("failed", ctypes.c_uint64),
        ("counters", ctypes.c_uint64 * 4),
        ("batches", _Batch * _PLACES),
        ("tape", ctypes.c_uint8 * _TAPE_BYTES),
    )

    def __init__(self, functions: Sequence[int], stream: int) -> None:
        super().__init__(tuple(functions), stream)

    def take_failure(self) -> str:
        """The name of the function whose status the host program has returned."""
        name, self.failed = FUNCTIONS[self.failed], 0
        return name

    def take_graphs(self) -> Iterator[int]:
        """Forget the executable graphs, for the caller to destroy."""
        for batch in self.batches:
            if graph := batch.graph:
                copy, batch.graph, batch.score = batch.copy, 0, 0
                _free(ctypes.c_void_p(copy))
                yield graph
