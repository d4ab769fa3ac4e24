"""Kernels are named `<function>_kernel_<number>`, in the PTX and in the launches."""

import re

import numpy as np
import pytest

import polyacc
from polyacc.abi.kernel_names import kernel_name
from tests.support.compare import Pair, floats
from tests.support.isolation import Log, simulate


@pytest.mark.parametrize(
    "function, name",
    [
        ("gemm", "gemm_kernel_3"),
        ("_private", "_private_kernel_3"),
        ("<lambda>", "lambda_kernel_3"),
        ("größe", "grosse_kernel_3"),
        ("Δt", "deltat_kernel_3"),
        ("和", "_u548c_kernel_3"),
        ("2mm", "_2mm_kernel_3"),
        ("a.b c", "a_b_c_kernel_3"),
    ],
)
def test_names_are_spelled_in_the_letters_of_ptx(function, name):
    assert kernel_name(function, 3) == name


def stages(a, b, first):
    if first:
        np.random.seed(0)
        for i in range(len(a)):
            a[i] += 1.0
        for i in range(len(a)):
            b[i] = a[len(a) - 1 - i] + a[0]
    np.random.seed(0)
    for i in range(len(a)):
        a[i] *= b[i]


def größe(a):
    for i in range(len(a)):
        a[i] = i


def twin(amount):
    def shift(a):
        for i in range(len(a)):
            a[i] += amount

    return shift


def entries(jitted, *args):
    return re.findall(r"\.entry (\w+)", jitted.inspect_ptx(*args))


def test_the_ptx_and_the_report_number_kernels_in_program_order_in_each_signature():
    jitted, expected = polyacc.jit(stages, target="emulate"), [f"stages_kernel_{k}" for k in range(3)]
    for dtype in (np.float64, np.float32):
        args = floats(10, dtype=dtype), floats(10, dtype=dtype), True
        kernels = jitted.explain(*args).kernels
        assert entries(jitted, *args) == [kernel.name for kernel in kernels] == expected
        assert [kernel.line - stages.__code__.co_firstlineno for kernel in kernels] == [3, 5, 8]


def launch_by_name():
    def launched(pair, *args):
        log = Log()
        assert pair.agrees(*args).calls == {"cuda": 1}
        assert set(log.launches()) <= set(entries(pair.jitted, *args))
        return log.launches()

    pair, a, b = Pair(stages, "cuda"), floats(10), floats(10, seed=1)
    assert launched(pair, a, b, False) == ["stages_kernel_2"]
    assert launched(pair, a, b, True) == ["stages_kernel_0", "stages_kernel_1", "stages_kernel_2"]
    assert launched(Pair(größe, "cuda"), a) == ["grosse_kernel_0"]
    assert launched(Pair(lambda a, b: (a * b).sum(), "cuda"), a, b)[0].startswith("lambda_kernel_")
    twins = [Pair(twin(amount), "cuda") for amount in (1.0, 2.0)]
    assert [launched(each, a) for each in twins * 2] == [["shift_kernel_0"]] * 4


def test_launches_have_the_names_in_the_ptx():
    simulate(launch_by_name)


@pytest.mark.parametrize("target", ["emulate", "cpu"])
def test_functions_that_share_a_name_do_not_collide(target):
    twins = [Pair(twin(amount), target) for amount in (1.0, 2.0)]
    assert all(each.offloads(floats(10)) for each in twins * 2)
