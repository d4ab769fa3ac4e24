"""The floats of 16 and 8 bits, as NumPy and `ml_dtypes` have them."""

import ml_dtypes
import numpy as np

from tests.support.compare import floats

TYPES = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def narrow(dtype, *shape, seed=0):
    return cast(4 * floats(*shape, seed=seed), dtype)


def every_pattern(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def assert_equal(actual, expected):
    """The same type and bits, except that all NaNs are alike."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    ours, theirs = cast(actual, np.float64), cast(expected, np.float64)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))
