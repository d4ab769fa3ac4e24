"""Stand-ins for other libraries' arrays on the GPU, made with the driver alone."""

import weakref
from contextlib import contextmanager

import numpy as np

import polyacc
from polyacc.arrays import dlpack
from polyacc.runtime.views import View
from tests.support.compare import _owner


def driver(name, *args):
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*args)
    assert not status, (name, status)
    return results[0] if results else None


@contextmanager
def context():
    driver("cuInit", 0)
    driver("cuCtxPushCurrent", driver("cuDevicePrimaryCtxRetain", 0))
    try:
        yield
    finally:
        driver("cuCtxPopCurrent")


def new_stream():
    """One that the default stream does not wait for."""
    with context():
        return int(driver("cuStreamCreate", 1))


def _free(address):
    from cuda.bindings import driver

    with context():
        driver.cuMemFree(address)


class Block:
    """A copy on the GPU of the memory that a contiguous array has."""

    def __init__(self, host):
        self.host = host
        with context():
            self.address = int(driver("cuMemAlloc", max(host.nbytes, 1)))
            if host.nbytes:
                driver("cuMemcpyHtoD", self.address, host.ctypes.data, host.nbytes)
            driver("cuCtxSynchronize")
        weakref.finalize(self, _free, self.address).atexit = False

    def read(self, stream=1):
        """As work on `stream` sees it."""
        values = np.empty_like(self.host)
        with context():
            if values.nbytes:
                driver("cuMemcpyDtoHAsync", values.ctypes.data, self.address, values.nbytes, stream)
            driver("cuStreamSynchronize", stream)
        return values

    def fill_later(self, source, stream):
        """Queue a copy from another block."""
        with context():
            driver("cuMemcpyDtoDAsync", self.address, source.address, self.host.nbytes, stream)

    def address_of(self, part):
        return self.address + part.ctypes.data - self.host.ctypes.data if part.size else 0


class Described:
    """It has `__cuda_array_interface__` alone. `part` is a view of the block's host array."""

    def __init__(self, block, part=None, stream=None):
        part = block.host if part is None else part
        self.block = block
        self.__cuda_array_interface__ = {
            **part.__array_interface__,
            "data": (block.address_of(part), not part.flags.writeable),
            "stream": stream,
        }


class Packed:
    """It has DLPack alone, and keeps its stream to itself."""

    def __init__(self, block, part=None, stream=1):
        part = block.host if part is None else part
        self.block, self._stream = block, stream
        self._view = View(block.address_of(part), part.shape, part.strides, part.dtype, part.flags.writeable, 0)

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        with context():
            event = driver("cuEventCreate", 2)
            driver("cuEventRecord", event, self._stream)
            driver("cuStreamWaitEvent", stream or 1, event, 0)
            driver("cuEventDestroy", event)
        return dlpack.export(self._view, self, max_version)


def fetched(array):
    """A NumPy array with the values, the strides and the protection of a `DeviceArray`."""
    view = array._view
    start, stop = view.span if view.nbytes else (view.address, view.address)
    copy = np.ndarray(view.shape, view.dtype, np.empty(stop - start, np.uint8), view.address - start, view.strides)
    copy[...] = array.copy_to_host()
    copy.flags.writeable = view.writable
    return copy


class OnDevice:
    """Calls a decorated function with its NumPy arrays moved to the GPU, overlaps and all, and moves them back."""

    def __init__(self, jitted, kind=Described, stays=lambda array: False):
        self._jitted, self._kind, self._stays = jitted, kind, stays

    def __getattr__(self, name):
        return getattr(self._jitted, name)

    def __call__(self, *args, **kwargs):
        blocks, originals = {}, {}

        def moved(value):
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(moved, value))
            if not isinstance(value, np.ndarray) or self._stays(value):
                return value
            owner = _owner(value)
            block = blocks[id(owner)] = blocks.get(id(owner)) or Block(owner)
            array = self._kind(block, value)
            originals[id(array)] = value, array
            return array

        def returned(value):
            if isinstance(value, tuple | list):
                return getattr(value, "_make", type(value))(map(returned, value))
            if not isinstance(value, polyacc.DeviceArray):
                return originals[id(value)][0] if id(value) in originals else value
            view = value._view
            if not (block := next((b for b in blocks.values() if 0 <= view.address - b.address < b.host.nbytes), None)):
                return fetched(value)
            part = np.ndarray(view.shape, view.dtype, block.host.ravel("K"), view.address - block.address, view.strides)
            part.flags.writeable &= view.writable
            return part

        try:
            return returned(self._jitted(*moved(args), **{name: moved(value) for name, value in kwargs.items()}))
        finally:
            for block in blocks.values():
                if (values := block.read()).tobytes() != block.host.tobytes():
                    block.host[...] = values
