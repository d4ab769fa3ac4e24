"""The state of `cpu/pool.ll`, which `runtime/threads.py` owns."""

from ctypes import Structure, c_int64, c_void_p, py_object

MOST_THREADS = 64
"""Compiled code has room for the scratch arrays of this many."""


class PoolState(Structure):
    _fields_ = (
        ("busy", c_int64),  # whether a caller has the pool
        ("offer", c_int64),  # the threads that may take part in the upper half, and the unclaimed tasks in the lower
        ("done", c_int64),
        ("tasks", c_int64),
        ("function", c_void_p),
        ("arguments", c_void_p),
        ("sleepers", c_int64),
        ("start_workers", py_object),  # a callable that returns the number of threads to use
        ("last_worker", c_int64),
        ("mutex", c_int64 * 16),
        ("condition", c_int64 * 16),
        ("existing", c_int64),  # threads, with the caller
        ("wanted", c_int64),
        ("counter", c_void_p),  # null, or a C function whose result replaces `wanted`
        ("find_counter", py_object),  # a built-in callable that is true once there is such a function
        ("doubtful", c_int64),  # how many jobs there have been that might have been short
    )


class Copy(Structure):
    """The arguments of a copy that the threads share."""

    _fields_ = (("target", c_void_p), ("source", c_void_p), ("bytes", c_int64))
