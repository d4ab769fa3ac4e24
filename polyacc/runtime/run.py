"""Run regions on a device for a caller that has no host code between them: a loaded binary, or a Dask task."""

from __future__ import annotations

from collections.abc import Sequence

from .device import Device, Fault
from .journal import Launch
from .launcher import Trapped
from .operands import Reuse
from .table import BufferTable


def run_on_device(device: Device, launches: Sequence[Launch]) -> tuple[int, Exception | None]:
    """The number of launches whose results have reached the host, and what has stopped the others."""
    table, started = None, 0
    try:
        (table := BufferTable.take(device)).begin()
        for program, frame in launches:
            table.run(program, frame, program.probe(frame.ctypes.data), Reuse(lasting=len(launches) > 1))
            started += 1
        table.commit()
        return started, None
    except (Trapped, Fault, MemoryError) as failure:
        return started - sum(isinstance(step, Launch) for step in (table.rewind() if table else ())), failure
    finally:
        if table:
            table.give_back()
