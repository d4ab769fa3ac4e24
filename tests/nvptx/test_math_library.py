"""The last bits of the math library's functions, on each target."""

import ctypes
import math

import mpmath
import numba
import numpy as np
import pytest

import polyacc
from polyacc.codegen.native import host_object
from polyacc.codegen.text import Function, Module
from polyacc.codegen.values import Values
from polyacc.nvptx.rounded import AVAILABLE, rounded
from polyacc.runtime.program import ObjectCode
from polyacc.scop.expr import var
from polyacc.scop.floats import Double
from tests.support.compare import Pair, floats, integers, offloads

TRUE_FUNCTIONS = {
    "exp2": lambda x: mpmath.power(2, x),
    "exp10": lambda x: mpmath.power(10, x),
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
}
BINARY = ("pow", "hypot", "atan2")


def correctly_rounded(name, *args):
    """None outside the function's domain, or the range of normal numbers."""
    if name in ("sin", "cos", "tan") and abs(args[0]) > 2**45:
        return None
    if name in ("exp", "exp2", "exp10", "expm1", "sinh", "cosh", "tanh", "pow") and abs(args[-1]) > 2000:
        return None
    with mpmath.workprec(1200):
        true = (TRUE_FUNCTIONS.get(name) or getattr(mpmath, name))(*map(mpmath.mpf, args))
    return float(true) if isinstance(true, mpmath.mpf) and 2.0**-890 < abs(true) < 2.0**1023 else None


def arguments(seed):
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], 60)
    wide, near = signs * 2.0 ** rng.uniform(-1074, 1023, 60), signs * 2.0 ** rng.uniform(-55, 0, 60)
    usual = [rng.uniform(-limit, limit, 60) for limit in (1, 8, 700, 1e13)]
    return np.concatenate([*usual, wide, near, 1 + near, rng.permutation(60) / 2, np.arange(1, 60) * math.pi / 2])


class OnHost(Values):
    def outside(self, node):
        return None


def compiled(name):
    writer, (x, y, first) = OnHost(Function(Module())), (var(each, "double") for each in "xyr")
    for parameter in (x, y, first):
        writer.bind(parameter, f"%{parameter.value}")
    value = rounded(name, [Double(x), Double(y)][: 1 + (name in BINARY)], Double(first))
    writer.function.do(f"ret {writer.typed(value.node)}")
    writer.function.define("double @f(double %x, double %y, double %r)")
    return ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(
        ObjectCode(host_object(str(writer.function.module), 0)).address("f")
    )


@pytest.mark.parametrize("name", sorted(AVAILABLE))
def test_a_result_that_is_off_is_corrected(name):
    function, count = compiled(name), 0
    for x, y in zip(arguments(0).tolist(), arguments(1).tolist(), strict=True):
        if (wanted := correctly_rounded(name, *[x, y][: 1 + (name in BINARY)])) is not None:
            count += 1
            assert function(x, y, wanted + 3 * math.ulp(wanted)) == wanted, (x, y)
    assert count > 100


def test_powers_that_tie_go_to_even_and_special_results_stand():
    power = compiled("pow")
    for x, y in ((10, 23), (3, 34), (-7, 19), (2**27 - 1, 2), (2, 1023)):
        assert power(x, y, math.nextafter(float(x**y), 0)) == float(x**y)
    assert power(2, -1074, 0.0) == 5e-324
    for x, y, result in ((0, 0, 1), (math.inf, -1, 0), (10, 400, math.inf), (1, math.nan, 1), (10, -400, 0)):
        assert power(x, y, result) == result
    assert math.isnan(power(-2, 0.5, math.nan))


