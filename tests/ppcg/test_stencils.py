"""Plane streaming, time tiles and tiled wavefronts, at sizes that are no multiple of a tile."""

import sys

import numpy as np
import pytest

import polyacc
from polyacc.abi.chip import Chip
from tests.support.compare import Pair, described, floats, integers


def star(out, u, c):
    for i in range(4, u.shape[0] - 4):
        for j in range(4, u.shape[1] - 4):
            for k in range(4, u.shape[2] - 4):
                value = c[0] * u[i, j, k]
                for r in range(1, 5):
                    value += c[r] * (u[i - r, j, k] + u[i + r, j, k] + u[i, j - r, k] + u[i, j, k + r])
                out[i, j, k] += value


def sharpen_with_edges(out, image):
    n, m = image.shape
    for i in range(n - 1, -1, -1):
        for j in range(m):
            value = 5 * image[i, j]
            if i > 1:
                value -= image[i - 2, j]
            if i < n - 1 and image[i, j] > 0:
                value -= image[i + 1, j]
            out[i, j] = value


def driven_string(steps, u, v, force):
    for t in range(steps):
        for i in range(1, len(u) - 2):
            v[i] += 0.1 * (u[i - 1] - 2 * u[i] + u[i + 2]) + force[t]
        for i in range(len(u)):
            u[i] += 0.1 * v[i]


def slide(a, b, width):
    for t in range(len(a) - width):
        for i in range(t + 1, t + width):
            b[i] = a[i - 1] + a[i + 1]
        for i in range(t + 1, t + width):
            a[i] = 0.4 * b[i]


def diffuse(steps, a, b):
    for _ in range(steps):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = b[i, j]


def over_relax(steps, u, f):
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] += 0.3 * (u[i - 1, j + 1] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j] - f[i, j])


def relax_volume(steps, u):
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    u[i, j, k] = (
                        u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
                    ) / 5


def relax_and_wrap(steps, u):
    for _ in range(steps):
        for i in range(u.shape[0] - 2, 0, -1):
            for j in range(1, u.shape[1] - 1):
                if u[i, j] > -0.5:
                    u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        for j in range(u.shape[1]):
            u[-1, j] = u[1, j]


def choices(pair, *args):
    return [kernel.config for kernel in pair.jitted.explain(*args).kernels]


def test_planes_of_any_radius_stay_in_registers(device):
    pair = Pair(star, device, exact=True)
    long_runs = [(83, 70, 75)] if device == "emulate" else []
    for shape in [(0, 9, 9), (8, 8, 8), (9, 9, 9), (40, 9, 10), (9, 10, 75), *long_runs]:
        args = floats(*shape), floats(*shape, seed=1), floats(5)
        pair.offloads(*args)
    assert "the planes that they share in registers" in described(pair, *args)


def test_a_queue_of_rows_loads_nothing_beyond_an_edge(device):
    pair = Pair(sharpen_with_edges, device, exact=True, config={"threads": 64})
    for shape in [(1, 1), (2, 40), (300, 3), (503, 541)]:
        args = floats(*shape), floats(*shape, seed=1)
        pair.offloads(*args)
    assert "the rows that they share in registers" in described(pair, *args)
    assert choices(pair, *args)[0]["threads"] == 64


def test_a_line_takes_many_time_steps_in_one_launch(device):
    pair = Pair(driven_string, device, exact=True)
    for steps, n in [(0, 1100), (7, 3), (7, 1025), (8, 2999), (131, 1300), (3, 8200)]:
        args = steps, floats(n), floats(n, seed=1), floats(131)
        pair.offloads(*args)
    assert "time steps at once" in described(pair, *args)


def test_a_moving_window_takes_time_tiles_only_if_it_is_wide():
    pair = Pair(slide, "emulate", exact=True)
    for width, tiled in [(20, False), (1400, True)]:
        with polyacc.profile() as profile:
            pair.offloads(floats(1500), floats(1500, seed=1), width)
        assert ("slide_kernel_3" in {row.name for row in profile.rows}) == tiled


