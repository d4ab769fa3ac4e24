"""Inlining, fusion with a shift, and temporaries that share memory."""

import numpy as np

from tests.support.compare import floats, offloads


def kernels(function, target, *args, **options):
    return len(offloads(function, target, *args, **options).jitted.explain(*args).kernels)


def test_a_cheap_temporary_is_computed_at_each_of_its_uses(target):
    def slopes(y):
        x = np.arange(len(y)) * 0.5
        return (y[1:] - y[:-1]) / (x[1:] - x[:-1])

    assert kernels(slopes, target, floats(70), exact=True) == 1


def test_a_costly_temporary_is_computed_once(target):
    def slopes(y):
        x = np.sqrt(y * y + 1)
        return x[1:] - x[:-1]

    assert kernels(slopes, target, floats(70), exact=True) == 2


def test_a_temporary_keeps_the_values_from_before_a_write(target):
    def shifted(a):
        old = a + 1
        a[1:] = old[:-1]
        a[0] = 9
        return old * 2

    offloads(shifted, target, floats(70), exact=True)


def test_an_element_of_a_temporary_is_carried_to_the_next_iteration():
    def picked(x):
        total = 0.0
        for k in range(len(x) - 3):
            t = np.empty(3)
            for i in range(3):
                t[i] = x[k + i] * 2
            total += t[k % 3]
        return total

    offloads(picked, "cpu", floats(70))


def test_an_interior_is_fused_with_its_border_and_its_use(target):
    def step(u):
        change = np.zeros_like(u)
        change[1:-1, 1:-1] = u[2:, 1:-1] + u[1:-1, :-2] - 2 * u[1:-1, 1:-1]
        return u + 0.1 * change

    assert kernels(step, target, floats(35, 40), exact=True) == 1


def test_a_sum_joins_the_kernel_that_makes_its_terms(target):
    def clipped(a):
        b = np.maximum(a, 0.0)
        return b, (b > 0.5).sum()

    assert kernels(clipped, target, floats(35, 40)) == 2  # the first only clears the sum


def test_a_product_has_what_surrounds_it_in_its_kernel(target):
    def layer(x, w, b):
        return np.maximum((2 * x) @ w + b, 0.0)

    assert kernels(layer, target, floats(70, 20), floats(20, 40), floats(40)) == 1


def test_temporaries_of_different_sizes_take_turns_in_memory(target):
    def passes(x):
        a = np.sqrt(x[::2] + 1).astype(np.float32)
        b = np.sqrt(a[1:] + a[:-1])
        c = np.sqrt(np.outer(b, x[:3] + 1))
        d = np.sqrt(c[1:] + c[:-1])
        return d[1:] - d[:-1]

    offloads(passes, target, floats(90), exact=True)
