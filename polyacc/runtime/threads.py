"""A pool of native threads, whose code is `cpu/pool.ll`. The CPU target has one, and copies have another.

numba's own pool is not used: its OpenMP layer kills a forked child, and its workqueue layer aborts
on concurrent callers.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from types import NoneType
from typing import Any

from ..abi.pool import MOST_THREADS, PoolState
from .program import keep_for_ever

_libc = ctypes.CDLL(None)


class Pool:
    def __init__(self, wanted: Callable[[], int], find_counter: Callable[[], Any] = NoneType) -> None:
        """`wanted` gives the number of threads. It is constant until `find_counter` returns a C function for it."""
        self._wanted, self._find_counter = wanted, find_counter
        self._state = PoolState()
        self.address = ctypes.addressof(self._state)
        self.worker_code = 0
        """The address of `pool.work` in any loaded program."""
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        keep_for_ever(self)

    def _reset(self) -> None:
        ctypes.memset(self.address, 0, ctypes.sizeof(PoolState))
        self._state.start_workers, self._state.find_counter = self.start, self._find_counter
        self._workers = 0
        self._lock = threading.Lock()
        _libc.pthread_mutex_init(self._state.mutex, None)
        _libc.pthread_cond_init(self._state.condition, None)

    def start(self) -> int:
        """Have enough workers running, and return how many threads a launch may use."""
        wanted = min(self._wanted(), MOST_THREADS)
        with self._lock:
            while self._workers + 1 < wanted:
                handle, code, state = map(ctypes.c_void_p, (None, self.worker_code, self.address))
                if _libc.pthread_create(ctypes.byref(handle), None, code, state):
                    break
                self._workers += 1
            self._state.existing, self._state.wanted = self._workers + 1, wanted
            self._state.counter = ctypes.cast(self._find_counter(), ctypes.c_void_p)
        return wanted
