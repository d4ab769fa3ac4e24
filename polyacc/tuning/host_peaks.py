"""Quick measurements of the processor's limits."""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from ..codegen.native import host_object
from ..codegen.text import Function, Module
from ..cpu.processor import host
from ..runtime.program import ObjectCode

_CHAINS, _STEPS = 12, 1 << 22
"""Enough independent sums to fill two pipes, and few enough for 16 registers."""
_UNROLLED = 8
_LEAST_PART, _MOST_BYTES = 16 << 10, 256 << 20
"""The first fits in any first-level cache, and the second in hardly any cache."""
_ROUNDS = 5


def _least_seconds(work: Callable[[int], object], threads: int) -> float:
    """Of the slowest thread. Processor time leaves out the turns of other programs, so a busy machine does as well."""

    def timed(thread: int) -> float:
        started = time.thread_time()
        work(thread)
        return time.thread_time() - started

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or threads
    with ThreadPoolExecutor(threads) as pool:
        return max(threads / cores, 1) * min(max(pool.map(timed, range(threads))) for _ in range(_ROUNDS))


def bandwidth(threads: int, footprint: int | None = None) -> float:
    """Of an update in place, which reads and writes each byte once. A small `footprint` gives that of a cache."""
    part = min(_MOST_BYTES if footprint is None else footprint, _MOST_BYTES) // threads
    return _bandwidth(threads, 1 << max(part, _LEAST_PART).bit_length() - 1)


@cache
def _bandwidth(threads: int, part: int) -> float:
    update, passes = _compiled(_update), max(_MOST_BYTES // threads // part, 1)
    memory = np.ones((threads, (part + host().vector_bytes) // 8))
    starts = [row.ctypes.data + -row.ctypes.data % host().vector_bytes for row in memory]
    return 2 * part * passes * threads / _least_seconds(lambda k: update(starts[k], part // 8, passes), threads)


def double_flops(threads: int) -> float:
    chains, lanes = _compiled(_chains), host().vector_bytes // 8
    memory = np.zeros((threads, _CHAINS + 1, lanes))
    seconds = _least_seconds(lambda k: chains(memory[k].ctypes.data, 0, _STEPS), threads)
    return 2 * lanes * _CHAINS * _STEPS * threads / seconds


@cache
def _compiled(write_body: Callable[[Function, int], None]) -> Callable[[int, int, int], None]:
    function = Function(module := Module())
    write_body(function, host().vector_bytes // 8)
    function.do("ret void")
    function.define("void @probe(ptr %memory, i64 %words, i64 %steps)")
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return kind(ObjectCode(host_object(str(module), 2)).address("probe"))


def _update(function: Function, lanes: int) -> None:
    """for step: memory[:words] += 1"""
    vector = f"<{lanes} x double>"
    ones = f"<{', '.join(['double 1.0'] * lanes)}>"
    with function.loop("0", "%steps"), function.loop("0", "%words", str(lanes * _UNROLLED)) as start:
        for place in [function.word(function.word("%memory", start), lanes * k) for k in range(_UNROLLED)]:
            old = function.let(f"load {vector}, ptr {place}, align 8")
            function.do(f"store {vector} {function.let(f'fadd {vector} {old}, {ones}')}, ptr {place}, align 8")


def _chains(function: Function, lanes: int) -> None:
    """for step: for k: x[k] = x[k] * c + c, where `memory` has c and then x."""
    vector = f"<{lanes} x double>"
    places = [function.word("%memory", lanes * k) for k in range(_CHAINS + 1)]
    factor = function.let(f"load {vector}, ptr {places[0]}, align 8")
    with function.loop("0", "%steps"):
        for place in places[1:]:
            old = function.let(f"load {vector}, ptr {place}, align 8")
            new = function.call(vector, f"llvm.fmuladd.v{lanes}f64", *(f"{vector} {v}" for v in (old, factor, factor)))
            function.do(f"store {vector} {new}, ptr {place}, align 8")
