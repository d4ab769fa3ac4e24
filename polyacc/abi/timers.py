"""The memory through which native code times itself for a profile. `runtime/events.ll` has the code."""

from ctypes import Structure, c_int64, c_void_p

LAPS = 128
IN, OUT, WITHIN = range(3)
"""The directions of a copy: to the device, to the host, and from one place on the device to another."""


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
