"""Run a function under numba and under polyacc on equal inputs, and compare all that a caller can see."""

import inspect
import warnings
from collections import Counter

import numba
import numpy as np

import polyacc


def floats(*shape, seed=0, dtype=np.float64):
    """Reproducible values between -1 and 1."""
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(dtype)


def integers(low, high, *shape, seed=0, dtype=np.int64):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype)


def clone(value, copies=None):
    """A copy of some arguments in which the arrays have the same strides and overlap in the same way."""
    copies = {} if copies is None else copies
    if isinstance(value, tuple):
        items = [clone(item, copies) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, numba.typed.List) and isinstance(value._dtype, numba.types.Array):
        arrays = numba.typed.List.empty_list(value._dtype)
        for item in value:
            arrays.append(clone(item, copies))
        return arrays
    if not isinstance(value, np.ndarray):
        return value
    owner = _owner(value)
    memory = copies.setdefault(id(owner), owner.flatten("K"))
    offset = value.ctypes.data - owner.ctypes.data if value.size else 0
    copy = np.ndarray(value.shape, value.dtype, memory, offset, value.strides)
    copy.flags.writeable = value.flags.writeable
    return copy


def _owner(array):
    owner = holder = array
    while (holder := getattr(holder, "base", None)) is not None:
        owner = holder if isinstance(holder, np.ndarray) else owner
    return owner


def assert_same(actual, expected, tolerance=0):
    """With no tolerance the bits have to agree, except those of NaNs."""
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, Exception):
        assert actual.args == expected.args
    elif isinstance(expected, np.ndarray | np.number | np.datetime64 | float | complex):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape, actual.strides) == (expected.dtype, expected.shape, expected.strides)
        if expected.dtype.names:
            assert actual.view(actual.dtype.str).tobytes() == expected.view(expected.dtype.str).tobytes()
        elif tolerance and expected.dtype.kind in "fc":
            slack = tolerance * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=slack, atol=slack)
        else:
            np.testing.assert_array_equal(actual, expected)
            if expected.dtype.kind == "f":
                zeros = expected == 0
                np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
    else:
        assert actual == expected


_references = {}


def _reference(function):
    """`numba.njit(function)`, shared by the tests of all targets unless it would freeze a value that may change."""
    reference = numba.njit(function, no_cfunc_wrapper=True)
    code, names = function.__code__, function.__globals__
    used = [names[name] for name in code.co_names if name in names]
    is_flat = not any(map(inspect.iscode, code.co_consts))
    captures = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    if is_flat and all(map(inspect.ismodule, used)) and not captures:
        return _references.setdefault((code, *used), reference)
    return reference


class Pair:
    """A function compiled by both. `tolerance` counts machine epsilons, and by default is none if `exact`."""

    def __init__(self, function, target, *, exact=False, tolerance=None, **options):
        self.reference = _reference(function)
        self.jitted = polyacc.jit(target=target, exact=exact, **options)(function)
        self.target = target
        self.tolerance = (0 if exact else 200) if tolerance is None else tolerance

    def agrees(self, *args, **kwargs):
        """Compare the results or exceptions and the arguments' memory. Returns the call's `Stats`."""
        before = self.jitted.stats
        with warnings.catch_warnings():
            warnings.simplefilter("error", polyacc.BugWarning)
            warnings.simplefilter("ignore", polyacc.OffloadWarning)
            assert_same(_outcome(self.jitted, args, kwargs), _outcome(self.reference, args, kwargs), self.tolerance)
        after = self.jitted.stats
        return type(after)(
            Counter(after.calls) - Counter(before.calls), Counter(after.fallbacks) - Counter(before.fallbacks)
        )

    def offloads(self, *args, **kwargs):
        """The call agrees with numba, and all its loops ran as generated code."""
        stats = self.agrees(*args, **kwargs)
        assert (stats.calls, stats.fallbacks) == ({self.target: 1}, {})
        return self

    def falls_back(self, *args, because, **kwargs):
        """The call agrees with numba, and left a loop to it for a reason that contains `because`."""
        reasons = list(self.agrees(*args, **kwargs).fallbacks)
        assert any(because in reason for reason in reasons), reasons
        return self


def _outcome(function, args, kwargs):
    memory = {}
    args, values = clone((args, tuple(kwargs.values())), memory)
    try:
        result = function(*args, **dict(zip(kwargs, values, strict=True)))
    except (numba.NumbaError, Warning):
        raise
    except Exception as error:
        result = error
    return result, list(memory.values())


def described(pair, *args):
    """The report for a call, on one line."""
    return " ".join(str(pair.jitted.explain(*args)).replace("|", " ").split())


def offloads(function, target, *args, **options):
    return Pair(function, target, **options).offloads(*args)


def falls_back(function, target, *args, because, **options):
    return Pair(function, target, **options).falls_back(*args, because=because)


def on_cpu(function, *, exact=True, **config):
    return Pair(function, "cpu", exact=exact, config=config)
