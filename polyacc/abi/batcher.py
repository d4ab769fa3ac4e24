"""The state of `codegen/graphs.ll`. Each stream has its own, and so needs no lock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ctypes import CDLL, Structure, c_int64, c_uint8, c_uint32, c_void_p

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
SLOT_BITS = 10
BATCH_BYTES = 64 << 10
_TAPE_BYTES = 4 * BATCH_BYTES
"""Room for a batch's last launch, which takes up to twice the 32 KiB that a kernel's arguments can have."""

_free = CDLL(None).free


class KernelNode(Structure):
    """The driver's `CUDA_KERNEL_NODE_PARAMS`."""

    _fields_ = (
        ("func", c_void_p),
        *((f"{shape}Dim{axis}", c_uint32) for shape in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint32),
        *((name, c_void_p) for name in ("kernelParams", "extra", "kern", "ctx")),
    )


class TapedLaunch(KernelNode):
    """A pointer to each argument follows it on the tape, and then their values. `bytes` includes those."""

    _fields_ = (("bytes", c_int64), ("pointers", c_void_p * 0))


class Batch(Structure):
    """A slot of the hash table. `graph` is null, or an executable graph made from the `bytes` of tape in `copy`."""

    _fields_ = (("hash", c_int64), ("score", c_int64), ("graph", c_void_p), ("copy", c_void_p), ("bytes", c_int64))


class Batcher(Structure):
    failed: int
    _fields_ = (
        *((name, c_void_p) for name in (*FUNCTIONS, "stream")),
        ("failed", c_int64),  # an index into `FUNCTIONS`
        ("launches", c_int64),  # on the tape
        ("used", c_int64),  # bytes of the tape
        ("pending", c_int64),  # launches since a batch last ended with an iteration
        ("queued", c_int64),  # nodes replayed since the last wait
        ("batches", Batch * (1 << SLOT_BITS)),
        ("tape", c_uint8 * _TAPE_BYTES),
    )

    def __init__(self, functions: Sequence[int], stream: int) -> None:
        super().__init__(*functions, stream=stream)

    def take_failure(self) -> str:
        """The name of the function whose status the host program has returned."""
        name, self.failed = FUNCTIONS[self.failed], 0
        return name

    def take_graphs(self) -> Iterator[int]:
        """Forget the executable graphs, for the caller to destroy."""
        for batch in self.batches:
            if graph := batch.graph:
                copy, batch.graph, batch.score = batch.copy, None, 0
                _free(c_void_p(copy))
                yield graph
