"""Several points for each thread: filters, and searches over all pairs."""

import numpy as np
import pytest

from tests.support.compare import Pair, described, floats, integers
from tests.support.isolation import Log, simulate

WINDOW, SHARED = "with a window in registers", "with the operands that they share in shared memory"
SIZES = [(0, 3), (5, 0), (1, 1), (97, 5), (230, 70), (40, 131)]
"""Of the output and of the loop: strips and chunks that are whole, partial and several."""


def correlate(out, x, taps):
    for i in range(len(out)):
        for k in range(len(taps)):
            out[i] += x[i + k] * taps[k]


def convolve(out, x, taps):
    for i in range(len(out)):
        total = 0.0
        for k in range(len(taps)):
            if 0 <= i - k < len(out):
                total += x[i - k] * taps[k]
        out[i] = total


def clamped(out, x, taps):
    for i in range(len(out)):
        total = x[i]
        for k in range(len(taps)):
            total = total * 0.5 + x[min(max(i + k - 3, 0), len(x) - 1)] * taps[k]
        out[i] = total


def moving_peak(out, x, taps):
    for i in range(len(out)):
        peak = -np.inf
        for k in range(max(i - len(taps), 0), min(i + len(taps), len(x))):
            peak = max(peak, x[k] - abs(k - i))
        out[i] = peak


def blur(out, image, weights):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0
            for u in range(weights.shape[0]):
                for v in range(weights.shape[1]):
                    y, x = i + u - 1, j + v - 2
                    if 0 <= y < image.shape[0] and 0 <= x < image.shape[1]:
                        total += image[y, x] * weights[u, v]
            out[i, j] = total


def nearest(where, gaps, queries, points):
    for i in range(len(queries)):
        best, at = 10**6, -1
        for j in range(len(points)):
            square = 0
            for c in range(2):
                square += (queries[i, c] - points[j, c]) ** 2
            if square < best:
                best, at = square, j
        where[i], gaps[i] = at, best


def pull(forces, places):
    for i in range(len(places)):
        for j in range(len(places)):
            if j != i:
                gap = 0
                for c in range(2):
                    gap += abs(places[j, c] - places[i, c])
                for c in range(2):
                    forces[i, c] += gap * (places[j, c] - places[i, c])


def repulsion(out, x):
    for i in range(len(x)):
        force = 0.0
        for j in range(i + 1, len(x)):
            force += 1 / (x[i] - x[j])
        out[i] = force


@pytest.mark.parametrize("function", [convolve, clamped, moving_peak])
def test_a_filter_has_numbas_bits(device, function):
    pair = Pair(function, device, exact=True, config={"cta_n": 128})
    for n, taps in SIZES:
        pair.offloads(*(args := (floats(n), floats(n + taps, seed=1), floats(taps, seed=2))))
    assert f"3 points for each thread, {WINDOW}" in described(pair, *args)


def test_slices_of_an_image_filter_add_up(device):
    pair = Pair(blur, device, config={"cta_n": 256, "split_k_slices": 2})
    for shape, window in [((3, 500), (3, 9)), ((6, 7), (1, 66))]:
        pair.offloads(*(args := (integers(0, 9, *shape), integers(-9, 9, *shape), integers(-9, 9, *window))))
    assert WINDOW in described(pair, *args)


def test_the_first_of_equally_near_points_wins_across_slices(device):
    pair = Pair(nearest, device, config={"cta_n": 64, "split_k_slices": 3})
    for n, m in SIZES:
        pair.offloads(*(args := (*integers(0, 1, 2, n), integers(0, 9, n, 2), integers(0, 5, m, 2))))
    assert SHARED in described(pair, *args)


def test_sums_for_each_coordinate_are_sliced(device):
    pair = Pair(pull, device).offloads(*(args := (integers(0, 9, 200, 2), integers(-9, 9, 200, 2))))
    assert SHARED in described(pair, *args)
    assert pair.jitted.explain(*args).kernels[0].config["split_k_slices"] == 3


def test_only_a_point_that_exists_can_raise(device):
    pair = Pair(repulsion, device, config={"cta_n": 64})
    x = np.arange(70.0)  # the points past the end would see a zero too
    pair.offloads(np.zeros(70), x[::-1].copy())
    x[69] = x[3]
    assert pair.agrees(np.zeros(70), x).fallbacks


def choose_by_the_sizes():
    pair = Pair(correlate, "cuda")
    for n, taps, number in [(1 << 17, 9, 1), (1 << 17, 2, 0), (500, 9, 0)]:
        log = Log()
        pair.offloads(floats(n), floats(n + taps), floats(taps))
        assert log.launches() == [f"correlate_kernel_{number}"]


def test_a_window_needs_points_and_taps_enough():
    simulate(choose_by_the_sizes, "--races", "--order", "shuffle")


def test_unrolling_leaves_the_strip_along_its_axis(device):
    def settle(out, a, b):
        for y in range(len(out)):
            for i in range(out.shape[1]):
                total = b[y, i]
                for k in range(out.shape[1]):
                    term = a[y, k] + b[y, i]
                    for _ in range(2):
                        total = min(term - total, 99)
                out[y, i] += total

    args = floats(5, 40), np.asfortranarray(floats(5, 40, seed=1)), floats(5, 40, seed=2)
    assert SHARED in described(Pair(settle, device, config={"cta_n": 32}).offloads(*args), *args)
