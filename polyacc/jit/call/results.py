"""What a call with foreign arrays returns, from what numba's code has returned.

numba's result                      the caller's
an argument's stand-in              that argument
a view of one                       a `DeviceArray` in the argument's memory
an array that only the results      an array like the first argument on a GPU, in the memory that the kernels have
    refer to                            written
any other                           itself, as something on the host shares its memory
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba.core.runtime._nrt_python import _MemInfo
from numpy.typing import NDArray

from ...arrays.device_array import DeviceArray, can_hold, on_host
from ...arrays.dlpack import Unusable
from ...arrays.libraries import in_library_of, library_of
from ...errors import OffloadWarning
from ...runtime.capturing import CapturingTable
from ...runtime.cuda import LEGACY_STREAM, Cuda
from ...runtime.device import NoRoom
from ...runtime.host_buffers import Extent
from ...runtime.memory import ANYWHERE
from ...runtime.table import BufferTable
from ...runtime.views import View, shared_view
from .foreign import Arguments, Foreign, leaves, like
from .state import FunctionState

_Array = NDArray[Any]


def home_of(foreign: Foreign) -> tuple[Any, int]:
    """The first argument on a GPU, and the stream of the results.

    That is the argument's, if a result can keep that stream alive or its library does.
    """
    position = 0
    while (view := foreign.views[position]).gpu is None:
        position += 1
    is_kept = type(array := foreign.arrays[position]) is DeviceArray or (library_of(array) and not view.hides_stream)
    return array, view.stream if is_kept else LEGACY_STREAM


def _allocated_bytes(array: Any) -> int:
    """Of the allocation of numba's that it lies in. The memory of an argument or a global has none."""
    return len(memoryview(array.base)) if type(array.base) is _MemInfo else 0


def _address(array: _Array) -> int:
    return int(array.ctypes.data)


