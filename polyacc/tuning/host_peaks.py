"""Quick measurements of the processor's limits."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from ..codegen.native import host_object
from ..codegen.text import Function, Module
from ..runtime.program import ObjectCode

_CHAINS, _STEPS = 12, 1 << 22
"""Enough independent sums to fill two pipes, and few enough for 16 registers."""
_STREAMED_BYTES = 256 << 20


def vector_bytes() -> int:
    features = llvm.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def _least_seconds(work: Callable[[int], object], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - started)
    return min(times)


def bandwidth(threads: int) -> float:
    """Of an update in place, which reads and writes each byte once."""
    parts = np.array_split(np.ones(_STREAMED_BYTES // 8), threads)
    return 2 * _STREAMED_BYTES / _least_seconds(lambda k: np.add(parts[k], 1.0, out=parts[k]), threads)


def double_flops(threads: int) -> float:
    lanes = vector_bytes() // 8
    chains = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ObjectCode(host_object(_chains(lanes), 2)).address("chains"))
    memory = np.zeros((threads, _CHAINS + 1, lanes))
    return 2 * lanes * _CHAINS * _STEPS * threads / _least_seconds(lambda k: chains(memory[k].ctypes.data), threads)


def _chains(lanes: int) -> str:
    """for step: for k: x[k] = x[k] * c + c, where `memory` has c and then x."""
    function, vector = Function(module := Module()), f"<{lanes} x double>"
    places = [function.word("%memory", lanes * k) for k in range(_CHAINS + 1)]
    factor = function.let(f"load {vector}, ptr {places[0]}, align 8")
    with function.loop("0", str(_STEPS)):
        for place in places[1:]:
            old = function.let(f"load {vector}, ptr {place}, align 8")
            new = function.call(vector, f"llvm.fmuladd.v{lanes}f64", *(f"{vector} {v}" for v in (old, factor, factor)))
            function.do(f"store {vector} {new}, ptr {place}, align 8")
    function.do("ret void")
    function.define("void @chains(ptr %memory)")
    return str(module)
