"""The `config` and `math` options: what they accept, and that each choice reaches its kernel."""

import json
import pickle

import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, described, floats


def two_products(C, D, A):
    for i in range(len(A)):
        for j in range(len(A)):
            for k in range(len(A)):
                C[i, j] += A[i, k] * A[k, j]
    for i in range(len(A)):
        for j in range(len(A)):
            for k in range(len(A)):
                D[i, j] += C[i, k] * A[k, j]


def squares(n=70):
    return floats(n, n), floats(n, n, seed=1), floats(n, n, seed=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"config": "fast"}, TypeError, "config must be a dict"),
        ({"config": {"stage": 2}}, ValueError, "no setting `stage`. Did you mean `stages`?"),
        ({"config": {"stages": 0}}, ValueError, "`stages` cannot be 0. The choices are 1 to 8."),
        ({"config": {"stages": True}}, ValueError, "`stages` cannot be True"),
        ({"config": {"cta_m": 48}}, ValueError, "`cta_m` cannot be 48. The choices are 4, 8, 16,"),
        ({"config": {"graphs": "no"}}, ValueError, "`graphs` cannot be 'no'. The choices are True, False."),
        ({"config": {"two_products_kernel_0": 3}}, TypeError, "the config of `two_products_kernel_0` must be a dict"),
        ({"config": {"two_products_kernel_0": {"fusion": False}}}, ValueError, "`fusion` holds for a whole function"),
        ({"config": {"gemm_kernel_1": {}}}, ValueError, "Did you mean `two_products_kernel_1`?"),
        ({"math": "fp8"}, ValueError, "The choices are tf32, f16, bf16."),
        ({"math": "tf32", "exact": True}, ValueError, "cannot go with exact=True"),
    ],
)
def test_a_wrong_choice_is_refused_at_once(options, error, message):
    with pytest.raises(error) as caught:
        polyacc.jit(two_products, **options)
    assert message in str(caught.value)


def test_a_kernel_has_its_own_settings_over_those_of_the_function(device):
    config = {"op_class": "simt", "stages": np.int64(2), "two_products_kernel_1": {"tiles": False}}
    pair = Pair(two_products, device, config=config).offloads(*squares())
    text = described(pair, *squares())
    assert "two_products_kernel_0: tiles of" in text and "tensor cores" not in text
    assert "two_products_kernel_1: tiles of" not in text


def test_the_reported_choices_are_plain_data_that_give_the_same_kernels():
    first = polyacc.jit(two_products, target="emulate")
    report = first.explain(*squares())
    stored = json.dumps({kernel.name: kernel.config for kernel in report.kernels})
    again = pickle.loads(pickle.dumps(polyacc.jit(two_products, target="emulate", config=json.loads(stored))))
    assert [kernel.config for kernel in again.explain(*squares()).kernels] == list(json.loads(stored).values())
    assert str(again.explain(*squares())) == str(report)