def exact_results(x, y, out):
    for i in range(out.shape[1]):
        out[0, i] = x[0, i] ** y[i]
        out[1, i] = np.log2(x[1, i])
        out[2, i] = np.log10(x[2, i])
        out[3, i] = np.cbrt(x[3, i])
        out[4, i] = np.exp2(x[4, i])
        out[5, i] = np.hypot(x[5, i], x[6, i])
        out[6, i] = math.gamma(x[7, i])
        out[7, i] = math.lgamma(x[8, i])


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_representable_result_is_exact_on_a_gpu(dtype):
    info, k = np.finfo(dtype), np.arange(3000)
    exponents = k % (info.maxexp - info.minexp + info.nmant) + info.minexp - info.nmant
    small, m, n = 1.0 + k % 21, 40.0 + k // 3, k % 37
    roots, degree, powers = np.where(k % 2, small, 2.0 ** (k % 7 - 3)), 2 ** (k // 2 % 3), k // 6 % 5
    bases, tens = roots**degree, k % (11 if dtype == np.float32 else 23)
    whole = [np.array([float(each) for each in row]) for row in ([10 ** int(t) for t in tens], k % 2 + 1)]
    factorials = [math.factorial(each) for each in (k % (14 if dtype == np.float32 else 23)).tolist()]
    x = [bases, 2.0**exponents, whole[0], (small - 9) ** 3, exponents, m * m - n * n, 2 * m * n]
    x = np.array([*x, k % (14 if dtype == np.float32 else 23) + 1, whole[1]], dtype)
    wanted = [
        roots**powers,
        exponents,
        tens,
        small - 9,
        2.0**exponents,
        m * m + n * n,
        np.array(factorials, float),
        k * 0,
    ]
    function, out = polyacc.jit(exact_results, target="cuda"), np.zeros((8, len(k)), dtype)
    function(x, (powers / degree).astype(dtype), out)
    np.testing.assert_array_equal(out, np.array(wanted, dtype))
    assert function.stats.calls == {"cuda": 1}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["exp", "log", "log10", "sin", "tan", "acos", "tanh", "asinh"])
def test_a_result_that_is_tested_for_equality_is_correctly_rounded_on_a_gpu(name):
    called = getattr(math, name)

    def matches(x, wanted, out):
        for i in range(len(x)):
            out[i] = called(x[i]) == wanted[i]

    pairs = [(x, wanted) for x in arguments(2).tolist() if (wanted := correctly_rounded(name, x)) is not None]
    function, out = polyacc.jit(matches, target="cuda"), np.zeros(len(pairs), bool)
    function(*np.array(pairs).T, out)
    assert out.all()
    assert function.stats.calls == {"cuda": 1}


def test_whole_logarithms_and_ties(target):
    def digits(x, base, out):
        for i in range(len(x)):
            out[0, i] = int(math.log10(x[i])) + 100 * int(math.log2(x[i]))
            out[1, i] = math.log(x[i]) >= math.log(base)
            out[2, i] = math.lgamma(x[i]) - math.lgamma(base) >= 0

    x = np.resize([*10.0 ** np.arange(20), *2.0 ** np.arange(60), 7.3], 3000)
    offloads(digits, target, x, 7.3, np.zeros((3, 3000), np.int64))


@pytest.mark.cuda
def test_what_a_gpu_cannot_match_stays_off_it():
    def wave(x, scale, out):
        for i in range(len(x)):
            out[i] = math.sin(x[i]) * scale

    def scaled(x, scale, out):
        for i in range(len(x)):
            out[i] = math.sqrt(abs(x[i])) * math.sin(scale)

    def bins(x, scale, out):
        for i in range(len(x)):
            out[i] = int(math.erf(x[i]) * scale)

    args = floats(500), 3.0, np.zeros(500)
    Pair(wave, "cuda", exact=True).falls_back(*args, because="numba's bits of `sin`")
    Pair(scaled, "cuda", exact=True).offloads(*args)
    Pair(bins, "cuda").falls_back(*args, because="the last bit of `erf`")


def exponentials(x, out):
    for i in range(len(x)):
        out[i] = math.exp(x[i]) + math.log(x[i] + 2)


def test_the_cpu_has_the_librarys_bits_unless_fastmath_is_given():
    args = floats(50_000), np.zeros(50_000)
    offloads(exponentials, "cpu", *args, tolerance=0)
    fast, wanted = polyacc.jit(exponentials, target="cpu", fastmath=True), np.zeros(50_000)
    fast(*args)
    numba.njit(exponentials)(args[0], wanted)
    np.testing.assert_allclose(args[1], wanted, rtol=1e-15)
    assert (args[1] != wanted).any()
    assert fast.stats.calls == {"cpu": 1}


