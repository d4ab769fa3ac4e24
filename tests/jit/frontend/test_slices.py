"""Slice statements and array expressions, alone and in loops."""

import numpy as np
import pytest

from tests.support.compare import Pair, floats, integers, offloads


def test_the_right_side_is_read_before_the_left_is_written(target):
    def shift(u):
        u[1:, :-1] = u[:-1, 1:] - 0.5 * u[1:, 1:]
        u[:, :] = u[::-1]

    offloads(shift, target, floats(23, 31), exact=True).offloads(floats(1, 1))


def test_in_place_operators_go_element_by_element(device):
    def smear(a):
        for i in range(len(a)):
            a[i, 2:] -= a[i, :-2]
            a[i, 1:] += 2 * a[i, :-1]
            a[i] *= a[i, :1]

    offloads(smear, device, integers(-5, 5, 40, 9))


def test_swapping_rows_copies_as_numba_does(device):
    def swap(a):
        for i in range(len(a)):
            a[i, 0], a[i, 1] = a[i, 1], a[i, 0]
            a[i, 2], a[i, 3] = a[i, 3].copy(), a[i, 2].copy()

    offloads(swap, device, floats(20, 4, 6))


def test_a_named_expression_keeps_its_old_values(device):
    def age(a, b):
        for i in range(len(a)):
            before = a[i] + 1
            view = a[i, 1:]
            a[i] = 0.5
            b[i] = before + view[0]

    offloads(age, device, floats(30, 7), floats(30, 7, seed=1))


def test_whole_rows_need_no_temporary(device):
    def blend(a, b):
        for i in range(len(a)):
            a[i, :] = 0.5 * a[i, :] + b[i]

    a = floats(30, 17)
    pair = offloads(blend, device, a, floats(30, 17, seed=1)).offloads(a, a)
    assert "temporary" not in pair.jitted.inspect_scop(a, a.copy())


def test_one_array_passed_twice_to_shifted_slices(device):
    def difference(out, a):
        out[1:] = a[1:] - a[:-1]

    a = floats(70)
    offloads(difference, device, floats(70, seed=1), a).agrees(a, a)


def test_broadcasting(target):
    def table(x, y, out):
        out[...] = x[:, None] * y + x.reshape(-1, 1) - np.outer(x, y)[::-1]

    pair = offloads(table, target, floats(20), floats(30), floats(20, 30)).offloads(
        floats(20), floats(1), floats(20, 30)
    )
    pair.falls_back(floats(20), floats(29), floats(20, 30), because="exception")


def test_a_wrong_shape_raises_after_the_earlier_statements(device):
    def fill(a, b, n):
        a[0] = 1.0
        a[1:, :n] += b

    pair = offloads(fill, device, floats(9, 8), floats(5), 5)
    pair.agrees(floats(9, 8), floats(5), 6)
    pair.agrees(floats(9, 8), floats(5), 1)


def test_bounds_are_clipped_and_counted_from_the_end(device):
    def mark(a, start, stop, step):
        a[start:stop:step] += 1

    pair = Pair(mark, device)
    for bounds in [(3, 500, 2), (-7, -1, 1), (40, -500, -3), (9, 2, 1)]:
        pair.offloads(floats(50), *bounds)
    pair.agrees(floats(50), 1, 9, 0)


def test_where_clip_and_masks(target):
    def limit(a, b, counts):
        for i in range(len(a)):
            b[i] = np.where(a[i] > 0, np.clip(a[i], 0.2, 0.7), -np.abs(b[i]))
            row = a[i]
            row[row < -0.5] = 0
            counts[i] = counts[i].clip(None, 2)

    a = floats(30, 11)
    a[3, 4] = np.nan
    offloads(limit, target, a, floats(30, 11, seed=1), integers(0, 6, 30, 4), exact=True)


def test_gathering_with_an_array(device):
    def sparse_product(values, columns, starts, x, y):
        for i in range(len(y)):
            row = slice(starts[i], starts[i + 1])
            y[i] = np.sum(values[row] * x[columns[row]])

    starts = np.concatenate([[0], np.sort(integers(0, 200, 40))])
    offloads(sparse_product, device, floats(200), integers(-30, 30, 200), starts, floats(30), floats(40))


def test_roll_and_a_ufunc_with_an_output(device):
    def advect(u, flux, steps):
        for _ in range(steps):
            np.subtract(u, np.roll(u, 1), flux)
            u -= 0.25 * flux

    offloads(advect, device, floats(70), floats(70, seed=1), 3, exact=True)


def test_real_and_imaginary_parts(device):
    def exchange(z, power):
        power[:] = z.real**2 + np.imag(z) ** 2
        for i in range(len(z)):
            parts = z.imag
            parts[i] = power[i]
            z.real[i] += 1

    offloads(exchange, device, floats(50) + 1j * floats(50, seed=1), floats(50))


def test_reshaping_a_row(device):
    def trace(a, out):
        for i in range(len(a)):
            matrix = a[i].reshape((3, 3))
            matrix[0, 1] = 7
            out[i] = matrix[0, 0] + matrix[1, 1] + matrix[2, 2] + a[i].ravel()[1]

    offloads(trace, device, floats(40, 9), floats(40)).falls_back(floats(40, 8), floats(40), because="exception")


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_element_types_of_expressions(device, dtype):
    def mix(a, b, out):
        out[0] = a + b
        out[1] = (a * b) // (b - 3) + a % b
        out[2] = (a / b).astype(np.float32) + a**2
        out[3] = -a + 0.1 * (a > b)
        a *= b
        a //= b

    a, b = integers(0, 250, 90).astype(dtype), integers(0, 7, 90, seed=1).astype(dtype)
    offloads(mix, device, a, b, floats(4, 90), exact=True)


def test_products_of_a_batch_of_matrices(device):
    def transform(a, b, x, out, y):
        for n in range(len(a)):
            out[n] = a[n] @ b[n]
            y[n] = np.dot(a[n], x) + y[n] @ out[n]

    pytest.importorskip("scipy")
    offloads(transform, device, floats(9, 4, 5), floats(9, 5, 4), floats(5), floats(9, 4, 4), floats(9, 4))


def test_functions_that_numba_writes_as_loops(device):
    def measure(a, b, edges, out):
        for i in range(len(a)):
            b[i] = np.cross(b[i], np.round(4 * b[i]))
            out[i, 0], out[i, 1] = np.nansum(a[i]), np.nanstd(a[i])
            out[i, 2] = np.searchsorted(edges, a[i, 0], side="right")

    a = floats(40, 6)
    a[::3, 0] = np.nan
    offloads(measure, device, a, floats(40, 3), np.linspace(-1, 1, 9), floats(40, 3, seed=1))