class Results:
    __slots__ = ("_device", "_foreign", "_is_full", "_known", "_new", "_state", "_table", "streams")

    def __init__(
        self, state: FunctionState, foreign: Foreign, table: BufferTable | None = None, device: Cuda | None = None
    ) -> None:
        """With a table, the call has arguments on its `device`."""
        self._state, self._foreign, self._table, self._device = state, foreign, table, device
        self._known: dict[int, Any] = {}
        """What the caller gets, by the identity of what numba has returned."""
        self._new: list[DeviceArray] = []
        """Those that are to become another library's."""
        self._is_full: NoRoom | None = None
        self.streams: set[int] = set()
        """Those that results belong to. They have to wait for the call."""

    def restored(self, result: Any, given: Arguments) -> Any:
        """The call was `given` these. New arrays are `DeviceArray`s until they are `converted`."""
        if type(result) is np.ndarray and _allocated_bytes(result):
            self._adopt([result])  # the usual result, which cannot be an argument
            return self._known.get(id(result), result)
        ours, theirs = (leaves((*args, *kwargs.values())) for args, kwargs in (given, self._foreign.originals))
        arguments = [pair for pair in zip(ours, theirs, strict=True) if isinstance(pair[0], np.ndarray | list)]
        self._known = {id(made): original for made, original in arguments}
        hosts = {_address(made) for made, original in arguments if made is original and type(made) is not list}
        allocations: dict[int, list[_Array]] = {}
        for array in self._arrays(result):
            memory: Any = array.base
            if type(memory) is not _MemInfo:
                continue
            if _allocated_bytes(array):
                allocations.setdefault(memory.data, []).append(array)
            elif array.size:
                self._known[id(array)] = self._part(array)
            elif memory.data not in hosts:
                self._adopt([array])
        for arrays in allocations.values():
            self._adopt(arrays)
        return self._rebuilt(result, lambda each: self._known.get(id(each), each))

    def _arrays(self, value: Any) -> Iterator[_Array]:
        if id(value) in self._known:
            return
        if isinstance(value, np.ndarray):
            self._known[id(value)] = value
            yield value
        elif isinstance(value, tuple | list):
            for item in value:
                yield from self._arrays(item)

    def _rebuilt(self, value: Any, change: Callable[[Any], Any]) -> Any:
        if isinstance(value, tuple | list) and id(value) not in self._known:
            return like(value, [self._rebuilt(item, change) for item in value])
        return change(value)

    def _part(self, result: _Array) -> Any:
        """A view of an argument. Only our own arrays keep their streams alive."""
        foreign, address = self._foreign, _address(result)
        buffer = self._table.arguments.at(address) if self._table else None
        address += buffer.shift if buffer else 0
        for array, whole in zip(foreign.arrays, foreign.views, strict=True):
            if (whole in buffer.views if buffer else whole.gpu is None) and whole.span[0] <= address < whole.span[1]:
                result.flags.writeable &= buffer.is_writable if buffer else whole.writable
                if type(array) is DeviceArray:
                    return array._seen_as(_view(result, address, whole.gpu, whole.stream))
                if not buffer:
                    return result
                self.streams.add(LEGACY_STREAM)
                return DeviceArray(_view(result, address, whole.gpu, LEGACY_STREAM), (array, foreign.held))
        return result

    def _adopt(self, arrays: Sequence[_Array]) -> None:
        """These are all the results in one of numba's allocations, each with a reference to it."""
        table, memory = self._table, arrays[0].base
        assert isinstance(memory, _MemInfo)
        owner = table.owner_at(memory.data) if table else None
        is_shared = memory.refcount > len(arrays) + (owner is not None)
        for each in arrays:
            if not can_hold(each.dtype) or (is_shared and each.size):
                return
        if table:
            try:
                self._move(table, arrays, memory, owner)
                return
            except NoRoom as fault:
                self._is_full = fault
        elif not any(type(each) is DeviceArray for each in self._foreign.arrays):
            return
        for each in arrays:
            self._known[id(each)] = on_host(each)

    def _move(self, table: BufferTable, arrays: Sequence[_Array], memory: Any, owner: int | None) -> None:
        device, (model, stream), block, shift = self._device, home_of(self._foreign), None, 0
        assert device
        addresses, span = _places(arrays, memory)
        if span:
            address, start = table.detach(owner, memory.data, *span)
            shift = address - start
            if isinstance(table, CapturingTable):
                block = table.launcher.blocks[address][1]
                block.lease.queue = ANYWHERE  # where the graph is replayed
            else:
                block = device.lend(address, stream)
            self.streams.add(stream)
        home, made = model._home if type(model) is DeviceArray else None, self._known
        for k, each in enumerate(arrays):
            view = _view(each, addresses[k] + shift if each.size else 0, device.ordinal, stream)
            made[id(each)] = DeviceArray(view, block, home)
        if type(model) is not DeviceArray and library_of(model):
            self._new += [made[id(each)] for each in arrays]

    def converted(self, result: Any) -> Any:
        """With the new arrays as those of the first argument's library. The call's work has to be queued."""
        if self._is_full:
            self._warn(f"a result is a DeviceArray in host memory, as on the GPU {self._is_full}.", "no room")
        if not self._new:
            return result
        library, theirs = library_of(model := home_of(self._foreign)[0]), {}
        for array in self._new:
            try:
                theirs[id(array)] = in_library_of(model, array)
            except Unusable as why:
                self._warn(f"a result is a DeviceArray and no array of {library}, where it {why}.", str(why))
        return self._rebuilt(result, lambda each: theirs.get(id(each), each))

    def _warn(self, message: str, topic: str) -> None:
        self._state.warn(OffloadWarning, topic, self._state.function.__code__.co_firstlineno, message)


def _places(arrays: Sequence[_Array], memory: Any) -> tuple[list[int], tuple[int, int] | None]:
    """The addresses of arrays in one allocation, and the start and the stop of their elements."""
    if len(arrays) == 1 and arrays[0].flags.forc and 0 < (size := arrays[0].nbytes) == len(memoryview(memory)):
        return [memory.data], (memory.data, memory.data + size)  # the usual result fills it
    addresses = [_address(each) for each in arrays]
    pairs = zip(addresses, arrays, strict=True)
    spans = [Extent(address, each.itemsize, each.shape, each.strides).span for address, each in pairs if each.size]
    return addresses, (min(spans)[0], max(stop for _, stop in spans)) if spans else None


def _view(array: _Array, address: int, gpu: int | None, stream: int) -> View:
    return shared_view(address, array.shape, array.strides, array.dtype, array.flags.writeable, gpu, stream)
