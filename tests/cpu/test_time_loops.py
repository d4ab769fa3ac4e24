"""Time tiles and wavefronts on the CPU."""

import numpy as np
import pytest

from polyacc.cpu.processor import Processor
from polyacc.jit.call import executor
from tests.support.compare import described, floats, integers, on_cpu


def waves(steps, u, v, source):
    n, m = u.shape
    for t in range(steps):
        for j in range(m):
            u[0, j] = source[t]
            u[n - 1, j] = -source[t]
        for i in range(2, n - 1):
            for j in range(1, m):
                v[i, j] += 0.25 * (u[i - 2, j] - u[i + 1, j - 1])
        new = np.empty((n, m))
        for i in range(1, n - 1):
            for j in range(m):
                new[i, j] = 0.5 * (u[i - 1, j] - v[i + 1, j])
        for i in range(1, n - 1):
            for j in range(m):
                u[i, j] = new[i, j]


def ripple(steps, a, b):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            b[i] = 0.5 * (a[i - 1] - a[i + 1])
        for i in range(len(a) - 3):
            a[i] += 0.25 * b[i + 3]


@pytest.mark.parametrize("config", [{}, {"time_steps": 3, "cta_m": 4}])
def test_time_tiles_keep_numbas_bits(config, threads):
    threads(3)
    pair = on_cpu(waves, **config)
    for steps, n, m in [(0, 5, 5), (3, 1, 1), (70, 2, 9), (5, 9, 0), (11, 17, 9001), (23, 901, 131)]:
        pair.offloads(*(args := (steps, floats(n, m), floats(n, m, seed=1), floats(steps))))
    assert "several time steps at a time" in described(pair, *args)
    assert pair.jitted.explain(*args).kernels[0].config.items() >= config.items()


def test_time_tiles_in_one_dimension():
    pair = on_cpu(ripple)
    for steps, n in [(1, 0), (2, 3), (130, 77), (70, 100_003)]:
        pair.offloads(*(args := (steps, floats(n), floats(n, seed=1))))
    assert "several time steps at a time" in described(pair, *args)


def test_many_cores_cut_a_small_grid_into_few_bands(build_for, threads):
    build_for(Processor(32, 16, cores=16))
    threads(16)
    pair, tasks = on_cpu(waves), []
    for n in (120, 1500):
        executor._POOL._state.tasks = 0
        pair.offloads(9, floats(n, n), floats(n, n, seed=1), floats(9))
        tasks.append(executor._POOL._state.tasks)
    assert tasks == [2, 31]  # two bands, and the gaps between 32


def over_relax(steps, u):
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j + 1] + u[i, j - 1] + u[i + 1, j] - u[i, j + 1])


def edit_distance(a, b, table):
    matches = 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            matches += a[i - 1] == b[j - 1]
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    return matches


def cheapest_splits(cost, sizes):
    n = len(cost)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            cost[i, j] = 1 << 40
            for k in range(i, j):
                cost[i, j] = min(cost[i, j], cost[i, k] + cost[k + 1, j] + sizes[i] * sizes[k + 1] * sizes[j + 1])


def best_folds(table):
    n = len(table)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            for k in range(i, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


def test_a_dynamic_program_survives_overflows():
    pair, table = on_cpu(best_folds), integers(-300, 300, 150, 150, dtype=np.int16)
    table[20, 90] = table[91, 140] = 32000
    assert "the bulk of the reductions first" in described(pair.offloads(table), table)
    assert "trap" not in pair.jitted.inspect_schedule(table)


def test_a_wavefront_overlaps_slow_rows():
    pair = on_cpu(over_relax, time_steps=4, cta_n=64)
    for steps, n, m in [(0, 5, 5), (1, 3, 3), (9, 3, 200), (9, 200, 3), (19, 131, 301)]:
        pair.offloads(steps, u := floats(n, m))
    assert "tiles of 4 x 16 x 64 points, rows overlapped" in described(pair, steps, u)


def test_a_wavefront_keeps_a_total():
    pair = on_cpu(edit_distance)
    for n, m in [(0, 4), (1, 1), (2, 900), (333, 1700)]:
        pair.offloads(*(args := (integers(0, 4, n), integers(0, 4, m, seed=1), integers(0, 9, n + 1, m + 1))))
    assert "a wavefront of tiles" in described(pair, *args)


def test_a_dynamic_program_does_its_bulk_first():
    pair = on_cpu(cheapest_splits)
    for n in (0, 1, 2, 33, 171):
        pair.offloads(*(args := (integers(0, 9, n, n), integers(1, 50, n + 1))))
    assert "the bulk of the reductions first" in described(pair, *args)


@pytest.mark.parametrize(
    ("function", "args", "switch", "absent"),
    [
        (ripple, (3, floats(40), floats(40, seed=1)), "time_tiles", "several time steps"),
        (over_relax, (3, floats(9, 9)), "wavefronts", "wavefront of tiles"),
    ],
)
def test_a_switch_turns_its_transformation_off(function, args, switch, absent):
    assert absent not in described(on_cpu(function, **{switch: False}).offloads(*args), *args)
