"""The ways in which host code between regions reaches an array's elements, or does not."""

import threading
import types
import warnings
from unittest import mock

import numba
import numpy as np
import pytest
from numba.experimental import jitclass
from numba.extending import intrinsic

import polyacc
from polyacc.runtime.claims import Claims
from polyacc.runtime.emulator import Emulator
from tests.support.compare import Pair, floats

PAIR = np.dtype([("x", "f8"), ("y", "f8")])
LARGE = np.zeros(130_000)
MODULE = types.ModuleType("module")
MODULE.LARGE = LARGE


def test_a_ufunc_writes_an_output_that_comes_from_a_tuple(device):
    def unpacks(a, b):
        for _ in range(3):
            for i in range(len(a)):
                b[i] += a[i]
            operands = a, b, b
            np.random.random()
            np.add(*operands)

    assert Pair(unpacks, device, exact=True).agrees(floats(9), floats(9, seed=1)).calls == {device: 1}


def by_name(a, seen):
    for t in range(len(seen)):
        for i in range(len(a)):
            a[i] += 1.0
        for k in range(2):
            seen[t] += LARGE[k] * len(str(k))


def by_module(a, seen):
    for t in range(len(seen)):
        for i in range(len(a)):
            a[i] += 1.0
        for k in range(2):
            seen[t] += MODULE.LARGE[k] * len(str(k))


@pytest.mark.parametrize("function", [by_name, by_module])
def test_a_host_loop_reads_an_argument_through_a_large_global(function, device):
    jitted, seen, LARGE[:] = polyacc.jit(target=device)(function), np.zeros(3), 0.0
    jitted(LARGE[:9], seen)
    assert (seen.tolist(), jitted.stats.calls) == ([2, 4, 6], {device: 1})


def test_a_record_is_a_view_of_its_array(device):
    def records(a):
        record, total = a.view(PAIR)[1], 0.0
        for _ in range(3):
            for i in range(len(a)):
                a[i] += 1.0
            total += record.x + 0 * np.random.random()
            record.y = total
        return total

    assert Pair(records, device, exact=True).agrees(floats(8)).calls == {device: 1}


@jitclass([("x", numba.float64)])
class Settings:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("settings", [np.ones(1, PAIR)[0], Settings(1.0)], ids=["record", "jitclass"])
def test_reading_a_number_from_an_object_moves_no_array(settings):
    @polyacc.jit(target="emulate")
    def steps(a, settings):
        for _ in range(5):
            x = settings.x
            for i in range(len(a)):
                a[i] += x

    with mock.patch.object(Emulator, "upload", autospec=True, side_effect=Emulator.upload) as upload:
        steps(a := np.zeros(4), settings)
    assert (a.tolist(), upload.call_count) == ([5.0] * 4, 1)


@pytest.mark.parametrize("decorator", [numba.njit, polyacc.jit(target="emulate")], ids=["numba", "polyacc"])
def test_a_helper_that_draws_or_can_raise_moves_no_array(decorator):
    helper = decorator(lambda t: np.random.randint(1, 2) / t)

    @polyacc.jit(target="emulate")
    def steps(a):
        for _ in range(5):
            x = helper(2)
            for i in range(len(a)):
                a[i] += x

    with mock.patch.object(Emulator, "upload", autospec=True, side_effect=Emulator.upload) as upload:
        steps(a := np.zeros(4))
    assert (a.tolist(), upload.call_count) == ([2.5] * 4, 1)


def test_helpers_that_need_what_one_anothers_callers_hold_do_not_deadlock():
    @polyacc.jit(target="emulate", nogil=True)
    def inner(y):
        np.random.random()
        for i in range(4, 8):
            y[i] += 1.0

    @polyacc.jit(target="emulate", nogil=True)
    def outer(x, y):
        for i in range(4):
            x[i] += 1.0
        inner(y)

    def meet(claims, holder, wanted):
        is_taken = take(claims, holder, wanted)
        barrier.wait(60)
        return is_taken

    a, b, barrier, take = np.zeros(8), np.zeros(8), threading.Barrier(2), Claims.take
    outer(a, b)
    threads = [threading.Thread(target=outer, args=pair, daemon=True) for pair in ((a, b), (b, a))]
    with mock.patch.object(Claims, "take", meet):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
    assert (a.tolist(), b.tolist()) == ([2] * 4 + [1] * 4, [1] * 4 + [2] * 4)


def test_taking_views_moves_no_array():
    def views(m):
        for row in np.swapaxes(np.flip(np.reshape(m, (3, 4))), 0, 1):
            column = np.transpose(np.expand_dims(row, 0))
            np.random.random()
            for i in range(3):
                for j in range(4):
                    m[4 * i + j] += 1.0
            np.random.random()
            for i in range(3):
                column[i, 0] *= 2.0

    with mock.patch.object(Emulator, "download", autospec=True, side_effect=Emulator.download) as download:
        assert Pair(views, "emulate", exact=True).agrees(floats(12)).calls == {"emulate": 1}
    assert download.call_count == 1


def appends(a, k, log, rng):
    log.append(1.0)
    for i in range(len(a)):
        a[i] //= k[i]


def extends(a, k, log, rng):
    log += [1.0]
    for i in range(len(a)):
        a[i] //= k[i]


def draws(a, k, log, rng):
    x = rng.random()
    for i in range(len(a)):
        a[i] = x // k[i]


@pytest.mark.parametrize("function", [appends, extends, draws])
def test_strict_undoes_what_a_method_has_changed_before_the_region(function):
    jitted, log, rng = polyacc.jit(target="emulate", strict=True)(function), [0.0], np.random.default_rng(0)
    with warnings.catch_warnings(), pytest.raises(polyacc.OffloadError):
        warnings.simplefilter("ignore", numba.NumbaPendingDeprecationWarning)
        jitted(floats(4), np.zeros(4), log, rng)
    assert (log, rng.random()) == ([0.0], np.random.default_rng(0).random())


@intrinsic
def pointer_at(context, address):
    pointer = numba.types.CPointer(numba.float64)
    return pointer(address), lambda target, builder, _, args: builder.inttoptr(args[0], target.get_value_type(pointer))


@numba.njit
def first_at(address):
    return pointer_at(address)[0]


def test_a_helper_with_an_intrinsic_sees_memory_that_it_has_the_address_of(device):
    def watches(a, address, seen):
        for t in range(len(seen)):
            for i in range(len(a)):
                a[i] += 1.0
            seen[t] = first_at(address) + 0 * np.random.random()

    jitted, a, seen = polyacc.jit(target=device)(watches), np.zeros(9), np.zeros(3)
    jitted(a, a.ctypes.data, seen)
    assert (seen.tolist(), jitted.stats.calls) == ([1, 2, 3], {device: 1})


@numba.njit
def borrowed(a):
    return numba.carray(pointer_at(a.ctypes.data), len(a))


def test_memory_without_an_owner_has_its_results_before_it_is_freed(device):
    def borrows(out):
        for t in range(len(out)):
            scratch = np.ones(50)
            view = borrowed(scratch)
            for i in range(len(view)):
                view[i] += i
            np.random.random()
            size = len(scratch)
            reused = np.zeros(size)  # it is likely to get the memory of `scratch`
            out[t] = np.delete(reused, 0)[-1]

    assert Pair(borrows, device).agrees(np.ones(3)).calls == {device: 1}
