"""A few threads that copy host memory, since one alone gets only a part of the memory's bandwidth."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

LANES = 4


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(LANES, os.cpu_count() or 1), "polyacc-copy")


os.register_at_fork(after_in_child=_threads.cache_clear)


def _copy(done: Future[None], target: NDArray[Any], source: NDArray[Any]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            np.copyto(target, source)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)


class Copiers:
    """No copy outlasts the `with` block that started it, however that ends. The memory may then be freed."""

    def __init__(self) -> None:
        self._started: list[Future[None]] = []

    def __enter__(self) -> Copiers:
        return self

    def start(self, target: NDArray[Any], source: NDArray[Any]) -> Future[None]:
        done: Future[None] = Future()
        self._started.append(done)  # before it can start, as Ctrl-C may come at any point
        try:
            _threads().submit(_copy, done, target, source)
        except RuntimeError:  # no thread can be started, as in an `atexit` handler
            if done.cancel():
                _copy(done := Future(), target, source)
        return done

    def __exit__(self, *_: object) -> None:
        try:
            wait([done for done in self._started if not done.cancel()])
        except BaseException:
            self.__exit__()
            raise
