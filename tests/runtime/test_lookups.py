"""Subscripts that come from data: proved to be in bounds, or else checked before anything is written."""

import warnings

import numba
import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, assert_same, floats, integers


def can_trap(pair):
    """Whether the code that was compiled last has checks in it."""
    (compiled,) = pair.jitted.overloads.values()
    (region,) = compiled.metadata["polyacc"].regions
    return region.variants.programs[-1].binary.may_trap


def look_up(table, keys, out):
    for i in range(len(out)):
        out[i] += table[keys[i]]


@pytest.mark.parametrize(("dtype", "least"), [(np.uint8, 256), (np.int8, 128)])
def test_the_type_proves_a_subscript_of_a_full_table(dtype, least):
    pair, keys = Pair(look_up, "emulate"), np.arange(256).astype(dtype)
    assert not can_trap(pair.offloads(floats(least), keys, floats(256)))
    assert can_trap(pair.offloads(floats(least - 1), keys % 100, floats(256)))
    assert pair.agrees(floats(least)[:-1], keys, floats(256)).fallbacks


def test_masks_clamps_and_conditions_prove_a_subscript(target):
    def sample(table, keys, small, out):
        n = len(table)
        for i in range(len(out)):
            k = keys[i]
            out[i] = table[k & 15] + table[min(max(k, 0), n - 2) + 1] + table[(small[i] >> 4) * 2 + 1]
            if k >= 1 and k <= n:
                out[i] += table[k - 1]

    keys = np.array([-(2**63), -41, -1, 0, 1, 39, 40, 41, 2**63 - 1])
    args = keys, np.linspace(0, 255, 9).astype(np.uint8), np.zeros(9)
    pair = Pair(sample, target, exact=True)
    assert not can_trap(pair.offloads(floats(32), *args).offloads(floats(40), *args))
    assert pair.agrees(floats(40)[:31], *args).fallbacks


def test_a_clamp_on_one_side_proves_nothing():
    def sample(table, keys, out):
        for i in range(len(out)):
            out[i] = table[min(keys[i], len(table) - 1)]

    pair = Pair(sample, "emulate").offloads(floats(9), np.arange(-9, 20), np.zeros(29))
    assert can_trap(pair)
    assert pair.agrees(floats(20)[10:], np.arange(-11, 18), np.zeros(29)).fallbacks


def test_an_array_that_a_flag_leaves_unused_needs_no_checks(target):
    def record(x, keep, rest):
        for i in range(len(x)):
            x[i] *= 2
            if keep:
                rest[i] += x[i]

    pair = Pair(record, target).offloads(floats(40), True, floats(40)).offloads(floats(40), False, floats(0))
    assert not can_trap(pair)
    assert pair.agrees(floats(40), True, floats(40)[:39]).fallbacks


def two_steps(table, keys, out, counts):
    out[:] = 2 * out[::-1]
    for i in range(1, len(out)):
        counts[keys[i]] += 1
        out[i] += 1 / table[keys[i]]


def summed(table, keys, out, counts):
    total = 0.0
    for i in range(len(out)):
        out[i] = 1 / table[keys[i]]
        total += out[i]
    return total


@pytest.mark.cuda
@pytest.mark.parametrize(("function", "checks_first"), [(two_steps, True), (summed, False)])
def test_device_arrays_are_checked_first_and_left_as_numba_leaves_them(function, checks_first):
    jitted, reference = polyacc.jit(function, target="cuda"), numba.njit(function)
    keys = integers(0, 4, 500)
    for table in np.arange(1.0, 5.0), np.arange(4.0):
        host = table, keys, floats(500), np.zeros(4, np.int64)
        given = polyacc.to_device(host)
        with warnings.catch_warnings(), polyacc.profile() as profile:
            warnings.simplefilter("ignore", polyacc.OffloadWarning)
            assert_same(outcome(jitted, given), outcome(reference, host), 200)
        assert_same([each.copy_to_host() for each in given], list(host), 200)
        launches = [row.calls for row in profile.rows if row.kind == "kernel"]
        assert max(launches) == (2 if checks_first and table.all() else 1)


def outcome(function, args):
    try:
        return function(*args)
    except ZeroDivisionError as error:
        return error
