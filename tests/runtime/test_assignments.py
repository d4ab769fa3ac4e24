import numpy as np
import pytest

from polyacc.runtime.assignments import Assignment, assign


def strided(rng, shape, dtype):
    """A view with gaps, reversed axes and any order of axes, and the bytes around it."""
    steps, order = rng.choice([1, 1, 1, 2, -1], len(shape)), rng.permutation(len(shape))
    order = order if rng.random() < 0.3 else np.sort(order)
    padded = [shape[k] * abs(steps[k]) for k in order]
    memory = rng.integers(0, 2, 1 + np.dtype(dtype).itemsize * int(np.prod(padded)), np.uint8)
    whole = np.ndarray(padded, dtype, memory, 1).transpose(np.argsort(order))
    return whole[(..., *(slice(None, None, step) for step in steps))], memory


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
def test_any_layout_gets_numpys_result(dtype):
    rng = np.random.default_rng(0)
    for shape in [(), (1,), (0, 3), (7, 1, 5), (3, 4, 2, 5), (300_000,), (700, 3, 131), (100_000, 2)] * 3:
        (target, memory), (source, _), (baseline, _) = (strided(rng, shape, dtype) for _ in range(3))
        mask = np.asarray(rng.random(shape) < 0.5)
        np.copyto(baseline, source, where=~mask)
        for assignment, where in (
            (Assignment(target, source, baseline), source != baseline),
            (Assignment.masked(target, source, mask), mask),
            (Assignment(target, source), True),
        ):
            before = memory.copy()
            np.copyto(target, source, where=where)
            expected, memory[:] = memory.copy(), before
            assign([assignment])
            assert np.array_equal(memory, expected)


def test_a_baseline_is_compared_by_its_bits():
    target = np.ones(3, complex)
    assign([Assignment(target, np.array([np.nan, -0.0, 2], complex), np.array([np.nan, 0.0, 2], complex))])
    assert target.tolist() == [1, 0, 1]
