"""An array that stays on the GPU between calls, with what a loop around those calls needs."""

from __future__ import annotations

import math
from typing import Any, overload

import numba
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..runtime import cuda
from ..runtime.dtypes import dtype_named, format_of, name_of
from ..runtime.memory import ANYWHERE, Block
from ..runtime.views import View, shared_view
from ..versions import OBJECTION
from . import dlpack, layouts, loops, transfers
from .dlpack import Unusable
from .layouts import Shape
from .places import UserStream, checked_device, checked_stream, opened_gpu
from .protocols import speaks_a_protocol, view_of
from .transfers import copy_of, using, whole

_NOT_NUMBAS = "gG"
"""The codes of extended precision, which are converted on the host."""


class DeviceArray:
    """What `to_device` returns. On a machine with no GPU, its elements are in host memory."""

    __slots__ = ("__weakref__", "_home", "_owner", "_view")

    def __init__(self, view: View, owner: object, home: object = None) -> None:
        """Not for users, who call `to_device`. `owner` keeps the memory alive, and `home` the view's stream."""
        self._view, self._owner, self._home = view, owner, home

    def _seen_as(self, view: View) -> DeviceArray:
        return DeviceArray(view, self._owner, self._home)

    def _escape(self) -> None:
        """From now on, streams that we do not know of may use the memory."""
        if type(self._owner) is Block:
            self._owner.lease.queue = ANYWHERE

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def strides(self) -> Shape:
        return self._view.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Any:
        """The rows, which are views, or else the elements, which come in one copy."""
        return iter(self.copy_to_host()) if self.ndim == 1 else map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.copy_to_host() if self.size == 1 else np.broadcast_to(False, self.shape))

    def __repr__(self) -> str:
        place = "the host" if self._view.gpu is None else f"GPU {self._view.gpu}"
        return f"<DeviceArray of {name_of(self.dtype)}, shape {self.shape}, on {place}>"

    @property
    def T(self) -> DeviceArray:
        return self._seen_as(layouts.relaid(self._view, self.shape[::-1], self.strides[::-1]))

    def reshape(self, shape: Any, *more: int) -> DeviceArray:
        """In C order. It is a view if NumPy's would be, and else a copy."""
        if view := layouts.reshaped(self._view, (shape, *more) if more else shape):
            return self._seen_as(view)
        return self.copy().reshape(shape, *more)

    def __getitem__(self, key: Any) -> Any:
        """An element comes to the host, after the calls so far. Anything else is a view."""
        view, is_number = layouts.indexed(self._view, key)
        return transfers.element_of(view) if is_number else self._seen_as(view)

    def __setitem__(self, key: Any, value: Any) -> None:
        _assign(self._seen_as(layouts.indexed(self._view, key)[0]), value)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("fill takes a number. Assign an array to `[...]`.")
        _assign(self, value)

    def copy(self, order: str = "C") -> DeviceArray:
        return self._copied(self.dtype, order, "copy")

    def astype(self, dtype: DTypeLike, order: str = "K", *, copy: bool = True) -> DeviceArray:
        dtype, view = _checked_type(dtype, "astype"), self._view
        strides = layouts.new_strides(self.shape, dtype.itemsize, order, view)
        if not copy and dtype == self.dtype and (order == "K" or strides == self.strides):
            return self
        return self._copied(dtype, order, "astype")

    def _copied(self, dtype: np.dtype[Any], order: str, purpose: str) -> DeviceArray:
        strides = layouts.new_strides(self.shape, dtype.itemsize, order, self._view)
        copy = _new(self.shape, strides, dtype, self._view.gpu, self._view.stream, self._home, purpose)
        _assign(copy, self)
        return copy

    def copy_to_host(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """A new NumPy array, or `out`, with the results of all the calls so far."""
        view = self._view
        if out is None:
            return copy_of(view)
        _check_out(out, self)
        if view.gpu is not None and view.nbytes and view.is_dense and out.strides == view.strides:
            transfers.fetch(out, view)
        else:
            whole(out)[...] = whole(view.array(None) if view.gpu is None else copy_of(view))
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray can only become a NumPy array by a copy")
        return np.asarray(self.copy_to_host(), dtype)

    def __copy__(self, _memo: object = None) -> DeviceArray:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        return to_device, (self.copy_to_host(),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._view.gpu is None:
            raise AttributeError("this DeviceArray is in host memory, so it has no __cuda_array_interface__")
        self._escape()
        return {**self._view.interface, "stream": self._view.stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self._view.gpu is None else (dlpack.CUDA, self._view.gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view, here = self._view, self.__dlpack_device__()
        if (wanted := tuple(dl_device or here)) != here:
            if wanted != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"the array is on the DLPack device {here}, and cannot be given on {wanted}")
            return on_host(self.copy_to_host()).__dlpack__(max_version=max_version)
        if copy:
            return self.copy("K").__dlpack__(stream=stream, max_version=max_version)
        self._escape()
        if view.gpu is not None and (consumer := stream or cuda.LEGACY_STREAM) not in (-1, view.stream):
            with using(view.gpu, "sharing an array") as device:
                if device.is_capturing(view.stream) == device.is_capturing(consumer):
                    device.order(view.stream, consumer)
        return dlpack.export(view, self, max_version)


class _PlainArray(np.ndarray[Any, Any]):
    """What `to_device` returns when polyacc does not compile functions, which then index their arguments themselves."""

    def copy_to_host(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        if out is None:
            return np.array(self)
        _check_out(out, self)
        out[...] = self
        return out


def _check_out(out: object, source: Any) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"copy_to_host takes a NumPy array, not a {type(out).__name__}")
    if (out.shape, out.dtype) != (source.shape, source.dtype):
        raise ValueError(f"`out` is {out.dtype} of shape {out.shape}, and the array {source.dtype} of {source.shape}")
    if not out.flags.writeable:
        raise ValueError("`out` is read-only")


def can_hold(dtype: np.dtype[Any]) -> bool:
    """Whether a `DeviceArray` can have such elements."""
    return dtype.kind in "biufcmM" or bool(format_of(dtype) or (dtype.names and dtype.itemsize and not dtype.hasobject))


def _checked_type(given: DTypeLike, purpose: str) -> np.dtype[Any]:
    if not can_hold(dtype := dtype_named(given)):
        raise TypeError(f"{purpose} takes an array of numbers, times or records, and this one has the type {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def on_host(array: NDArray[Any]) -> DeviceArray:
    view = shared_view(array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable, None, 0)
    return DeviceArray(view, array)


def _new(
    shape: Shape, strides: Shape, dtype: np.dtype[Any], gpu: int | None, stream: int, home: object, purpose: str
) -> DeviceArray:
    if (size := math.prod(shape) * dtype.itemsize) >= 1 << 63:
        raise ValueError(f"{purpose}: an array of {dtype} with the shape {shape} is too big")
    if gpu is None:
        return on_host(np.ndarray(shape, dtype, np.empty(size, np.uint8), 0, strides))
    block = transfers.allocate(gpu, size, stream, purpose) if size else None
    address = block.lease.address if block else 0
    return DeviceArray(shared_view(address, shape, strides, dtype, True, gpu, stream), block, home)


def _assign(target: DeviceArray, value: Any) -> None:
    """`target[...] = value`, with NumPy's broadcasting, conversions and errors."""
    view = target._view
    if not view.writable:
        raise ValueError("assignment destination is read-only")
    if view.gpu is None:
        is_here = isinstance(value, DeviceArray) and value._view.gpu is None
        ours, theirs = view.array(None), value._view.array(None) if is_here else _as_host_value(value)
        if isinstance(theirs, np.ndarray) and theirs.dtype == ours.dtype:
            ours, theirs = whole(ours), whole(theirs)
        ours[...] = theirs
    elif isinstance(value, DeviceArray) and value._view.gpu == view.gpu and _converts(value.dtype, view.dtype):
        _copy_within(target, value)
    else:
        _copy_in(target, _as_host_value(value))


def _converts(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return source == target or (_is_numbas(source) and _is_numbas(target))


def _is_numbas(dtype: np.dtype[Any]) -> bool:
    return bool(format_of(dtype)) or (dtype.kind in "biufc" and dtype.char not in _NOT_NUMBAS and dtype.isbuiltin == 1)


def _copy_in(target: DeviceArray, value: Any) -> None:
    view = target._view
    if not (type(host := value) is np.ndarray and host.dtype == view.dtype):
        host = np.array(value, view.dtype) if view.dtype.names else np.empty(np.shape(value), view.dtype)
        host[...] = value
    layouts.broadcast(host.shape, host.strides, view.shape)
    if not view.nbytes:
        return
    if host.size == 1:
        _fill(target, whole(host).tobytes())
    elif host.shape == view.shape and view.is_dense:
        axes = sorted(range(host.ndim), key=lambda axis: -view.strides[axis])
        transfers.upload(view, np.ascontiguousarray(whole(host).transpose(axes)))
    else:
        strides = layouts.new_strides(host.shape, host.itemsize, "C")
        source = _new(host.shape, strides, view.dtype, view.gpu, view.stream, target._home, "an assignment")
        _copy_in(source, host)
        _copy_within(target, source)


def _fill(target: DeviceArray, element: bytes) -> None:
    view = target._view
    assert view.gpu is not None
    with using(view.gpu, "an assignment") as device:
        if device.is_capturing(view.stream):
            target._escape()
        if transfers.set_memory(device, view, element):
            return
    (words,) = layouts.as_words([view])
    for k, word in enumerate(np.frombuffer(element, words.dtype)):
        (part,) = layouts.simplified([layouts.indexed(words, (..., k))[0]])
        loops.compiled(loops.fill)(target._seen_as(part), word)


def _copy_within(target: DeviceArray, source: DeviceArray) -> None:
    """Both are on one GPU."""
    ours, theirs = target._view, source._view
    theirs = layouts.relaid(theirs, ours.shape, layouts.broadcast(theirs.shape, theirs.strides, ours.shape))
    if not ours.nbytes:
        return
    if ours.span[0] < theirs.span[1] and theirs.span[0] < ours.span[1]:
        _copy_within(target, source.copy("K"))
        return
    if ours.dtype == theirs.dtype:
        ours, theirs = layouts.as_words([ours, theirs])
    elif theirs.dtype.kind == "c" and ours.dtype.kind not in "bc":
        np.zeros(1, theirs.dtype).astype(ours.dtype)  # for NumPy's warning
        theirs = layouts.relaid(theirs, theirs.shape, theirs.strides, dtype=np.finfo(theirs.dtype).dtype)
    ours, theirs = layouts.simplified([ours, theirs])
    is_plain = (ours.dtype, ours.stream) == (theirs.dtype, theirs.stream)
    if is_plain and ours.strides == theirs.strides == (ours.dtype.itemsize,):
        assert ours.gpu is not None
        with using(ours.gpu, "a copy") as device:
            if device.is_capturing(ours.stream):
                target._escape()
                source._escape()
            device.copy(ours.address, theirs.address, ours.nbytes, ours.stream)
    else:
        loop = loops.assign_truth if ours.dtype.kind == "b" else loops.assign
        loops.compiled(loop)(target._seen_as(ours), source._seen_as(theirs))


def _as_host_value(value: Any) -> Any:
    """Another library's array as NumPy's, and anything else as it is."""
    if isinstance(value, np.ndarray | np.generic) or not speaks_a_protocol(value):
        return value
    held: list[object] = [value]
    try:
        view = value._view if isinstance(value, DeviceArray) else view_of(value, cuda.LEGACY_STREAM, held)
    except Unusable as why:
        raise TypeError(f"the array {why}.") from None
    return view.array(held) if view.gpu is None else copy_of(view)


def _checked_home(stream: Any) -> UserStream | None:
    if (home := checked_stream(stream)) and home.handle == cuda.PER_THREAD_STREAM:
        raise ValueError("an array cannot belong to the per-thread default stream, which is another in each thread")
    return home


def _made(shape: Shape, given: DTypeLike, order: Any, device: Any, stream: Any, purpose: str) -> DeviceArray:
    ordinal, home, dtype = checked_device(device), _checked_home(stream), _checked_type(given, purpose)
    strides = layouts.new_strides(shape, dtype.itemsize, order)
    if numba.config.DISABLE_JIT or OBJECTION:
        return np.empty(shape, dtype, order).view(_PlainArray)  # type: ignore[return-value]
    gpu, handle = opened_gpu(ordinal), home.handle if home else cuda.LEGACY_STREAM
    return _new(shape, strides, dtype, gpu.ordinal if gpu else None, handle, home, purpose)


def empty(
    shape: Any, dtype: DTypeLike = float, order: str = "C", *, device: Any = None, stream: Any = None
) -> DeviceArray:
    """An array on the GPU that has no values yet. `device` and `stream` are those of `to_device`."""
    return _made(layouts.checked_shape(shape), dtype, order, device, stream, "polyacc.empty")


def zeros(
    shape: Any, dtype: DTypeLike = float, order: str = "C", *, device: Any = None, stream: Any = None
) -> DeviceArray:
    """An array of zeros, which are written on the GPU. `device` and `stream` are those of `to_device`."""
    array = _made(layouts.checked_shape(shape), dtype, order, device, stream, "polyacc.zeros")
    array[...] = np.zeros((), array.dtype)
    return array


def _has_arrays(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_arrays, value))
    return isinstance(value, np.ndarray) or (not isinstance(value, np.generic) and speaks_a_protocol(value))


@overload
def to_device(array: NDArray[Any], *, device: Any = None, stream: Any = None) -> DeviceArray: ...
@overload
def to_device(array: object, *, device: Any = None, stream: Any = None) -> Any: ...
def to_device(array: Any, *, device: Any = None, stream: Any = None) -> Any:
    """Copy an array to the GPU, where decorated functions then use it in place.

    array   An array, or a tuple or named tuple with arrays, whose other items stay as they are.
    device  The GPU's number. The default is the first.
    stream  The CUDA stream that orders the work on it. The default is the legacy default stream.

    With no usable GPU the copy is in host memory, and the same program runs on the CPU.
    """
    if isinstance(array, tuple) and _has_arrays(array):
        items = [to_device(item, device=device, stream=stream) if _has_arrays(item) else item for item in array]
        return getattr(array, "_make", tuple)(items)
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("to_device would lose the mask of a masked array. Pass its `filled()`.")
    source: Any = array if isinstance(array, DeviceArray) else np.asarray(_as_host_value(array))
    flags = source._view.array(None).flags if isinstance(source, DeviceArray) else source.flags
    order = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    copy = _made(source.shape, source.dtype, order, device, stream, "to_device")
    copy[...] = source
    return copy


def synchronize(device: Any = None, *, free: bool = False) -> None:
    """Wait for the work on one GPU, or on all that polyacc has used, and raise `DeviceError` if it has failed.

    With `free`, the memory of dropped arrays then goes back to the driver, where other libraries can have it.
    """
    ordinal = checked_device(device)
    for gpu in cuda.opened_devices():
        if ordinal in (None, gpu.ordinal) and not gpu.lost:
            with using(gpu.ordinal, "synchronize"):
                gpu.wait_for_all()
                if free:
                    gpu.free_spare_memory()
