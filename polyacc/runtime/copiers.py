"""A few threads that copy host memory, since one alone gets only a part of the memory's bandwidth."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
LANES = 4


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(LANES, os.cpu_count() or 1), "polyacc-copy")


os.register_at_fork(after_in_child=_threads.cache_clear)


def _run(done: Future[_T], job: Callable[[], _T]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(job())
        except Exception as error:
            done.set_exception(error)


class Copiers:
    """No copy outlasts the `with` block that started it, however that ends. The memory may then be freed."""

    def __init__(self) -> None:
        self._started: list[Future[Any]] = []

    def __enter__(self) -> Copiers:
        return self

    def start(self, target: NDArray[Any], source: NDArray[Any]) -> Future[None]:
        return self.run(partial(np.copyto, target, source))

    def run(self, job: Callable[[], _T]) -> Future[_T]:
        done: Future[_T] = Future()
        self._started.append(done)  # before it can start, as Ctrl-C may come at any point
        try:
            _threads().submit(_run, done, job)
        except RuntimeError:  # no thread can be started, as in an `atexit` handler
            if done.cancel():
                _run(done := Future(), job)
        return done

    def __exit__(self, *_: object) -> None:
        try:
            wait([done for done in self._started if not done.cancel()])
        except BaseException:
            self.__exit__()
            raise


def in_threads(jobs: Iterable[Callable[[], _T]]) -> list[_T]:
    """Their results, once all have ended."""
    with Copiers() as copiers:
        started = [copiers.run(job) for job in jobs]
        return [each.result() for each in started]
