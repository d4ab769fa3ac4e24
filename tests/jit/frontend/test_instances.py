"""The fields, properties and methods of a `jitclass`."""

from unittest import mock

import numba
import numpy as np
from numba import float64, int64
from numba.experimental import jitclass

import polyacc
from polyacc.runtime.emulator import Emulator
from tests.support.compare import Pair, assert_same, floats, offloads


@jitclass([("u", float64[::1]), ("v", float64[::1]), ("rate", float64), ("n", int64), ("count", int64)])
class Rod:
    def __init__(self, u, v):
        self.u, self.v, self.rate, self.n, self.count = u, v, 0.25, len(u), 0

    @property
    def half(self):
        return self.rate / 2

    def bend(self, i, weight=2):
        return self.u[i - 1] - weight * self.u[i] + self.u[i + 1]

    def relax(self):
        for i in range(1, self.n - 1):
            self.v[i] = self.u[i] + self.half * self.bend(i)
            self.count += self.v[i] > 0


@jitclass([("rod", Rod.class_type.instance_type), ("is_set", numba.boolean)])
class Holder:
    def __init__(self):
        self.is_set = False


def _state(rod):
    return rod.u, rod.v, rod.rate, rod.count


def test_an_argument_with_methods():
    def relax(rod):
        rod.relax()
        rod.u += rod.v
        rod.rate *= 2

    ours, theirs = (Rod(floats(70), floats(70, seed=1)) for _ in range(2))
    (jitted := polyacc.jit(relax, target="cpu", exact=True))(ours)
    numba.njit(relax)(theirs)
    assert_same(_state(ours), _state(theirs))
    assert (jitted.stats.calls, jitted.stats.fallbacks) == ({"cpu": 1}, {})


def test_swapped_fields_stay_on_the_device():
    def steps(rod):
        for _ in range(6):
            for i in range(rod.n):
                rod.v[i] = rod.u[i] * rod.rate + rod.v[i]
            rod.u, rod.v = rod.v, rod.u

    ours, theirs = (Rod(floats(70), floats(70, seed=1)) for _ in range(2))
    with mock.patch.object(Emulator, "upload", autospec=True, side_effect=Emulator.upload) as upload:
        polyacc.jit(steps, target="emulate", exact=True)(ours)
    numba.njit(steps)(theirs)
    assert_same(_state(ours), _state(theirs))
    assert upload.call_count == 2


def test_two_names_for_one_instance_and_an_exception(device):
    def count(u, v, is_same):
        first = Rod(u, v)
        second = first if is_same else Rod(v, u)
        for i in range(first.n):
            first.count += 1
            first.v[i] = second.count / first.u[i]
        return first.count, second.count

    pair = Pair(count, device, exact=True)
    assert pair.agrees(floats(40), floats(40), False).calls == {device: 1}
    pair.falls_back(floats(40), floats(40), True, because="are one instance")
    pair.falls_back(np.arange(40.0) - 20, floats(40), False, because="exception")


def test_a_field_that_was_never_assigned_is_not_followed():
    def fill(out):
        holder = Holder()
        for i in range(len(out)):
            out[i] = holder.rod.rate if holder.is_set else i

    offloads(fill, "emulate", floats(9))
