"""Views of any rank, and which of them share their array's memory."""

import numpy as np

from tests.support.compare import floats, offloads


def test_a_raveled_array_is_written_in_parallel(device):
    def fill(flat, cube):
        cube.ravel()[:] = flat * 2
        cube.flatten()[:] = 0
        cube.T.ravel()[:] = 0

    offloads(fill, device, floats(60), floats(3, 4, 5)).agrees(floats(0), floats(3, 0, 5))


def test_a_flat_loop_becomes_a_nest():
    def number(a, count):
        total = 0
        for k in range(count):
            a.flat[k] += k
            total += k * k
        return total

    offloads(number, "cpu", floats(4, 5), 20).agrees(floats(4, 5), 13)


def test_a_flat_loop_may_be_far_shorter_than_its_rows():
    def fold(a, out, period):
        for k in range(len(out)):
            out[k] = a[k // period + k % period]

    offloads(fold, "cpu", floats(9), floats(7), 4).offloads(floats(9), floats(7), 2**40)


def test_axes_are_split_and_merged():
    def pool(a, out):
        _, n, m = a.shape
        for i in range(len(a)):
            blocks = a[i].reshape(n // 2, 2, -1, 2)
            out[i] = blocks.sum(axis=3).sum(axis=1)
            row = np.reshape(a[i], (1, n * m))
            row[0] += np.arange(n * m)

    pair = offloads(pool, "cpu", floats(3, 6, 8), np.zeros((3, 3, 4)))
    pair.falls_back(floats(3, 5, 8), np.zeros((3, 2, 4)), because="raises")


def test_a_merged_view_leaves_a_region_with_its_array():
    def views(a):
        x = a * 2
        rows = x.reshape(len(a), -1)
        rows[:, 0] += 1
        return x, rows, rows[1:, ::2]

    x, rows, _ = offloads(views, "cpu", floats(3, 4, 5)).jitted(floats(3, 4, 5))
    assert np.shares_memory(x, rows)


def test_axes_are_permuted_and_reversed():
    def turn(a, b):
        np.swapaxes(b, 0, -1)[:] = np.flip(a).transpose(2, 0, 1)
        a[0] = np.fliplr(a[0])

    offloads(turn, "cpu", floats(3, 4, 5), np.zeros((4, 3, 5)))


def test_axes_are_added_and_stretched():
    def stretch(a, b):
        return np.broadcast_to(b, a.shape) * np.expand_dims(a[:, 0], 1)

    pair = offloads(stretch, "cpu", floats(3, 4), floats(4)).offloads(floats(3, 4), floats(1))
    pair.falls_back(floats(3, 4), floats(2), because="raises")
