"""Loop functions of the kinds that `distribute` takes, each with a way to make arguments for it."""

import math

import numba
import numpy as np

from tests.support.compare import floats, integers

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register


@program(lambda n, m: (floats(n, m), floats(m, n, seed=1), floats(n, m, seed=2)))
def mirrored(a, b, out, scale=2.0):
    n, m = a.shape
    for i in range(n):
        for j in range(m):
            out[i, j] = scale * a[n - 1 - i, j] + a[i, j] * b[j, i] + (i * m + j) / a.size


@program(lambda n, m: (floats(3 * n), floats(3 * n, seed=1), 7))
def upwind_with_swap(u, v, steps):
    for t in range(steps):
        for i in range(3, len(u)):
            v[i] = u[i] - 0.1 * (u[i] - u[i - 3]) + 0.01 * t
        u, v = v, u
    return u


@program(lambda n, m: (floats(n, m), 3))
def periodic(u, steps):
    n, m = u.shape
    new = np.empty_like(u)
    for _ in range(steps):
        for i in range(n):
            below = i + 1 if i < n - 1 else 0
            for j in range(m):
                new[i, j] = 0.25 * (u[i - 1, j] + u[below, j] + u[i, (j + 1) % m] + u[i, (j - 1 + m) % m])
        u[:] = new


@program(lambda n, m: (floats(n + 2, m + 2), 4))
def sliced(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u[-1, :] = u[-2, :]


@program(lambda n, m: (floats(n, m), floats(m, n + 1, seed=1)))
def product(a, b):
    c = np.empty((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            s = 0.0
            for k in range(a.shape[1]):
                s += a[i, k] * b[k, j]
            c[i, j] = s
    return c


@program(lambda n, m: (floats(n, m),))
def normalised(a):
    total = 1.0
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            total += a[i, j] ** 2
    a /= math.sqrt(total)
    return total / 2


@program(lambda n, m: (integers(-3, 3, n, m).astype(np.float32),))
def first_greatest(a):
    best, row, column = -np.inf, -1, -1
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            if a[i, j] > best:
                best, row, column = a[i, j], i, j
    return best, row, column


@program(lambda n, m: (integers(0, 200, n, m, dtype=np.uint8), integers(0, 9, 13), integers(0, 200, m, dtype=np.uint8)))
def histogram(image, counts, least):
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            counts[image[i, j] // 16] += 1
            least[j] = min(least[j], image[i, j])


@program(lambda n, m: (floats(n, m),))
def running_down(a):
    for i in range(1, a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] += 0.5 * a[i - 1, j]


@program(lambda n, m: (floats(n + 2), 4, 0.1))
def reassigned(u, steps, dt):
    for _ in range(steps):
        slope = np.zeros_like(u)
        slope[1:-1] = u[2:] - 2 * u[1:-1] + u[:-2]
        u = u + dt * slope
    return u


@program(lambda n, m: (floats(2 * n), floats(2 * n, seed=1), n % 4 + 2))
def copied_back(a, b, steps):
    old, new = a, b
    for _ in range(steps):
        for i in range(1, a.shape[0] - 1):
            new[i] = 0.5 * (old[i - 1] + old[i + 1])
        old, new = new, old
    a[:] = old


@program(lambda n, m: (floats(n, m), 5))
def wave(u0, steps):
    before, now, after = u0.copy(), u0.copy(), np.zeros(u0.shape)
    energy = np.zeros(steps)
    for t in range(steps):
        for i in range(1, u0.shape[0] - 1):
            for j in range(u0.shape[1]):
                after[i, j] = 2 * now[i, j] - before[i, j] + 0.1 * (now[i - 1, j] - 2 * now[i, j] + now[i + 1, j])
        energy[t] = np.sum(after**2)
        before, now, after = now, after, before
    return now, energy


@program(lambda n, m: (floats(n, 3), floats(n, seed=1)))
def pairs(x, force):
    for i in range(len(x)):
        pull = 0.0
        for j in range(len(x)):
            squared = 0.01
            for d in range(3):
                squared += (x[i, d] - x[j, d]) ** 2
            pull += 1 / squared
        force[i] = pull


@program(lambda n, m: (floats(n, m) + 1j * floats(n, m, seed=1), integers(0, 9, n, m, dtype=np.int32)))
def escape_time(c, counts):
    total = 0j
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            z, k = 0j, 0
            while k < 20 and abs(z) < 2:
                z, k = z * z + c[i, j], k + 1
            counts[i, j] = k
            c[i, j] *= 2j
            total += c[i, j]
    return total


@program(lambda n, m: (floats(4 * n), floats(4 * n, seed=1), 2))
def moving_mean(a, out, radius):
    for i in range(len(a)):
        total = 0.0
        for k in range(max(0, i - radius), min(len(a), i + radius + 1)):
            total += a[k]
        out[i] = total + a[max(i - 1, 0)]


@program(lambda n, m: (floats(n * m), floats(n * m, seed=1), n, m))
def flattened(a, b, n, m):
    for i in range(1, n - 1):
        for j in range(m):
            b[i * m + j] = a[(i - 1) * m + j] + a[(i + 1) * m + j]


@program(lambda n, m: (floats(2 * n + 1), floats(n, seed=1)))
def strided(fine, coarse):
    for i in range(len(coarse)):
        coarse[i] = fine[2 * i] + fine[2 * i + 2]
    for i in range(len(coarse) - 1, -1, -1):
        fine[2 * i + 1] = coarse[i]
    for i in range(len(fine) - 1):
        fine[i] = fine[i + 1]


@program(lambda n, m: (floats(n, m + 1),))
def softmax(a):
    out = np.empty_like(a)
    for i in range(a.shape[0]):
        e = np.exp(a[i] - a[i].max())
        out[i] = e / e.sum()
    return out


@program(lambda n, m: (floats(n + 1, m + 1),))
def statistics(a):
    return a.mean(), a.min(), (a > 0.9).any(), np.argmax(a), a.sum(axis=0), a > 0


@program(lambda n, m: (floats(m + 1), integers(0, m + 1, n), floats(n, seed=1)))
def gathered(table, index, out):
    for i in range(len(index)):
        out[i] = table[index[i]]


@program(lambda n, m: (floats(5, n + 2), floats(5, seed=1)))
def history(u, source):
    for t in range(u.shape[0] - 1):
        for i in range(1, u.shape[1] - 1):
            u[t + 1, i] = 0.5 * (u[t, i - 1] + u[t, i + 1])
        u[t + 1, u.shape[1] // 2] += source[t]


@program(lambda n, m: (floats(n + 2, m + 2), 3))
def red_black(u, steps):
    for _ in range(steps):
        for colour in range(2):
            for i in range(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    if (i + j) % 2 == colour:
                        u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


WEIGHTS = np.array([0.25, 0.5, 0.25])


@numba.njit
def clipped(x):
    return x if x > 0 else 0.1 * x


@program(lambda n, m: ((floats(n + 2), floats(n, seed=1)), 1.0, 0.3))
def filtered(arrays, end, dt):
    a, out = arrays
    for _ in range(int(end / dt)):
        for i in range(len(out)):
            for k in range(len(WEIGHTS)):
                out[i] += WEIGHTS[k] * clipped(a[i + k]) / dt
    return out
