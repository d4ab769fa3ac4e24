"""Loops that the data bounds: reductions inside them, ragged rows, and teams of threads for those."""

import numpy as np
import pytest

from tests.support.compare import floats, integers, offloads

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


@both
def test_the_first_of_equal_extremes_and_a_count_in_a_while(target):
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

    offloads(walk, target, np.where(np.arange(300) < 293, np.arange(7, 307), -1), integers(0, 5, 300))
