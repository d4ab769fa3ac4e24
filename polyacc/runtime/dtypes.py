"""NumPy's dtypes for the floats of 16 and 8 bits. `ml_dtypes` defines all but float16, and need not be installed."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import numpy as np

from ..scop.narrow import NARROW_FLOATS


def dtype_named(name: Any) -> np.dtype[Any]:
    """`np.dtype`, which also knows the names of the formats."""
    return _extension(name) if isinstance(name, str) and name in NARROW_FLOATS and name != "float16" else np.dtype(name)


@cache
def _extension(name: str) -> np.dtype[Any]:
    """Without `ml_dtypes` it is a record of raw bytes, which NumPy can move but will not take for a number."""
    try:
        import ml_dtypes
    except ImportError:
        return as_record(name)
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def as_record(name: str) -> np.dtype[Any]:
    return np.dtype([(name, f"V{NARROW_FLOATS[name].width // 8}")])


@lru_cache(256)
def format_of(dtype: np.dtype[Any]) -> str | None:
    name = dtype.names[0] if dtype.names else dtype.name
    return name if name in NARROW_FLOATS and dtype == dtype_named(name) else None


def name_of(dtype: np.dtype[Any]) -> str:
    return format_of(dtype) or str(dtype)


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The unsigned integers of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def storable(value: Any) -> Any:
    """For an `.npy` file, which has no name for the types of `ml_dtypes`."""
    name = format_of(value.dtype) if isinstance(value, np.ndarray) else None
    return value.view(as_record(name)) if name and name != "float16" else value
