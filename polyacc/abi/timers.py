"""The memory through which native code times itself. `runtime/events.ll` and `runtime/meter.ll` have the code."""

from ctypes import Structure, c_int64, c_void_p

LAPS = 128
IN, OUT, WITHIN = range(3)
"""The directions of a copy: to the device, to the host, and from one place on the device to another."""
REGIONS = 3
"""Beside the directions, what an account counts."""


class Timer(Structure):
    """The runs of one kernel, region or direction of copies. Times are in nanoseconds."""

    _fields_ = (("kernel", c_void_p), *((name, c_int64) for name in ("calls", "total", "minimum", "maximum", "bytes")))


class Watch(Structure):
    """The global `watch` of a binary for the CPU: its timers, which are null outside a profile, and their functions."""

    _fields_ = tuple((name, c_void_p) for name in ("region", "kernels", "now", "add_since"))


class Lap(Structure):
    """The device events before and after some work, and the timer that gets the time between them."""

    _fields_ = tuple((name, c_void_p) for name in ("start", "end", "timer"))


class Ring(Structure):
    """The laps of one stream, with the driver's functions or the emulator's stand-ins for them."""

    FUNCTIONS = ("cuEventRecord", "cuEventSynchronize", "cuEventElapsedTime")
    FORWARDED = (
        "cuMemsetD8Async",
        "cuMemcpyDtoDAsync",
        "cuMemcpyDtoHAsync",
        "cuMemcpyHtoDAsync",
        "cuStreamSynchronize",
    )
    """The functions of a table that take its stream. In a profile, each gives way to `timed_NAME` of `events.ll`."""
    _fields_ = (
        *((name, c_void_p) for name in (*FUNCTIONS, *FORWARDED, "cuLaunchKernel", "stream")),
        ("copies", c_void_p * 3),  # the timer of each direction
        ("ended", c_int64),  # how many laps have both their events recorded
        ("read", c_int64),  # how many of those have been added to their timers
        ("laps", Lap * LAPS),
    )


class Account(Structure):
    """What one signature has spent in one place: numba's loops, the CPU target or a device."""

    _fields_ = (
        ("nanoseconds", c_int64),
        ("calls", c_int64),  # only in that of numba's loops, where every call ends
        ("counts", c_int64 * 4),  # the bytes that were copied in each direction, and the regions that ran
    )


class Meter(Structure):
    """One thread."""

    _fields_ = (
        ("account", c_void_p),  # null outside any call
        ("since", c_int64),
        ("nanoseconds", c_int64),  # in calls, over all accounts
        ("is_muted", c_int64),
    )
