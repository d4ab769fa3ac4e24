"""`--verify`: no false alarm, no missed difference, and nothing that the program could notice."""

import numba
import numpy as np
import pytest
from numba.experimental import jitclass

import polyacc
from polyacc.jit import hooks
from polyacc.jit.call.specialization import Specialization
from polyacc.measurement import reference, shadowing
from polyacc.measurement.probing import difference
from polyacc.runtime import meter
from tests.support.compare import floats


@pytest.fixture
def verdict(monkeypatch):
    """Gives the verdict on a function's only signature."""
    monkeypatch.setattr(meter, "total", None)
    monkeypatch.setattr(hooks, "verify", verifier := shadowing.Verifier())
    return lambda function: verifier.verdict_on(*map(Specialization.of, function.overloads.values()))


def rough(x):
    total, out = np.float32(0), np.empty(len(x) + 2, np.float32)
    for i in range(len(x)):
        total += x[i]
        out[i] = 2 * x[i]
    return total, out


def test_a_sum_that_cancels_and_unwritten_cells_hide_no_difference_and_are_none(verdict, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)  # or the call is made again, without the changes below
    x = floats(20_000, dtype=np.float32)
    x -= x.mean()
    function = polyacc.jit(target="emulate")(rough)
    assert abs(function(x)[0] / numba.njit(rough)(x)[0] - 1) > 1e-3
    assert (verdict(function).status, function.stats.calls.keys()) == ("agrees", {"emulate"})

    def judged(change):
        trial = shadowing._Trial(function, function, (x,), {})
        with meter.muted():
            total, out = trial.make()
        return trial.verdict((change(total, out) or total, out), 1.0, *hooks.verify._references)

    assert judged(lambda _, out: out[-2:].fill(3e38)).status == "agrees"
    assert judged(lambda _, out: out.put([5, -1], [7, 3e38])).detail.startswith("result[1][5] is 7.0, expected")
    assert judged(lambda total, _: total + np.float32(20)).detail.startswith("result[0] is ")


@jitclass([("values", numba.float64[::1])])
class Holder:
    def __init__(self, values):
        self.values = values


def test_the_program_notices_nothing(verdict, capsys):
    @polyacc.jit(target="emulate")
    def increase(a):
        for i in range(len(a)):
            a[i] += 1

    @polyacc.jit(target="emulate")
    def driver(holder, same):
        print("once")
        with_noise = np.random.normal()
        increase(holder.values)
        return same[0] + with_noise

    start = numba.njit(lambda: (np.random.seed(1), np.random.normal())[1])
    draw = numba.njit(lambda: np.random.normal())
    _, *expected = start(), draw(), draw()
    start()  # which leaves a spare normal number
    a = np.zeros(50)
    assert [driver(Holder(a), a[:9]), draw()] == [1 + expected[0], expected[1]]
    assert (a == 1).all() and capsys.readouterr().out == "once\n"
    assert verdict(driver).status == "agrees"
    plain = hooks.verify._references[0].in_place_of(driver).py_func.__closure__[0].cell_contents
    assert not isinstance(plain, type(increase)) and plain.py_func.__code__ is increase.py_func.__code__


def test_calls_that_offload_nothing_are_soon_not_copied(verdict, monkeypatch):
    @polyacc.jit(target="emulate")
    def sometimes(a, n):
        if n > 100:
            for i in range(len(a)):
                a[i] += 1

    copies, usual = [], shadowing.clone
    monkeypatch.setattr(shadowing, "clone", lambda given: copies.append(1) or usual(given))
    monkeypatch.setattr(shadowing, "_BUDGET", 1e-9)
    a = np.zeros(9)
    for n in range(64, 101):
        sometimes(a, n)
    assert (len(copies), verdict(sometimes)) == (1, None)
    assert hooks.verify.seconds > 0  # the needless copy is not the program's time
    sometimes(a, 101)
    assert verdict(sometimes).status == "unchecked"
    sometimes(a, 102)
    assert verdict(sometimes).status == "agrees" and (a == 2).all()


def test_effects_outside_the_arguments_are_not_repeated():
    @numba.extending.register_jitable
    def log():
        with numba.objmode():
            print("written")

    assert reference.outside_effect([numba.njit(lambda: log())]) == "`log` runs Python code in object mode"
    assert "pointer" in reference.outside_effect([numba.njit(lambda p: numba.carray(p, 1))])
    assert reference.outside_effect([numba.njit(rough), np.zeros(1), 2]) is None
    assert reference.draws([numba.njit(lambda: np.random.normal())]) and not reference.draws([numba.njit(rough)])


def test_integers_and_fields_are_forgiven_only_where_numba_varies():
    def records(*rows):
        return {"r": np.array(list(rows), [("x", "f8"), ("k", "i4")])}

    expected, other = records((1e308, 1), (1, 2), (2, 3)), records((1e308, 9), (1, 2), (2, 3))
    assert difference(records((1e308, 5), (1, 2), (2, 3)), expected, None, [other]) is None
    assert difference(records((1e308, 1), (1, 7), (2, 3)), expected, None, [other]).startswith("r['k'][1] is 7")
    assert difference(records((1e308, 1), (1.001, 2), (2, 3)), expected, None, [other]).startswith("r['x'][1] is")
