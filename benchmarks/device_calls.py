"""The host's time for a call on arrays that are on the GPU: `python -m benchmarks.device_calls`.

The driver's share is found by making the same calls again with its launch replaced by a function that does nothing.
"""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np

import polyacc
from polyacc.runtime import cuda
from polyacc.runtime.table import BufferTable

_CALLS, _ROUNDS = 20, 1000


def axpy(alpha: float, x: Any, y: Any, out: Any) -> None:
    for i in range(len(out)):
        out[i] = alpha * x[i] + y[i]


def returning(alpha: float, x: Any, y: Any) -> Any:
    return alpha * x + y


class _Described:
    """The cheapest producer of `__cuda_array_interface__` that there can be."""

    def __init__(self, array: Any) -> None:
        self._array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def _producers() -> Iterator[tuple[str, Callable[[Any], Any]]]:
    yield "polyacc.to_device", polyacc.to_device
    yield "__cuda_array_interface__", lambda array: _Described(polyacc.to_device(array))
    if importlib.util.find_spec("cupy"):
        yield "CuPy", importlib.import_module("cupy").asarray
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        yield "PyTorch", lambda array: torch.as_tensor(array, device="cuda")


def _microseconds(function: Callable[..., Any], *args: Any) -> float:
    """The best round."""
    rounds, device = [], cuda.open_device()
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            function(*args)
        rounds.append(time.perf_counter() - start)
        with device.current():
            device.wait_for_all()
    return min(rounds) / _CALLS * 1e6


@contextmanager
def _without_launches() -> Iterator[None]:
    nothing = numba.cfunc("int32()")(lambda: 0)
    (table := BufferTable.take(cuda.open_device(), cuda.LEGACY_STREAM)).give_back()
    launch, table.native.launch = table.native.launch, nothing.address
    try:
        yield
    finally:
        table.native.launch = launch


def main() -> None:
    if not (name := polyacc.device_name()):
        sys.exit("This benchmark needs a GPU.")
    jitted, arrays = polyacc.jit(axpy), np.ones((3, 32))
    reference = _microseconds(numba.njit(axpy), 2.0, *arrays)
    print(f"{name}, three arrays. numba's call on NumPy arrays takes {reference:.2f} µs.")
    for label, produce in _producers():
        args = [produce(array) for array in arrays]
        whole = _microseconds(jitted, 2.0, *args)
        with _without_launches():
            own = _microseconds(jitted, 2.0, *args)
        print(f"{label:26}{whole:6.1f} µs, of which {own:.1f} outside the driver ({own / reference:.0f} numba calls)")
    jitted, args = polyacc.jit(returning), [polyacc.to_device(array) for array in arrays[:2]]
    whole = _microseconds(jitted, 2.0, *args)
    with _without_launches():
        own = _microseconds(jitted, 2.0, *args)
    print(f"{'with a new result':26}{whole:6.1f} µs, of which {own:.1f} outside the driver")


if __name__ == "__main__":
    main()
