"""Typed lists of arrays, indexed by a loop."""

from unittest import mock

import numpy as np
from numba import float64
from numba.typed import List

from polyacc.runtime.launcher import Launcher
from tests.support.compare import Pair, described, floats


def ragged(count, *rest, seed=0):
    return List([floats(k * 7 % 11, *rest, seed=seed + k) for k in range(count)])


def test_rows_are_read_in_parallel():
    def lengths(tracks):
        found = np.zeros(len(tracks))
        for i in range(len(tracks)):
            track = tracks[i]
            for k in range(1, len(track)):
                found[i] += track[k, 0] - tracks[i - 1].size * track[k - 1, -1]
        return found

    pair, shared = Pair(lengths, "cpu", exact=True), floats(6, 2)
    pair.offloads(ragged(40, 2)).offloads(List([shared, shared[2:], shared])).offloads(List([floats(0, 2)] * 3))
    pair.offloads(List.empty_list(float64[:, ::1]))
    assert "the loop over `i` runs in parallel" in described(pair, ragged(40, 2))


def test_rows_are_written_unless_they_overlap(device):
    def divide(xs, ys, out):
        for i, (x, y) in enumerate(zip(xs, ys)):  # noqa: B905
            for k in range(len(x)):
                x[k] /= y[k]
            xs[i] += 1
            out[i] = len(x)

    pair, a, xs, ys = Pair(divide, device, exact=True), floats(90), ragged(40), ragged(40, seed=99)
    pair.offloads(xs, ys, floats(40)).offloads(List([a[:5], a[10:15]]), List([a[5:10], a[15:20]]), a[20:])
    pair.falls_back(List([a[:5], a[4:9]]), List([floats(5)] * 2), floats(2), because="two arrays in `xs` overlap")
    pair.falls_back(List([a[:5], a[5:10]]), List([a[5:10], a[20:25]]), floats(2), because="and in `ys` overlap")
    pair.falls_back(
        List([a[:5], a[5:10]]),
        List(
            [floats(5)] * 2,
        ),
        a[9:],
        because="`out` and an array in `xs`",
    )
    ys[30][0] = 0
    pair.falls_back(xs, ys, floats(40), because="exception")


def test_strided_rows_that_an_earlier_region_has_written(device):
    def totals(a):
        for i in range(a.size):
            a.flat[i] += i
        rows, out = List([a[:, 0], a[::-1, 1], a[1:3, 2]]), np.zeros(3)
        for i, row in enumerate(rows):
            for x in row:
                out[i] = out[i] * 2 + x
        return out

    assert Pair(totals, device, exact=True).agrees(floats(7, 3)).calls == {device: 1}


def test_a_few_long_arrays_get_a_launch_each():
    def double(layers):
        for layer in layers:
            for k in range(len(layer)):
                layer[k] *= 2

    pair = Pair(double, "emulate")
    for layers, launches in ((ragged(40), 1), (List([floats(5000, seed=k) for k in range(3)]), 3)):
        with mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch) as launch:
            pair.offloads(layers)
        assert launch.call_count == launches
