"""A job gets the same kind of kernel however it is spelled, and a near miss is explained."""

import random

import numpy as np
import pytest

from tests.fuzz import spellings
from tests.support.compare import Pair, described, floats, integers

KERNELS = {
    spellings.elimination: "points, with operands in shared memory",
    spellings.pivots: "32 rounds at once",
    spellings.product: "points, with operands in shared memory",
    spellings.stencil: "time steps at once",
    spellings.relaxation: "a wavefront of tiles",
    spellings.pairs: "the operands that they share in shared memory",
    spellings.decimation: "a window in registers",
}


def assert_keeps_its_kernel(job, seed):
    program = job(spellings.Speller(random.Random(seed), exact=False, spoils=False))
    pair, (args, _) = Pair(program.function(), "emulate"), program.arguments(program.calls[0])
    assert pair.agrees(*args).calls == {"emulate": 1}, program.source
    report = described(pair, *args)
    assert KERNELS[job] in report, program.source
    assert "It is not" not in report


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("job", KERNELS, ids=lambda job: job.__name__)
def test_a_respelled_job_keeps_its_kernel(job, seed):
    assert_keeps_its_kernel(job, seed)


def test_the_inside_of_a_ring_gets_vectors():
    def around(a, out):
        n = len(a)
        for i in range(n):
            out[i] = a[i - 2] - a[(i + 1) % n] + a[(i - 1 + n) % n] * a[min(i + 3, n - 1)]

    pair = Pair(around, "cpu", exact=True)
    for n in (2, 3, 4, 7, 100):
        pair.offloads(floats(n), np.zeros(n))
    assert "vectors" in described(pair, floats(9), np.zeros(9))


def test_blocks_whose_order_matters_are_kept():
    def smear(a, size):
        for left in range(1, len(a) - 1, size):
            for i in range(1, len(a)):
                for j in range(left, min(left + size, len(a) - 1)):
                    a[i, j] = a[i - 1, j + 1] + a[i - 1, j - 1]

    pair = Pair(smear, "cpu")
    pair.agrees(integers(0, 9, 20, 20), 4)
    assert "i0 = i, i1 = j" not in pair.jitted.inspect_scop(integers(0, 9, 20, 20), 4)


def sums_a_probe(a, b, seen):
    for _ in range(len(seen)):
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                b[i, j] = a[i - 1, j] + a[i, j + 1]
        seen[0] += b[1, 1]
        a, b = b, a


def scales_by_a_norm(a, _b, norms):
    for k in range(len(a)):
        for i in range(k, len(a)):
            norms[k] += abs(a[i, k])
        for i in range(k + 1, len(a)):
            for j in range(k + 1, len(a)):
                a[i, j] -= a[i, k] * a[k, j] * min(norms[k], 0.1)


def counts_rounds(a, _b, visits):
    for k in range(len(a)):
        for i in range(len(a)):
            visits[i] += a[i, k]
            for j in range(len(a)):
                a[i, j] = min(a[i, j], a[i, k] + a[k, j])


def refines(a, b, _c):
    out = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(len(a)):
            for _ in range(len(b)):
                s = 0.0
                for k in range(len(a)):
                    s += min(a[i, k] * b[k, j], out[i, j])
                out[i, j] = s / 16
    return out


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (sums_a_probe, "It is not tiled in time, because each step changes `seen`"),
        (scales_by_a_norm, "It is not blocked into matrix products, because a step searches, sums"),
        (counts_rounds, "It is not run 32 rounds at a time, because line 82 is outside the innermost loop"),
        (refines, "It is not a product in tiles, because it shares each point with a loop around it"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_near_miss_is_explained(function, reason):
    args = floats(9, 9), floats(9, 9, seed=1), np.zeros(9)
    assert reason in described(Pair(function, "emulate").offloads(*args), *args)


def chooses(a, b, steps):
    for t in range(1, steps):
        old, new = (a, b) if t % 2 else (b, a)
        new[1:-1, 1:-1] = old[:-2, 1:-1] + old[2:, 1:-1] - old[1:-1, 2:]


def indexes(a, b, steps):
    both = [a, b]
    for t in range(steps):
        both[(t + 1) % 2][1:-1, 1:-1] = both[t % 2][:-2, 1:-1] - both[t % 2][1:-1, 2:]


def branches(a, b, steps):
    for t in range(steps):
        if t % 2 == 0:
            b[1:-1, 1:-1] = a[:-2, 1:-1] - a[1:-1, 2:]
        else:
            a[1:-1, 1:-1] = b[:-2, 1:-1] - b[1:-1, 2:]


def copies_ghosts(a, b, steps):
    for _ in range(steps):
        a[0, :], a[-1, :] = a[-2, :], a[1, :]
        a[:, 0] = a[:, -2]
        a[:, -1] = a[:, 1]
        b[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1] - a[1:-1, 2:] * 3 + a[:-2, :-2]
        a, b = b, a


@pytest.mark.parametrize("function", [chooses, indexes, branches, copies_ghosts], ids=lambda each: each.__name__)
def test_buffers_that_alternate_get_time_tiles(function):
    args = integers(0, 9, 67, 130), integers(0, 9, 67, 130, seed=1), 21
    assert "time steps at once" in described(Pair(function, "emulate").offloads(*args), *args)