def exp_and_log(powers, logarithms, a):
    for i in range(len(a)):
        powers[i], logarithms[i] = math.exp(a[i]), math.log(a[i])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_in_vectors_are_within_a_unit_of_the_librarys(dtype):
    limits, function = np.finfo(dtype), polyacc.jit(exp_and_log, target="cpu", fastmath={"afn"})
    ends = np.log([limits.max, limits.smallest_normal, limits.smallest_subnormal])
    edges = [0.0, -0.0, 1, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.smallest_subnormal, *ends]
    any_bits = integers(0, 256, 80_000, dtype=np.uint8).view(dtype)
    a = np.concatenate([edges, floats(9999) * ends[2] * 1.01, 2 * floats(9999), any_bits, edges], dtype=dtype)
    ours, theirs = ([np.empty_like(a), np.empty_like(a)] for _ in range(2))
    function(*ours, a)
    numba.njit(exp_and_log)(*theirs, a)
    for found, expected in zip(ours, theirs, strict=True):
        plain = np.isfinite(expected) & (expected != 0)
        np.testing.assert_array_equal(found[~plain], expected[~plain])
        np.testing.assert_array_max_ulp(found[plain], expected[plain], 1)
        np.testing.assert_array_equal(found[: len(edges)], found[-len(edges) :])
    assert function.stats.calls == {"cpu": 1}
    assert "vectors" in function.inspect_schedule(*ours, a)


def test_exact_keeps_the_librarys_exp_and_log():
    Pair(exp_and_log, "cpu", exact=True).offloads(floats(999), floats(999), floats(999) + 1)


def exponents(out, a, base):
    for i in range(len(a)):
        out[i] = int(math.log(a[i]) / math.log(base))


def test_a_logarithm_that_is_cut_to_an_integer_is_the_librarys():
    pair = Pair(exponents, "cpu")
    for base in (3.0, 10.0, 1.1, 1.01):
        pair.offloads(np.zeros(300, int), base ** np.arange(300), base)


def at_least(out, a, limit):
    for i in range(len(a)):
        out[i] = math.log(a[i]) >= limit


def distances(out, a, top):
    for i in range(len(a)):
        out[i] = math.sqrt(math.log(top) - math.log(a[i]))


def phases(out, a, base):
    for i in range(len(a)):
        out[i] = math.log(a[i])
    for i in range(len(a)):
        a[i] = out[len(a) - 1 - i] % math.log(base)


@pytest.mark.parametrize("function", [at_least, distances, phases])
def test_a_logarithm_whose_last_bit_decides_is_the_librarys(function):
    pair = Pair(function, "cpu")
    for x in np.arange(11, 40) / 10:  # the polynomial is a unit too low for some of these, and too high for others
        pair.offloads(np.zeros(19), np.full(19, x), math.log(x) if function is at_least else x)
    assert "@log(" in pair.jitted.inspect_llvm(np.zeros(19), np.full(19, x), x)


def clipped_softmax(out, scores):
    for i in range(len(scores)):
        largest, norm = -np.inf, 0.0
        for j in range(scores.shape[1]):
            largest = max(largest, scores[i, j])
        for j in range(scores.shape[1]):
            out[i, j] = math.exp(scores[i, j] - largest)
            norm += out[i, j]
        for j in range(scores.shape[1]):
            out[i, j] = max(out[i, j] / norm, 1e-9)


def test_maxima_and_divisions_leave_exp_written_out_under_fastmath():
    pair, args = Pair(clipped_softmax, "cpu", fastmath=True), (floats(3, 200), floats(3, 200, seed=1))
    assert "@exp(" not in pair.offloads(*args).jitted.inspect_llvm(*args)


def test_exp_is_written_out_where_it_only_goes_into_a_sum():
    def density(out, x):
        for i in range(len(out)):
            for j in range(len(x)):
                out[i] += 0.4 * math.exp(-((x[j] - i) ** 2))

    pair, args = Pair(density, "cpu"), (floats(3), floats(200))
    assert "@exp(" not in pair.offloads(*args).jitted.inspect_llvm(*args)
