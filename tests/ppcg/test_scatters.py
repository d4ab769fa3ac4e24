"""Stores into cells that the data picks."""

import numpy as np
import pytest

from tests.support.compare import Pair, described, floats, integers

SIZES = [(0, 3), (1, 1), (700, 40), (257, 9000)]
"""Of the loop and of the cells. The last has so few bids that only their cells are cleared."""


def awkward(count, seed=0, dtype=np.float64):
    """With many ties, both zeros, infinities and NaNs."""
    values = np.array([0.0, -0.0, 0.0, -0.0, 1.0, -1.0, 0.1, 0.1 + 1e-12, 0.1 - 1e-12, np.inf, -np.inf, np.nan])
    return values[integers(0, len(values), count, seed=seed)].astype(dtype)


def last_wins(k, x, cells):
    marks = np.zeros(len(cells), np.bool_)
    for i in range(len(k)):
        if x[i] != 1:
            cells[k[i]] = x[i]
            cells[k[i] // 2] = i
        marks[k[i]] = True
    rows = np.zeros((len(cells), 3))
    rows[k, 1:] = x[:, None]
    return marks, rows


def first_wins(k, x, cells):
    first, seen, name = np.full(len(cells), -1), np.zeros(len(cells), np.bool_), np.zeros(len(cells))
    again, distinct = np.zeros(len(k), np.bool_), 0
    for i in range(len(k)):
        if first[k[i]] < 0 and x[i] != 0:
            first[k[i]] = i
    for i in range(len(k)):
        if not seen[k[i]]:
            name[k[i]] = x[i]
            distinct += 1
        else:
            again[i] = True
        seen[k[i]] = True
    for i in range(len(k)):
        if cells[k[i]] == 0:  # a zero leaves the cell free
            cells[k[i]] = x[i]
    return first, seen, name, again, distinct


def best_wins(k, x, cells):
    where, colour = np.full(len(cells), -1), np.zeros((len(cells), 3))
    known, narrow = cells.copy(), cells.astype(np.float32)
    latest, rounded = where.copy(), where.copy()
    for i in range(len(k)):
        if x[i] < cells[k[i]]:
            where[k[i]] = i
            cells[k[i]] = x[i]
            for c in range(3):
                colour[k[i], c] = i + c
    for i in range(len(k)):
        if np.isnan(known[k[i]]) or x[i] >= known[k[i]]:
            known[k[i]], latest[k[i]] = x[i], i
    for i in range(len(k)):
        if x[i] > narrow[k[i]]:
            narrow[k[i]], rounded[k[i]] = x[i], i
    return where, colour, known, latest, narrow, rounded


@pytest.mark.parametrize("function", [last_wins, first_wins, best_wins])
def test_each_cell_keeps_what_the_loop_leaves_in_it(function, device):
    pair = Pair(function, device, tolerance=0)
    for count, cells in SIZES:
        pair.offloads(integers(0, cells, count), awkward(count), awkward(cells, seed=1))


def nearest(k, x, depth, where):
    hits = 0
    for i in range(len(k)):
        hits += x[i] > 0
        if x[i] <= depth[k[i]]:
            depth[k[i]], where[k[i]] = x[i], i
    return hits


def place(k, x, cells):
    for i in range(len(k)):
        cells[k[i]] = x[i]


def test_threads_share_out_many_cells():
    cells, k, x = np.ones(600_000), integers(-300, 300, 300_001) * 2000, awkward(300_001)
    judged, plain = Pair(nearest, "cpu"), Pair(place, "cpu")
    for longer in (0, 1):  # a negative subscript then means another place in `where`
        judged.offloads(k, x, cells, np.zeros(len(cells) + longer, np.int64))
    assert "the cells shared among threads" in described(plain.offloads(k, x, cells), k, x, cells)


def splat(centres, sizes, levels, image, owner):
    for p in range(len(centres)):
        for j in range(centres[p], centres[p] + sizes[p]):
            if levels[p] > image[j]:
                image[j] = levels[p]
                owner[j] = p


def test_a_loop_that_the_data_bounds_bids_for_each_of_its_cells():
    pair, levels = Pair(splat, "emulate"), integers(0, 256, 300, dtype=np.uint8)
    pair.offloads(integers(0, 90, 300), integers(0, 9, 300), levels, np.zeros(100, np.uint8), np.zeros(100, np.int32))


def shade(k, z, w, depth, colour):
    for i in range(len(k)):
        if z[i] < depth[k[i]]:
            depth[k[i]] = z[i]
            colour[k[i]] = 1 / w[i]


def test_a_winner_that_is_overtaken_later_still_raises(device):
    pair, z, depth = Pair(shade, device), np.linspace(1, 0, 300), np.full(4, 9.0)
    pair.offloads(integers(0, 4, 300), z, z + 1, depth, np.zeros(4))
    pair.agrees(integers(0, 4, 300), z, np.where(np.arange(300) == 100, 0.0, 1), depth, np.zeros(4))


def test_owners_of_two_cells_never_share_a_place_in_another_array(device):
    pair, z = Pair(shade, device), np.array([0.5, 0.25])
    (reason,) = pair.agrees(np.array([-1, 0]), z, z, np.ones(2), np.zeros(1)).fallbacks
    assert reason.startswith("the data makes")


def count_records(k, x, best):
    records = 0
    for i in range(len(k)):
        if x[i] > best[k[i]]:
            best[k[i]] = x[i]
            records += 1
    return records


def test_a_loop_that_sees_every_winner_is_left_to_numba():
    pair, args = Pair(count_records, "emulate"), (integers(0, 5, 50), floats(50), np.zeros(5))
    assert "depends on each value that an element of `best` has in turn" in described(pair, *args)
    assert not pair.agrees(*args).calls["emulate"]
