"""Which of a machine's GPUs each Dask worker uses."""

from __future__ import annotations

import errno
import itertools
import socket
import sys
import threading
import weakref
from contextlib import suppress

from ..runtime import cuda
from ..runtime.device import Fault
from ..runtime.driver import Driver

_ORDINALS: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_CHOOSING = threading.Lock()


def own_gpu() -> int:
    """The ordinal of the GPU that had the fewest workers when this one first asked. It opens no context."""
    worker = _worker()
    with _CHOOSING:
        if worker not in _ORDINALS:
            _ORDINALS[worker] = _take_seat(worker)
        return _ORDINALS[worker]


def _worker() -> object:
    """Under Dask's local schedulers, the process is the worker."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return sys


def _take_seat(worker: object) -> int:
    """A seat is an abstract socket name. Only one worker can bind it, and it is free again however that one ends.

    The name has the GPU's place on the bus, because `CUDA_VISIBLE_DEVICES` may number the GPUs differently for each
    worker. Nothing listens on the socket.
    """
    try:
        devices = [device for ordinal in range(Driver().gpus) if (device := cuda.usable_device(ordinal))]
        if len(devices) > 1:
            for seat in itertools.count():
                for device in devices:
                    if _bind(f"\0polyacc GPU {device.bus_address} seat {seat}", worker):
                        return device.ordinal
    except (Fault, OSError):
        return 0
    return devices[0].ordinal if devices else 0


def _bind(name: str, worker: object) -> bool:
    seat = socket.socket(socket.AF_UNIX)
    try:
        seat.bind(name)
    except OSError as error:
        seat.close()
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    weakref.finalize(worker, seat.close)
    return True
