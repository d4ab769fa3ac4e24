"""Only the touched part of an array crosses the bus, large copies are staged, and memory is used again."""

import itertools
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np

from polyacc.runtime import cuda
from polyacc.runtime.boxes import Packing, Window, slices
from polyacc.runtime.emulator import Emulator
from polyacc.runtime.memory import size_class
from tests.support.compare import Pair, assert_same, described, floats, integers
from tests.support.isolation import Log, simulate

ROWS, COLUMNS = 90, 700
ROW = 8 * COLUMNS


@contextmanager
def traffic():
    """The bytes so far, in and out, without those of scalars."""
    moved = [0, 0]

    def counting(device, name):
        original = getattr(device, name)

        def copy(*args):
            (window,) = (arg for arg in args if isinstance(arg, Window))
            size = window.rows * window.width
            moved[name == "download"] += size * (size > 64)
            original(*args)

        return mock.patch.object(device, name, copy)

    with counting(cuda.Cuda, "upload"), counting(cuda.Cuda, "download"):
        with counting(Emulator, "upload"), counting(Emulator, "download"):
            yield moved


def moves(pair, *args):
    with traffic() as moved:
        assert pair.agrees(*args).calls == {pair.target: 1}
    return tuple(moved)


def matrices():
    return floats(ROWS, COLUMNS), floats(ROWS, COLUMNS, seed=1)


def shift_box(a, b, top, bottom, left, right):
    for i in range(top, bottom):
        for j in range(left, right):
            b[i, j] = a[i - 1, j] + 1.0


def test_rows_and_boxes(device):
    pair, (a, b) = Pair(shift_box, device), matrices()
    assert moves(pair, a, b, 5, 6, 0, COLUMNS) == (ROW, ROW)
    assert moves(pair, a, b, 5, 55, 10, 30) == (8000, 8000)
    assert moves(pair, a, b, 5, 15, 1, COLUMNS - 1) == (10 * ROW, 10 * ROW)  # whole rows, of which a part is kept
    assert moves(pair, a, b, 5, 5, 0, COLUMNS) == (0, 0)
    assert "copies in `a` (8,000 bytes) and out `b` (8,000 bytes)" in described(pair, a, b, 5, 55, 10, 30)
    assert "copies in nothing and out nothing" in described(pair, a, b, 5, 5, 10, 30)
    assert moves(pair, a, a, 5, 6, 0, COLUMNS) == (2 * ROW, ROW)
    pair.offloads(a, b, 0, 2, 0, COLUMNS)  # `a[-1]` wraps around


def test_the_switch_brings_whole_arrays_back():
    pair, (a, b) = Pair(shift_box, "emulate", config={"partial_copies": False}), matrices()
    assert moves(pair, a, b, 5, 6, 0, COLUMNS) == (2 * a.nbytes, a.nbytes)


