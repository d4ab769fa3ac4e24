"""One run of `polyacc exec`, from the program's import of numba to the table."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .. import files
from ..errors import OffloadWarning
from ..jit import hooks
from ..measurement.shadowing import Verifier
from ..runtime import meter
from . import decorators
from .page import page
from .summary import Entry, Summary, entries
from .table import table, width_of

REPORTS = {".json": Summary.as_json, ".html": page}


@dataclass(frozen=True)
class Request:
    """The flags of the command, as they pass through JSON to the new interpreter and to its workers."""

    only: Sequence[str]
    skip: Sequence[str]
    verify: bool
    report: str | None
    """An absolute path, since the program may change its folder."""


class Session:
    def __init__(self, request: Request, is_worker: bool) -> None:
        """A worker has the decorators, but nothing that it measured could be reported."""
        self._request = request
        self._verifier = hooks.verify = Verifier() if request.verify and not is_worker else None
        if not is_worker:
            meter.start()
        warnings.filterwarnings("ignore", "(?!.*the GPU failed)", OffloadWarning)  # the table says the rest
        decorators.install(only=request.only, skip=request.skip)

    def finish(self, command: Sequence[str], status: int, seconds: float, has_workers: bool) -> int:
        """Gives the exit status, which is the program's unless that is 0 and something here has failed."""
        found, checking = entries(self._verifier), self._verifier.seconds if self._verifier else 0.0
        summary = Summary(list(command), status, seconds, checking, found, list(self._notes(found, has_workers)))
        failure = self._write(summary)
        if stream := sys.__stderr__:
            with suppress(OSError, ValueError):  # the program may have closed it
                print("", table(summary, width_of(stream)), *filter(None, [failure]), sep="\n", file=stream, flush=True)
        return status or int(summary.differs or bool(failure))

    def _notes(self, found: Sequence[Entry], has_workers: bool) -> Iterator[str]:
        if any("emulate" in each.places for each in found):
            yield "The emulator's times are not GPU times."
        if has_workers:
            yield f"Calls in worker processes are not counted{' or verified' * self._request.verify}."
        for name in decorators.selection.unmatched:
            yield f"No module `{name}` has decorated a function, so naming it had no effect."

    def _write(self, summary: Summary) -> str | None:
        """The error, if the report cannot be written."""
        if path := self._request.report:
            render = next(render for suffix, render in REPORTS.items() if path.lower().endswith(suffix))
            try:
                files.write(path, render(summary).encode(errors="backslashreplace"))
            except OSError as error:
                return f"polyacc exec: cannot write {path}: {error.strerror}"
        return None
