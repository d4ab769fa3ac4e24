"""An untested numba gets a clear message, and never polyacc's compiler."""

import configparser
import pickle
import re
import sys

import numba
import numpy as np
import pytest

import polyacc
from polyacc import versions
from tests.support.compare import Pair, floats
from tests.support.isolation import recorded_warnings, run_alone
from tests.support.paths import ROOT

FUTURE = "import numba; numba.__version__ = '0.99.0rc1'"


@pytest.mark.parametrize("version", ["0.62.0", "0.65.1", "0.68.0", "0.68.12", "0.68.1.post1"])
def test_releases_in_the_range_are_tested(version):
    assert versions.is_tested(version)


@pytest.mark.parametrize(
    "version",
    ["0.61.2", "0.7.0", "0.69.0", "0.620.0", "1.65.0", "0.62.0rc1", "0.68.0dev0", "0.68.1+25.g1a2b3c4", "0+unknown"],
)
def test_other_versions_are_not(version):
    assert not versions.is_tested(version)


def test_the_package_and_ci_have_the_same_range():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert versions.REQUIREMENT in setup["options"]["install_requires"].split()
    in_ci = re.findall(r"\.ci/environment \S+ (\S+)", (ROOT / ".ci" / "run").read_text())
    assert in_ci == ["{}.{}.0".format(*versions.OLDEST), "{}.{}".format(*versions.NEWEST)]


def divide(a, by):
    for i in range(len(a)):
        a[i] /= by
    return a


def refusal():
    return pytest.raises((polyacc.OffloadError, ImportError), match=r"numba 0\.99\.0rc1 .* `pip install 'numba>=")


def use_the_decorator():
    with recorded_warnings() as warned:
        bare = polyacc.jit(divide)
        declared = polyacc.jit("f8[:](f8[:], f8)", target="cuda", exact=True, cache=True, error_model="numpy")(divide)
        np.testing.assert_array_equal(bare(floats(9), 3.0), floats(9) / 3.0)
        assert np.isinf(declared(floats(9), 0.0)).all()
    (warning,) = warned
    assert (warning.category, warning.filename) == (polyacc.OffloadWarning, __file__)
    assert versions.OBJECTION in str(warning.message) and "POLYACC_TRY_UNTESTED_NUMBA=1" in versions.OBJECTION
    assert numba.njit(lambda a: bare(a, 2.0)[0])(np.ones(1)) == 0.5
    assert pickle.loads(pickle.dumps(declared)).signatures == declared.signatures != []
    assert versions.OBJECTION in str(bare.explain(floats(9), 3.0))
    assert polyacc.device_name() is None
    bare(moved := polyacc.to_device(floats(9)), 2.0)
    np.testing.assert_array_equal(moved.copy_to_host(), floats(9) / 2.0)
    return bare


def live_with_an_untested_numba():
    function = use_the_decorator()
    for use in (
        lambda: polyacc.jit(strict=True),
        lambda: function.tune(floats(9), 3.0),
        lambda: function.stats.calls,
        lambda: polyacc.load("divide.bin"),
        lambda: __import__("polyacc.jit.frontend.finder"),
    ):
        with refusal():
            use()
    assert all(hasattr(polyacc, name) for name in polyacc.__all__) and not hasattr(polyacc, "cfunc")
    assert not [name for name in sys.modules if name.startswith("polyacc.jit")]

    from polyacc.cli import main

    sys.stderr = sys.stdout
    assert main(["explain", "program.py:divide"]) == 1
    print(*dir(function))


def test_an_untested_numba_runs_the_function_itself_and_all_else_says_why_not():
    printed = run_alone(live_with_an_untested_numba, first=FUTURE)
    assert printed.startswith("polyacc explain: numba 0.99.0rc1 is installed")
    ours = {name for name in dir(polyacc.jit(divide)) if not name.startswith("_")}
    assert ours <= set(printed.split())


def offload():
    Pair(divide, "emulate").offloads(floats(9), 3.0)


def test_an_untested_numba_can_be_tried_anyway():
    run_alone(offload, first=FUTURE, POLYACC_TRY_UNTESTED_NUMBA="1")
