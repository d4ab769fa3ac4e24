"""The compile worker: a process that can be killed, as isl may run for ever and LLVM may abort."""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, TypeVar

from . import timing
from .abi.binary import Binary
from .abi.target import Target
from .pipeline import build
from .schedules.script import Script
from .scop import limits
from .scop.model import Scop
from .scop.rejection import Rejection, Unavailable, Unsupported

# The package is entered without its `__init__`, which would spend half a second on importing numba.
_BOOTSTRAP = """
import sys, types
package = sys.modules["polyacc"] = types.ModuleType("polyacc")
package.__path__, sys.path[:] = sys.argv[1:2], sys.argv[2:]
from polyacc.worker import serve
serve()
"""
_TIMERS = {"schedule": (signal.ITIMER_VIRTUAL, signal.SIGVTALRM), "translate": (signal.ITIMER_PROF, signal.SIGPROF)}
"""Each counts processor time, so a busy machine does not trip it. Its signal ends the worker and names the stage."""
_T = TypeVar("_T")
_Job = Callable[[bool, Callable[[str], None]], _T]
_WRONG_GUESS_SECONDS = 0.3
"""A build that nobody wants is waited for only as long as a new worker takes to start."""
_PATIENCE = 4
"""A worker that takes this many times its limits in wall time is stuck."""


def serve() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for _, number in _TIMERS.values():  # a signal that the parent ignores or blocks is inherited as such
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    gc.freeze()  # so that no collection walks through the modules again
    now, cpu = timing.clock()
    spans = [timing.Span("worker's start", 0, now, cpu)]
    while requests.peek(1):
        with timing.recording("") as job:
            reply = _answer(requests)
        replies.write(pickle.dumps((reply, spans + job.children)))
        replies.flush()
        spans = []


def _answer(requests: BinaryIO) -> object:
    with timing.stage("messages"):
        job, use_isl, seconds = pickle.load(requests)

    def start(stage: str) -> None:
        for name, (timer, _) in _TIMERS.items():
            signal.setitimer(timer, seconds[name] if name == stage else 0)

    try:
        return job(use_isl, start)
    except Unsupported as refusal:
        return Rejection(refusal.line, refusal.reason, transient=isinstance(refusal, Unavailable))
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)
        return Rejection(0, "the compile worker ran out of memory", transient=True)
    except Exception:
        return Rejection.of_bug(0, traceback.format_exc())
    finally:
        start("")


class Worker:
    """Serves one caller at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._ahead: tuple[Scop, Target] | None = None
        """What the worker is building, or has built, before anyone waits for it."""
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._disown)

    def start_early(self) -> None:
        """Let the worker's imports overlap with numba's type inference. A failure will show again later."""
        with suppress(OSError, TypeError):
            self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        if self._process and self._process.poll() is not None:
            self.stop()
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, os.path.dirname(os.path.abspath(__file__)), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # or importing NumPy starts a thread for each core
            start_new_session=True,
        )
        return self._process

    def stop(self) -> int | None:
        process, self._process, self._ahead = self._process, None, None
        if not process:
            return None
        with suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()

    def _disown(self) -> None:
        """In a forked child, the pipes belong to the parent's worker."""
        process, self._process, self._ahead = self._process, None, None
        if process and process.stdin and process.stdout:
            with open(os.devnull, "r+b") as nowhere:
                for pipe in (process.stdin, process.stdout):
                    os.dup2(nowhere.fileno(), pipe.fileno())
            process.returncode = 0

    def build_ahead(self, scop: Scop, target: Target) -> None:
        """Start on what the next `build` is expected to be, for a function's first region, and do not wait."""
        self._drop_guess()
        if self._send(partial(build, scop, target, 0, script=None), True) is None:
            self._ahead = scop, target

    def build(self, scop: Scop, target: Target, first_kernel: int, script: Script | None) -> Binary | Rejection:
        is_sent = bool(
            self._ahead and self._ahead[0] is scop and (self._ahead[1], 0, None) == (target, first_kernel, script)
        )
        return self.run(partial(build, scop, target, first_kernel, script=script), is_sent)

    def run(self, job: _Job[_T], is_sent: bool = False) -> _T | Rejection:
        """Call `job(use_isl, begin)` in the worker. Its result must be neither a number nor a text.

        If isl's scheduler takes too long, the loops are tried once more as they are written.
        """
        if not is_sent:
            self._drop_guess()
        for use_isl in (True, False):
            asked = timing.clock()[0]
            problem = None if self._ahead else self._send(job, use_isl)
            reply: _T | Rejection | int | str = self._receive() if problem is None else problem
            if not isinstance(reply, int | str):
                return replace(reply, transient=True) if isinstance(reply, Rejection) and not use_isl else reply
            timing.adopt(timing.Span("an attempt that was given up", asked, timing.clock()[0], 0))
            failure = _failure(reply, _limits())
            if reply != -_TIMERS["schedule"][1]:
                break
        return replace(failure, transient=True)

    def _drop_guess(self) -> None:
        if self._ahead and self._has_reply(_WRONG_GUESS_SECONDS):
            self._receive()
        elif self._ahead:
            self.stop()

    def _send(self, job: _Job[object], use_isl: bool) -> int | str | None:
        """None, or else the worker's exit status, or what else went wrong."""
        try:
            with timing.stage("messages"):
                message = pickle.dumps((job, use_isl, _limits()))
        except RecursionError:
            return "could not be sent an expression that is nested so deeply"
        try:
            requests = self._start().stdin
        except (OSError, TypeError) as error:
            return f"could not be started ({error})"
        assert requests
        try:
            requests.write(message)
            requests.flush()
        except OSError:
            return self._exit_status()
        except BaseException:  # Ctrl-C
            self.stop()
            raise
        return None

    def _has_reply(self, seconds: float) -> bool:
        assert self._process and self._process.stdout
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        return bool(waiting.poll(1000 * seconds))

    def _receive(self) -> Any:
        """The reply, or the worker's exit status, or what else went wrong."""
        assert self._process and self._process.stdout
        try:
            self._ahead = None
            if not self._has_reply(patience := _PATIENCE * sum(_limits().values())):
                self.stop()
                return f"gave no answer in {patience:g} s"
            answer: tuple[object, list[timing.Span]] = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return self._exit_status()
        except BaseException:  # Ctrl-C
            self.stop()
            raise
        reply, spans = answer
        for span in spans:
            timing.adopt(span)
        return reply

    def _exit_status(self) -> int:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        return self.stop() or 0


def _limits() -> dict[str, float]:
    return {"schedule": limits.SCHEDULING_SECONDS, "translate": limits.TRANSLATION_SECONDS}


def _failure(status: int | str, seconds: dict[str, float]) -> Rejection:
    if status == -_TIMERS["schedule"][1]:
        return Rejection(0, f"scheduling took more than the limit of {seconds['schedule']:g} s")
    if status == -_TIMERS["translate"][1]:
        return Rejection(0, f"generating code took more than the limit of {seconds['translate']:g} s")
    if isinstance(status, str):
        return Rejection(0, f"the compile worker {status}")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    crashed = status in (-signal.SIGABRT, -signal.SIGSEGV)
    reason = f"the compile worker died ({cause})"
    return Rejection.of_bug(0, reason) if crashed else Rejection(0, reason)
