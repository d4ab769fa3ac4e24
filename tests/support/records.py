"""Structured arrays over random bytes. `Pair` compares the bytes, and so the padding too."""

import numpy as np

PARTICLE = np.dtype([("x", "f8"), ("y", "f8"), ("vx", "f4"), ("vy", "f4"), ("hits", "i4")], align=True)
PACKED = np.dtype([("alive", "?"), ("x", "f8"), ("key", "i4"), ("z", "c16"), ("name", "S3"), ("place", "f8", 3)])


def records(dtype, *shape, seed=0):
    """Floats lie between -1 and 1, and integers and times from 0 to 4."""
    rng = np.random.default_rng([seed, *shape])
    array = np.ndarray(shape, dtype, rng.integers(0, 256, dtype.itemsize * int(np.prod(shape)), np.uint8))
    _fill(array, rng)
    return array


def _fill(array, rng):
    for field in (array[name] for name in array.dtype.names):
        if field.dtype.names:
            _fill(field, rng)
        elif field.dtype.kind in "fc":
            field[...] = rng.uniform(-1, 1, field.shape)
        elif field.dtype.kind in "biumM":
            field[...] = rng.integers(0, 5, field.shape).astype(field.dtype)
