"""Statements outside the loops run within the launches next to them."""

import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, described, integers
from tests.support.isolation import Log, simulate


def descend(x, residual, scales, steps):
    for t in range(steps):
        size = 0
        for i in range(len(x)):
            size += residual[i] * residual[i]
        scales[t] = 1000 // size
        before = scales[0]
        for i in range(len(x)):
            x[i] += scales[t] * residual[i]
            residual[i] = (residual[i] + before) % 5
        scales[-1] += t


def arguments(n):
    return integers(0, 9, n), integers(1, 5, n), np.zeros(4, np.int64), 3


def test_scalar_steps_keep_their_order_and_their_exceptions(device):
    pair = Pair(descend, device, config={"one_block": False})
    pair.offloads(*arguments(7)).offloads(*(args := arguments(700)))
    assert "unless that has no points" in described(pair, *args)
    assert pair.agrees(*arguments(0)).fallbacks  # a division by zero, in a launch of its own
    assert pair.agrees(args[0], args[1] * 0, *args[2:]).fallbacks  # and in the last block of the sum


def count_launches():
    for fusion, launches in [(True, 9), (False, 15)]:
        pair, log = Pair(descend, "cuda", config={"fusion": fusion}), Log()
        pair.offloads(*arguments(9000))
        print(log.launches())
        assert len(log.launches()) == launches


def test_the_steps_around_a_sum_take_no_launches():
    simulate(count_launches, "--races", "--order", "shuffle")


def rescale(x, weights):
    total = 0
    for i in range(len(x)):
        total += x[i] * weights[i]
    factor = 1000 // total
    for i in range(len(x)):
        x[i] += factor + 1


def write_after_the_division():
    jitted, ones = polyacc.jit(rescale, target="cuda"), polyacc.to_device(np.ones(300, np.int64))
    x, log = polyacc.to_device(np.ones(300, np.int64)), Log()
    jitted(x, ones)
    assert (x.copy_to_host() == 5).all() and len(log.launches()) == 2 and not log.copies("d2d")
    with pytest.raises(ZeroDivisionError):
        jitted(x, polyacc.to_device(np.zeros(300, np.int64)))
    assert (x.copy_to_host() == 5).all()


def test_an_array_that_is_written_after_the_last_trap_is_not_saved():
    simulate(write_after_the_division, "--races")
