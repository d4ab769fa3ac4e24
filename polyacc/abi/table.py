"""The table of buffers as native code sees it. `runtime/table.py` keeps it, and says what it means."""

import ctypes
from ctypes import c_int64, c_void_p

READ, WRITE, OPAQUE = 1, 2, 4
"""How host code may use memory. `OPAQUE` is code that we cannot see into, which may reach any array of the host."""

UNOWNED = -1
"""In a frame, the owner of a writable array whose memory no reference keeps alive, as of `numba.carray`."""

MOST_GPUS = 64
"""Native code launches by itself on those with a lower ordinal."""
OLD_ELEMENT, NEW_ELEMENT = -1, -2

DRIVER = (
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuMemsetD8Async",
    "cuMemcpyDtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuMemcpyHtoDAsync",
    "cuStreamSynchronize",
)


class Row(ctypes.Structure):
    """One buffer. All the addresses are the host's, and `shift` leads from them to the device's."""

    _fields_ = (
        ("start", c_int64),
        ("stop", c_int64),
        ("shift", c_int64),
        ("denies", c_int64),  # the uses by host code that take a copy or an invalidation first
        ("is_writable", c_int64),
        ("valid_start", c_int64),  # what the device has the values of
        ("valid_stop", c_int64),
        ("dirty_start", c_int64),  # what kernels may write without telling Python
        ("dirty_stop", c_int64),
        ("baseline", c_int64),  # if not 0, the distance to a copy that a single element must be stored in too
    )


class Element(ctypes.Structure):
    """A record in the journal. That of a launch is the address of its binary's `kernels`, and then its frame."""

    _fields_ = (
        ("tag", c_int64),  # `OLD_ELEMENT` before it moves or is written, `NEW_ELEMENT` once host code has written it
        ("size", c_int64),
        ("address", c_int64),
        ("value", c_int64 * 2),
    )


class Table(ctypes.Structure):
    """It begins as the environment of a host program does."""

    _fields_ = (
        ("launch", c_void_p),
        ("stream", c_void_p),
        ("batcher", c_void_p),
        ("pauses_anywhere", c_int64),
        ("context", c_void_p),
        ("ordinal", c_int64),
        *((name, c_void_p) for name in DRIVER),
        ("owner", ctypes.py_object),
        ("rows", c_void_p),
        ("count", c_int64),
        ("is_direct", c_int64),  # whether native code may launch by itself
        ("is_open", c_int64),  # whether Python has something to do when the call ends
        ("is_torn", c_int64),  # whether the device's copies may be in no state that the program passes through
        ("elements", c_int64),  # how many more may move alone before the next launch
        ("journal", c_int64),  # the address of the next record, or 0 if no journal is kept
        ("journal_end", c_int64),
        ("scratch", c_int64),
        ("capacity", c_int64),
        ("wanted", c_int64),  # with `NO_MEMORY`, the capacity that a launch needs
        ("failure", c_int64),  # with `FAILED`, the driver's status
        ("failed_in", c_int64),  # and the position in `DRIVER` of what gave it, which is past the end for a launch
    )


ELEMENTS_PER_LAUNCH = 64
"""An element takes about 10 µs. Host code that uses more than these gets the whole array."""