def test_boxes_of_views(device):
    pair, (a, b), random = Pair(shift_box, device), matrices(), np.random.default_rng(0)
    assert moves(pair, a.T, b[::-1, ::2].T, 5, 205, 7, 8) == (1600, 1600)
    for source in (a.T, np.broadcast_to(a[0, :ROWS], (COLUMNS, ROWS))):
        for _ in range(10):
            ends = *np.sort(random.integers(1, COLUMNS // 2, 2)), *np.sort(random.integers(0, ROWS, 2))
            pair.offloads(source, b[::-1, ::2].T, *ends)


def test_what_may_stay_unwritten_makes_the_round_trip(device):
    def scatter(out, where, z, row):
        for j in range(len(where)):
            out[row, where[j]] += 1.0
        for j in range(0, out.shape[1], 2):
            z[row, j] = 1j

    z = floats(ROWS, COLUMNS) * (1 + 1j)
    inward, outward = moves(Pair(scatter, device), floats(ROWS, COLUMNS), integers(0, COLUMNS, 1), z, 7)
    assert inward == outward == 3 * ROW


def test_a_resident_array_grows_around_what_the_device_has_changed(device):
    def wander(a, row, stride, limit):
        total = 0.0
        while total < limit:
            for i in range(row, row + 20):
                for j in range(100, 110):
                    a[i, j] = abs(a[i, j]) + 1.0
                    total += a[i, j]
            row += stride
        return total

    pair, a = Pair(wander, device), floats(ROWS, COLUMNS)
    assert moves(pair, a, 3, 0, 2000.0) == (1600, 1600)
    assert moves(pair, a, 3, 10, 800.0) == (a.nbytes, a.nbytes)


def test_a_resident_array_is_seen_in_another_shape(device):
    def both(flat, a, steps):
        while steps > 0:
            for j in range(a.shape[1]):
                a[3, j] = j + steps
            steps //= 2
            while steps > 1:
                for k in range(2000, 3000):
                    flat[k] += 1.0
                steps //= 2

    a = floats(ROWS, COLUMNS)
    assert moves(Pair(both, device), a.reshape(-1), a, 9) == (a.nbytes - ROW, a.nbytes)


def test_pieces_and_surroundings_cover_each_element_once():
    random = np.random.default_rng(0)
    for _ in range(300):
        packing = Packing(tuple(random.integers(1, 14, random.integers(1, 5)).tolist()), 8)
        box = tuple(range(*np.sort(random.choice(extent + 1, 2, replace=False))) for extent in packing.shape)
        offsets, seen = np.arange(packing.size // 8).reshape(packing.shape) * 8, np.zeros(packing.shape, int)
        most = int(random.integers(8, 4000))
        for piece, window in (cut for part in (box, *packing.around(box)) for cut in packing.pieces(part, most)):
            rows, columns = np.arange(window.rows)[:, None], np.arange(0, window.width, 8)
            assert (offsets[slices(piece)].ravel() == (window.start + rows * window.pitch + columns).ravel()).all()
            assert window.rows * window.width <= most
            seen[slices(piece)] += 1
        assert (seen == 1).all()
        assert all(set(inner) <= set(outer) for inner, outer in zip(box, packing.rounded(box), strict=True))


def test_size_classes_waste_little():
    for size in itertools.chain(range(1, 5000), integers(5000, 1 << 40, 500).tolist()):
        assert size <= size_class(size) == size_class(size_class(size)) <= max(size + 512, size * 1.25)


def scale(a, b):
    for i in range(1, len(a) - 1):
        for j in range(1, a.shape[1]):
            b[i, j] = 2.0 * a[i, j]


def stage_large_copies():
    a, b = floats(1100, 1000), floats(1100, 1000, seed=1)
    cuda._MOST_PINNED_BUFFERS = 2  # fewer than the pieces, so that the ring goes round
    staged, unstaged = Pair(scale, "cuda"), Pair(scale, "cuda", config={"pinned_staging": False})
    for pair, args in ((staged, (a, b)), (staged, (a[::-1, ::2], b[:, 1::2])), (unstaged, (a, b))):
        log = Log()
        pair.offloads(*args)
        assert {copy["pinned"] for copy in log.events("copy")} == {pair is staged} and not log.events("error")

    results = [b.copy() for _ in range(3)]
    threads = [threading.Thread(target=staged.jitted, args=(a, result)) for result in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    staged.reference(a, b)
    assert_same(results, [b] * 3)


def test_large_copies_are_staged():
    simulate(stage_large_copies)


def repeat_a_small_call():
    def norm(a, b):
        total = 0.0
        for i in range(len(a)):
            b[i] = a[i] * a[i]
            total += b[i]
        return total

    pair, first = Pair(norm, "cuda"), Log()
    pair.offloads(floats(1000), floats(1000))
    assert first.events("alloc") and first.events("module")
    log = Log()
    for size in (1000, 1000, 990, 1020):
        pair.offloads(floats(size), floats(size))
    assert log.launches() and not log.events("alloc") + log.events("free") + log.events("module")

    pair.offloads(floats(300_000), floats(300_000))
    kept = sum(e["bytes"] for e in first.events("alloc")) - sum(e["bytes"] for e in first.events("free"))
    assert 2_400_000 < kept <= (32 << 20) // 8


def test_a_small_call_allocates_and_loads_nothing_after_the_first():
    simulate(repeat_a_small_call, "--memory", "32M")
