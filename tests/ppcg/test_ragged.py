"""Loops that the data bounds: reductions inside them, ragged rows, and teams of threads for those."""

import numpy as np
import pytest

from tests.support.compare import described, floats, integers, offloads

both = pytest.mark.parametrize("target", ["emulate", "cpu"])


def starts(lengths):
    return np.concatenate(([0], np.cumsum(lengths)))


START = starts(integers(0, 9, 300))
COLUMN = integers(0, 300, START[-1], dtype=np.int32)


@both
def test_histograms_and_a_sum_in_the_rows_of_a_graph(target):
    def springs(start, neighbour, x, force, degree):
        energy = 0.0
        for i in range(len(x)):
            for k in range(start[i], start[i + 1]):
                j = neighbour[k]
                stretch = x[j] - x[i]
                force[i] += stretch
                force[j] -= stretch
                degree[j] += 1
                energy += 0.5 * stretch * stretch
        return energy

    offloads(springs, target, START, COLUMN, floats(300), np.zeros(300), np.zeros(300, np.int64))


def test_the_first_of_equal_extremes_and_a_count_in_a_while():
    def walk(following, height):
        best, where, steps = -1, -1, 0
        for i in range(len(following)):
            at = i
            while at >= 0:
                if height[at] > best:
                    best, where = height[at], at
                steps += 1
                at = following[at]
        return best, where, steps

    offloads(walk, "emulate", np.where(np.arange(300) < 293, np.arange(7, 307), -1), integers(0, 5, 300))


SKEWED = starts([3, 0, 5000, 1, 200, 2049, 33, *integers(0, 4, 700)])


def test_rows_that_are_written_have_to_follow_one_another():
    def scale(start, values, factor):
        for i in range(len(factor)):
            for k in range(start[i], start[i + 1]):
                values[k] = values[k] * factor[i] + 1

    values, factor = floats(START[-1]), floats(300)
    pair = offloads(scale, "cpu", START.astype(np.int32), values, factor, exact=True)
    assert "checks that its iterations keep to rows of `values`" in described(
        pair, START.astype(np.int32), values, factor
    )
    overlapping = START.astype(np.int32)
    overlapping[150] = 2
    pair.falls_back(overlapping, values, factor, because="outside its row")


def test_a_row_is_filled_from_a_cursor_that_has_to_stay_in_it():
    def fill(first, wanted, out):
        for q in range(len(wanted)):
            slot = first[q]
            for s in range(wanted.shape[1]):
                if wanted[q, s] > 0:
                    out[slot] = s
                    slot += 1

    wanted = floats(200, 9)
    first, out = starts((wanted > 0).sum(axis=1)), np.zeros(1800, np.int64)
    offloads(fill, "emulate", first, wanted, out).falls_back(first // 2, wanted, out, because="outside its row")


def test_painted_spans_may_overlap():
    def paint(first, last, owner):
        for i in range(len(first)):
            owner[first[i] : last[i]] = i

    first = integers(0, 90, 300)
    offloads(paint, "emulate", first, first + integers(0, 9, 300), np.zeros(95, np.int64))


def test_temporaries_as_long_as_a_row():
    def normalise(start, values):
        for i in range(len(start) - 1):
            row = values[start[i] : start[i + 1]]
            squares = row * row
            backwards = np.exp(row)
            values[start[i] : start[i + 1]] = squares / squares.sum() + backwards[::-1]

    offloads(normalise, "cpu", START, floats(START[-1]))


def test_teams_warps_and_blocks_share_rows_of_unequal_length(device):
    def centre(start, x, top):
        spread = 0.0
        for i in range(len(top)):
            k, total, best = start[i], 0, -1
            while k < start[i + 1]:
                total += x[k]
                if x[k] > best:
                    best, top[i] = x[k], k
                k += 1
            for k in range(start[i], start[i + 1]):
                x[k] -= total
                spread += 0.1 * k
        return spread

    arguments = SKEWED, integers(0, 9, SKEWED[-1]), np.zeros(len(SKEWED) - 1, np.int64)
    assert "a warp or a block for a long one" in described(offloads(centre, device, *arguments), *arguments)


def test_the_lanes_of_a_team_keep_to_their_columns():
    def multiply(start, column, x, y):
        for i in range(len(y)):
            for k in range(start[i], start[i + 1]):
                for c in range(x.shape[1]):
                    y[i, c] += x[column[k], c]

    arguments = START, COLUMN, floats(300, 21), floats(300, 21, seed=1)
    assert "a team of threads" in described(offloads(multiply, "emulate", *arguments, exact=True), *arguments)


@both
def test_a_loop_over_a_block_has_an_affine_length(target):
    def in_blocks(x, parts, size):
        for p in range(len(parts)):
            for i in range(p * size, min(len(x), (p + 1) * size)):
                parts[p] += x[i]

    pair = offloads(in_blocks, target, floats(1000), np.zeros(4), 300).offloads(floats(70), np.zeros(2), 2**38)
    assert "the loop over `i` is a parallel reduction" in described(pair, floats(1000), np.zeros(4), 300)


def test_a_size_from_an_array_begins_a_region():
    def expand(value, start):
        out = np.empty(start[-1])
        for i in range(len(value)):
            out[start[i] : start[i + 1]] = value[i]
        return out

    pair = offloads(expand, "emulate", floats(300), START)
    assert "copies in `start`, `value` (" in described(pair, floats(300), START)
