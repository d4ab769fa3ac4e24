"""Launches that recur are replayed as graphs, and only ever in place of the very same launches."""

import signal

import pytest

import polyacc
from tests.support.compare import Pair, assert_same, floats
from tests.support.isolation import Log, simulate

PLAIN = {"one_block": False, "time_tiles": False}


def smooth(a, b, weight, steps):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            b[i] = weight * (a[i - 1] + a[i + 1])
        for i in range(1, len(a) - 1):
            a[i] = b[i] + 1.0


def drive(a, b, force):
    for t in range(len(force)):
        for i in range(1, len(a) - 1):
            b[i] = 0.5 * (a[i - 1] + a[i + 1]) + force[t]
        for i in range(1, len(a) - 1):
            a[i] = b[i]


def replayed(pair, *args):
    """How many of a call's launches were in graphs, and how many there were."""
    log = Log()
    pair.offloads(*args)
    launches = log.events("launch")
    assert not log.events("error")
    return sum(launch["graph"] for launch in launches), len(launches)


def replay_what_recurs():
    pair, arrays = Pair(smooth, "cuda", exact=True, config=PLAIN), (floats(40), floats(40, seed=1))
    assert replayed(pair, *arrays, 0.5, 101) == (128, 202)  # from the third batch of 32 on
    assert replayed(pair, *arrays, 0.5, 165) == (320, 330)
    assert replayed(pair, *arrays, 0.5, 5) == (10, 10)  # the same tail for the third time
    assert replayed(pair, *arrays, 0.25, 32) == (0, 64)
    assert replayed(pair, floats(39), floats(39), 0.5, 32) == (0, 64)
    assert [replayed(pair, *arrays, 0.5, steps) for steps in (0, 1)] == [(0, 0), (0, 2)]

    varying = Pair(drive, "cuda", exact=True, config=PLAIN)
    # A batch's slot depends on addresses, and two batches collide for about 3% of the sizes.
    assert [0, 0, 100, 100] in (
        [replayed(varying, floats(n), floats(n), floats(50, seed=seed))[0] for seed in range(4)] for n in range(40, 44)
    )

    refusing = Pair(smooth, "cuda", config={**PLAIN, "smooth_kernel_1": {"graphs": False}})
    assert replayed(refusing, *arrays, 0.5, 101) == (0, 202)

    # More graphs than there are places, so that some are destroyed.
    for k in range(400):
        pair.offloads(floats(3), floats(3), k / 1000, 48)

    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        pair.jitted(*arrays, 0.5, 10**12)
    assert_same(arrays, (floats(40), floats(40, seed=1)))
    assert replayed(pair, *arrays, 0.5, 101)[1] == 202


def test_what_recurs_is_replayed():
    simulate(replay_what_recurs)


@pytest.mark.parametrize("allowed", [True, False])
def test_the_choice_is_reported_for_each_kernel_of_the_loop(allowed):
    jitted = polyacc.jit(smooth, target="emulate", config={**PLAIN, "smooth_kernel_0": {"graphs": allowed}})
    kernels = jitted.explain(floats(9), floats(9), 0.5, 3).kernels
    assert [kernel.config["graphs"] for kernel in kernels] == [allowed] * 2
