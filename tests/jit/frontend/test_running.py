"""`cumsum` and its kin, against numba's own."""

import numba
import numpy as np
import pytest

from tests.support.compare import Pair, floats, integers


def test_in_a_loop_they_have_numbas_types():
    def rows(a, small, out):
        for i in range(len(a)):
            out[0, i] = np.nancumsum(a[i]) + np.nancumprod(a[i])
            out[1, i] = small[i].cumsum() + np.cumprod(small[i]) + np.cumsum(small[i] > 99)

    a = np.where(floats(9, 5) > 0.5, np.nan, floats(9, 5, seed=1)).astype(np.float32)
    Pair(rows, "emulate", exact=True).offloads(a, integers(0, 256, 9, 5, dtype=np.uint8), np.zeros((2, 9, 5)))


def test_a_matrix_is_taken_by_rows_whatever_its_layout():
    def planes(a, out):
        for i in range(len(a)):
            out[i] = np.cumsum(a[i].T)

    Pair(planes, "cpu", exact=True).offloads(floats(7, 3, 4), np.zeros((7, 12)))


@pytest.mark.skipif(numba.version_info.short < (0, 68), reason="older releases may take no axis")
def test_along_an_axis():
    def table(a):
        return np.cumsum(np.cumsum(a, axis=0), -1, np.int32)

    Pair(table, "cpu").offloads(integers(0, 2**31, 6, 5)).offloads(integers(0, 9, 1, 5)).agrees(integers(0, 9, 0, 5))