@pytest.mark.parametrize("wanted", [1, 64])
def test_a_time_tile_takes_the_steps_that_are_asked_for_if_they_fit(wanted):
    pair = Pair(diffuse, "emulate", exact=True, config={"time_steps": wanted})
    for steps in (7, 8, 42):
        args = steps, floats(70, 67), floats(70, 67, seed=1)
        pair.offloads(*args)
    used = choices(pair, *args)[-1]["time_steps"]
    assert used == 1 if wanted == 1 else 8 < used < 22


def test_a_sweep_in_place_is_tiled_through_time(device):
    pair = Pair(over_relax, device, exact=True)
    for steps, n, m in [(0, 9, 9), (1, 2, 9), (1, 3, 3), (35, 3, 4), (2, 3, 150), (2, 100, 3), (19, 37, 71)]:
        args = steps, floats(n, m), floats(n, m, seed=1)
        pair.offloads(*args)
    assert "a wavefront of tiles of 16 x 16 x 64 points in shared memory" in described(pair, *args)


def test_a_tile_of_a_wavefront_shrinks_to_what_fits_a_block():
    wanted = {"time_steps": 3, "cta_m": 1024, "cta_n": 4}
    args = 8, np.asfortranarray(floats(300, 21)), floats(300, 21, seed=1)
    (used,) = choices(Pair(over_relax, "emulate", exact=True, config=wanted).offloads(*args), *args)
    assert (used["time_steps"], used["cta_n"]) == (3, 4) and 16 < used["cta_m"] < 1024
    assert choices(Pair(over_relax, "emulate", config={"over_relax_kernel_0": used}), *args) == [used]


def test_a_volume_is_tiled_in_four_dimensions():
    pair = Pair(relax_volume, "emulate", exact=True)
    for steps, *shape in [(1, 3, 3, 3), (6, 11, 19, 41)]:
        pair.offloads(steps, floats(*shape))
    assert "a wavefront of tiles of 4 x 4 x 8 x 32" in described(pair, steps, floats(*shape))


def test_a_wavefront_inside_a_time_loop_is_tiled_by_itself():
    pair = Pair(relax_and_wrap, "emulate", exact=True)
    for shape in [(3, 3), (70, 131)]:
        pair.offloads(3, floats(*shape))
    assert "a wavefront of tiles of 64 x 64" in described(pair, 3, floats(*shape))


@pytest.mark.parametrize(
    ("function", "args", "switch", "words"),
    [
        (sharpen_with_edges, (integers(-9, 9, 9, 9), integers(-9, 9, 9, 9, seed=1)), "plane_streaming", "registers"),
        (over_relax, (2, floats(9, 9), floats(9, 9, seed=1)), "wavefronts", "wavefront of tiles"),
    ],
)
def test_a_switch_turns_its_transformation_off(function, args, switch, words):
    assert words not in described(Pair(function, "emulate", config={switch: False}).offloads(*args), *args)


def harmonic(steps, a, b):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                b[i, j] = 4 / (1 / a[i - 1, j] + 1 / a[i + 1, j] + 1 / a[i, j - 1] + 1 / a[i, j + 1])
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                a[i, j] = b[i, j]


@pytest.mark.parametrize(("architecture", "is_tiled"), [(90, True), (89, False)])
def test_slow_float64_gets_no_tiles_that_redo_it(architecture, is_tiled, monkeypatch):
    chip = Chip(architecture, 4, 99 << 10)
    monkeypatch.setattr(sys.modules["polyacc.jit.call.specialization"], "Chip", lambda: chip)
    jitted = polyacc.jit(harmonic, target="emulate", error_model="numpy", config={"one_block": False})
    with polyacc.profile() as profile:
        jitted(20, floats(70, 70) + 2, floats(70, 70))
    launches = sum(row.calls for row in profile.rows if row.kind == "kernel")
    assert 0 < launches < 20 if is_tiled else launches == 40
