"""What a target runs on, and the peaks of its roofline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ..abi.target import TargetPolicy
from ..cpu.processor import host
from ..errors import DeviceError
from ..jit.call.cores import thread_count
from ..runtime import cuda
from ..runtime.device import Fault
from . import host_peaks

_HALF_PRODUCTS = {70: 512, 72: 512, 75: 512, 80: 1024, 86: 512, 87: 1024, 89: 512, 90: 2048, 100: 4096, 120: 512}
"""The multiply-adds of dense float16 matrices for a multiprocessor and a cycle, by compute capability."""
_DOUBLE_PRODUCTS = {80: 64, 90: 128}


@dataclass(frozen=True)
class Description:
    name: str
    facts: dict[str, str]
    bandwidth: float | None
    """Of memory, in bytes a second."""
    flops: dict[str, float]
    """A second: `f32` and `f64`, and for tensor cores `f64_tensor`, `tf32`, `f16`, `bf16` and `f8`.

    Older chips multiply 8-bit floats as float16.
    """
    memory: int | None = None
    """Of a GPU, in bytes."""
    threads: int | None = None
    """Of a CPU, whose peaks are measured with these."""

    def bandwidth_for(self, footprint: int) -> float | None:
        """On the CPU, repeated calls find small arrays in a cache."""
        return host_peaks.bandwidth(self.threads, footprint) if self.threads else self.bandwidth

    def peak(self, dtype: str, math: str | None = None) -> float | None:
        """The most that arithmetic on `f32` or `f64` can reach."""
        units = (dtype, f"{dtype}_tensor", math if dtype == "f32" else None)
        return max((rate for unit, rate in self.flops.items() if unit in units), default=None)

    def __str__(self) -> str:
        memory = {"Peak bandwidth": f"{self.bandwidth / 2**30:,.1f} GiB/s"} if self.bandwidth else {}
        rates = {f"Peak {unit.replace('_', ' ')}": f"{rate / 1e9:,.0f} GFLOP/s" for unit, rate in self.flops.items()}
        details = self.facts | memory | rates
        width = max(map(len, details))
        return "\n".join([self.name, *(f"  {name:{width}}  {value}" for name, value in details.items())])


def describe(target: str) -> Description:
    """Raises `DeviceError` for `cuda` without a GPU. `auto` is the GPU if there is one."""
    policy = TargetPolicy(target)
    if policy.requires_gpu or (policy.is_automatic and cuda.usable_device()):
        try:
            return _gpu(cuda.find_device())
        except Fault as fault:
            raise DeviceError(f"there is no usable GPU: {fault}") from None
    if policy is TargetPolicy.EMULATE:
        return Description("GPU emulator", {"Runs on": "one thread of the CPU; its times are not GPU times"}, None, {})
    return _cpu(thread_count())


@cache
def _gpu(device: cuda.Cuda) -> Description:
    chip, hertz = device.chip, 1e3 * device.attribute("CLOCK_RATE")
    facts = {
        "Compute capability": f"{chip.architecture // 10}.{chip.architecture % 10}",
        "Multiprocessors": f"{chip.multiprocessors} at {hertz / 1e6:,.0f} MHz",
        "Memory": f"{device.capacity / 2**30:.1f} GiB",
        "L2 cache": f"{device.attribute('L2_CACHE_SIZE') / 2**20:g} MiB",
        "Shared memory": f"{chip.shared_bytes / 2**10:g} KiB for a block",
    }
    transfers = 2e3 * device.attribute("MEMORY_CLOCK_RATE")
    products = _products(chip.architecture, device.attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"))
    flops = {unit: 2 * count * chip.multiprocessors * hertz for unit, count in products}
    bandwidth = transfers * device.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 or None
    return Description(device.name, facts, bandwidth, flops, device.capacity)


def _products(architecture: int, double_ratio: int) -> Iterator[tuple[str, float]]:
    lanes = 64 if architecture <= 80 else 128
    yield from (("f32", lanes), ("f64", lanes / double_ratio))
    if architecture in _DOUBLE_PRODUCTS:
        yield "f64_tensor", _DOUBLE_PRODUCTS[architecture]
    if half := _HALF_PRODUCTS.get(architecture):
        yield from (("tf32", half / 2), ("f16", half), ("bf16", half)) if architecture >= 80 else [("f16", half)]
        yield "f8", 2 * half if architecture >= 89 else half


@cache
def _cpu(threads: int) -> Description:
    facts = {"Threads": str(threads), "Vectors": f"{8 * host().vector_bytes} bits", "Peaks": "measured just now"}
    doubles = host_peaks.double_flops(threads)
    flops = {"f32": 2 * doubles, "f64": doubles}
    return Description(f"{llvm.get_host_cpu_name()} CPU", facts, host_peaks.bandwidth(threads), flops, threads=threads)
