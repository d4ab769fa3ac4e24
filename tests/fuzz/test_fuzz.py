"""The quick, seeded run of the fuzzer, and checks that the fuzzer would notice a fault."""

import random
import runpy
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from polyacc.runtime.device import Fault
from polyacc.runtime.emulator import Emulator
from tests.fuzz import campaign, chains, typed
from tests.fuzz.compare import Outcome, check, difference, expectations
from tests.fuzz.generator import generate
from tests.fuzz.irregular import KINDS
from tests.fuzz.narrow import explicit_source
from tests.fuzz.program import Array, Call, Program
from tests.fuzz.sums import may_reduce

SCALE = Program(
    "def f(n, a):\n    unused = 1\n    for i in range(n):\n        a[i] *= 0.3\n",
    ("n",),
    (Array("a", "float64", ("n",)),),
    (Call({"n": 40}, seed=1),),
    exact=True,
)


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "inexact"])
def test_programs_agree_with_numba(target, exact):
    launched = {}

    @seed(f"{target} {exact}")
    @settings(
        max_examples=6,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.randoms(use_true_random=False).map(
            lambda rng: generate(rng, exact, lines=4, library=target in campaign.ON_HOST)
        )
    )
    def agrees(program):
        note(program.source)
        verdict = check(program, target)
        assert verdict.failure is None
        launched[program.source] = verdict.launched

    agrees()
    assert sum(launched.values()) > len(launched) / 2 >= 2


def test_generated_programs_are_python_and_have_arguments():
    for number in range(300):
        program = generate(random.Random(number), exact=number % 2 == 0, lines=12)
        arguments, _ = program.arguments(program.calls[number % len(program.calls)])
        assert program.function().__code__.co_argcount == len(arguments)


@pytest.mark.parametrize(
    ("expected", "actual", "differs"),
    [(1.0, np.nextafter(1, 2), True), (0.0, -0.0, True), (np.nan, 1.0, True), (np.nan, -np.nan, False)],
)
def test_values_are_compared_by_their_bits(expected, actual, differs):
    outcomes = (Outcome(None, {"a": np.array([value])}, False) for value in (expected, actual))
    assert bool(difference(*outcomes)) == differs


def test_a_wrong_answer_is_noticed():
    wrong = replace(SCALE, source=SCALE.source.replace("range(n)", "range(n - 1)"))
    assert "a differs in 1 of" in check(wrong, "emulate", expectations(SCALE)).failure


def test_a_fault_of_the_device_is_noticed():
    with mock.patch.object(Emulator, "upload", side_effect=Fault("no answer")):
        kind, verdict = campaign.judged(check(SCALE, "emulate"))
    assert kind == "faults"
    assert "no answer" in verdict.failure


def test_calls_with_no_single_right_answer_are_left_out():
    assert expectations(replace(SCALE, exact=False))
    assert not expectations(replace(SCALE, exact=False, source=SCALE.source.replace("a[i]", "a[0]")))
    assert not expectations(replace(SCALE, source=SCALE.source.replace("a[i]", "a[i + 1]")))


@pytest.mark.parametrize(
    ("body", "reduces"),
    [
        ("a[i] += x[i] * x[i]", False),
        ("a[i] = a[i - 1] * 0.3 + x[i]", True),
        ("s = max(s, x[i] + 1)", False),
        ("K[0] += 1", False),
        ("s -= x[i]", True),
        ("v = a[0]; a[0] = v * x[i]", True),
        ("a[K[i]] += x[i]", True),
        ("a[i] += 0.1; a[n - i] += x[i]", True),
    ],
)
def test_sums_are_told_from_other_arithmetic(body, reduces):
    assert may_reduce(f"for i in range(n):\n    {body}", {"K"}) == reduces


def test_a_parallel_program_with_helpers_agrees_with_numba(target):
    programs = (generate(random.Random(number), exact=False, lines=3) for number in range(1000))
    verdict = check(next(each for each in programs if each.parallel and "on_host" in each.source), target)
    assert (verdict.failure, verdict.launched) == (None, True)


@pytest.mark.parametrize("number", range(3))
def test_a_program_with_host_code_agrees_with_numba(number, device):
    verdict = check(generate(random.Random(number), exact=True, lines=3, only="host code"), device)
    assert (verdict.failure, verdict.launched) == (None, True)


@pytest.mark.parametrize("number", range(2))
def test_a_program_of_everyday_python_agrees_with_numba(number, device):
    verdict = check(generate(random.Random(number), exact=True, lines=3, only="everyday"), device)
    assert (verdict.failure, verdict.launched) == (None, True)


def test_a_chain_of_calls_agrees_with_numba(target):
    verdict = chains.generate(random.Random(0), exact=target == "cpu", lines=2).check(target)
    assert (verdict.failure, verdict.launched) == (None, True)


@pytest.mark.parametrize("kind", [kind.__name__ for kind in KINDS])
def test_a_program_that_depends_on_its_data_agrees_with_numba(kind, target):
    verdicts = (check(generate(random.Random(number), False, lines=3, only=kind), target) for number in range(10))
    assert next(each for each in verdicts if each.launched or each.failure).failure is None


def test_a_program_that_draws_agrees_with_numba(device):
    verdicts = (check(generate(random.Random(number), True, lines=3, only="draws"), device) for number in range(3, 10))
    assert next(each for each in verdicts if each.launched or each.failure).failure is None


def test_a_program_with_other_types_agrees_with_numba(device):
    verdict = typed.generate(random.Random(2)).check(device)
    assert (verdict.failure, verdict.launched) == (None, True)


def test_a_program_with_narrow_floats_agrees_with_explicit_rounding(device):
    programs = (campaign.generate_narrow(random.Random(number), True, 3, False) for number in range(100))
    verdict = check(next(each for each in programs if explicit_source(each.source, each.arrays).count("16(")), device)
    assert (verdict.failure, verdict.launched) == (None, True)


def test_reduction_keeps_what_the_failure_needs():
    smaller = campaign.reduced(SCALE, lambda program: "0.3" in program.source)
    assert smaller.source == SCALE.source.replace("    unused = 1\n", "")


def test_a_hang_is_counted_and_saved(tmp_path):
    counts = campaign.campaign(range(1), 0, 3, ["cpu"], tmp_path, patience=0, reduce=False)
    assert (counts["programs"], counts["hangs"]) == (1, 1)
    assert runpy.run_path(str(tmp_path / "program_0_0.py"))["PROGRAM"] == generate(
        random.Random("0 0"), True, 3, library=True
    )
