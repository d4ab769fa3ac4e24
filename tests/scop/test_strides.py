"""Arrays as they lie in memory."""

import numpy as np

from tests.support.compare import Pair, floats, offloads


def _add_scaled(out, a):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] += a[i, j] * (i - j)


def test_strided_reversed_and_broadcast(target):
    pair = Pair(_add_scaled, target)
    pair.offloads(floats(40, 60)[::2, 1::3], floats(30, 30)[24:4:-1, ::-1])
    pair.offloads(floats(20, 20)[::-1], floats(20, 40)[:, ::2].T)
    pair.offloads(floats(20, 20)[::-1], np.broadcast_to(floats(20), (20, 20)))


def test_fortran_order(target):
    offloads(_add_scaled, target, floats(30, 20).T, floats(20, 30))


def test_overlap(device):
    a = floats(21, 20)
    pair = offloads(_add_scaled, device, a, a).offloads(a[:10], a[10:20])
    pair.falls_back(a[1:], a[:-1], because="`a` and `out` overlap")


def test_elements_that_overlap_one_another(device):
    windows = np.lib.stride_tricks.sliding_window_view(floats(40), 8, writeable=True)
    offloads(_add_scaled, device, floats(33, 16)[:, ::2], windows).falls_back(
        windows, floats(33, 16)[:, ::2], because="overlap one another"
    )


def test_a_field_of_a_record_array(device):
    def double(x):
        for i in range(len(x)):
            x[i] *= 2

    memory = floats(50, 3)
    offloads(double, device, memory.view([("x", "f8"), ("y", "f8"), ("z", "f8")])["y"][:, 0])


def test_negative_subscripts_wrap_at_every_level(target):
    def periodic(a, out, shift):
        for i in range(len(a)):
            inner = a[i - 1][1:-1]
            for j in range(len(inner)):
                out[-1 - i, j] = inner[j - shift]

    offloads(periodic, target, floats(20, 12), floats(20, 10), 3).offloads(floats(20, 12), floats(20, 10), 0)


def test_an_array_without_axes(device):
    def accumulate(a, scale, total):
        for i in range(len(a)):
            total[()] += a[i] * scale[()]

    offloads(accumulate, device, floats(60), np.array(0.5), np.array(1.0))


TABLES = (floats(5), floats(9, 2)[:, 1])


def test_global_arrays_and_tuples_of_arrays(device):
    def look_up(fields, out):
        first, second = fields
        for i in range(len(out)):
            out[i] = first[i] * TABLES[0][i % 5] + second[i, 0] * TABLES[1][i % 9]

    offloads(look_up, device, (floats(50), floats(50, 2)), floats(50, seed=1))


def test_degenerate_shapes(device):
    pair = Pair(_add_scaled, device)
    for shape in [(0, 5), (5, 0), (1, 1)]:
        pair.offloads(floats(*shape), floats(*shape, seed=1))
