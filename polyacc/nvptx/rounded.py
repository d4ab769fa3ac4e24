"""The math library's functions of float64, correctly rounded. libdevice errs by a few units in the last place.

Each is computed to about 100 bits, and the inverse functions take one Newton step from libdevice's result. That result
also stands for the special cases: wherever ours is not close to it, as after a NaN or an overflow on the way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Context
from fractions import Fraction

from ..scop.expr import Expr, const, make
from ..scop.floats import Double
from .double_double import Pair, expansion, polynomial

_LN2, _LN10 = (Fraction(Context(prec=70).ln(base)) for base in (2, 10))
_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539082")
_HALVINGS = 6
_NEGLIGIBLE = 2.0**-60
"""Below it, `sin(x)` and its like round to `x`. Above its inverse, `x + 1` is `x` for the logarithm's purposes."""
_MOST_ANGLE = 2.0**45
"""Past it, four parts of pi no longer reduce the argument, and libdevice's result stands."""


def _reduced(x: Pair, period: Fraction, parts: int) -> tuple[Pair, Expr]:
    """The rest and the number of the nearest multiple of `period` (Cody and Waite)."""
    count = (x.high * float(1 / period)).call("rint")
    for part in expansion(period, parts):
        x -= Pair(*count.two_product(Double.of(part)))
    return x, make("signed in range", "i64", count.node)


def _small_expm1(x: Pair) -> Pair:
    """For a magnitude up to 0.35: Taylor's series of a 64th of it, and then the rule for doubling the argument."""
    x *= 2.0**-_HALVINGS
    result = x * polynomial(x, [Fraction(1, math.factorial(k)) for k in range(1, 12)], precise=6)
    for _ in range(_HALVINGS):
        result *= result + 2
    return result


def _expm1(x: Pair) -> Pair:
    rest, exponent = _reduced(x, _LN2, 3)
    small = _small_expm1(rest)
    return small.provided(exponent.equals(0), (small + 1).scaled(exponent) - 1)


def _exp(x: Pair) -> Double:
    """A power can lie exactly between two floats. Rounding to 88 bits first makes that a tie."""
    rest, exponent = _reduced(x, _LN2, 3)
    value, grid = _small_expm1(rest) + 1, 1.5 * 2.0**-36
    return (value.high + (value.low + grid - grid)).scaled(exponent)


def _logarithm(x: Pair, excess: Pair) -> Pair:
    """`excess` is `x - 1`, which has more of the digits near 1."""
    exponent = (x.high.scaled(const(64)).provided(x.high < 1, x.high) * math.sqrt(2)).exponent
    exponent -= make("zext", "i64", x.high < 1) * 64
    excess = excess.provided(exponent.equals(0), x.scaled(const(0) - exponent) - 1)
    guess = excess.high.call("log1p")
    inverse = _small_expm1(Pair.of(-guess))
    whole = Pair.of(_LN2) * Double(make("sitofp", "double", exponent))
    return whole + (excess + inverse + excess * inverse + guess)


def _log(x: Pair) -> Pair:
    return _logarithm(x, x - 1)


def _log1p(x: Pair) -> Pair:
    return _logarithm(x + 1, x)


def _sine_and_cosine(x: Pair) -> tuple[Pair, Pair]:
    rest, quadrant = _reduced(x, _HALF_PI, 4)
    series = [Fraction((-1) ** k, math.factorial(2 * k + 1)) for k in range(14)]
    sine = rest * polynomial(rest * rest, series, precise=9)
    cosine = (-(sine * sine) + 1).sqrt()
    is_even, is_first_half = ((quadrant & const(bit)).equals(0) for bit in (1, 2))
    turned = sine.provided(is_even, cosine), cosine.provided(is_even, -sine)
    sine, cosine = (
        each.provided(is_first_half, -each).provided(abs(x.high) < _MOST_ANGLE, math.nan) for each in turned
    )
    return sine, cosine


def _near_one(x: Pair, y: Pair) -> tuple[Pair, Pair, Expr]:
    """Both times a power of two, so that their squares are in range, and the exponent that undoes it."""
    exponent = abs(x.high).call("maxnum", abs(y.high)).exponent
    return x.scaled(const(0) - exponent), y.scaled(const(0) - exponent), exponent


def _atan2(y: Pair, x: Pair) -> Double:
    guess, (y, x, _) = y.high.call("atan2", x.high), _near_one(y, x)
    sine, cosine = _sine_and_cosine(Pair.of(guess))
    result = guess + (y * cosine - x * sine).high / (x.high * cosine.high + y.high * sine.high)
    return result.provided(abs(guess) > 2.0**-900, guess)  # the low parts would be subnormal


def _hypot(x: Pair, y: Pair) -> Double:
    x, y, exponent = _near_one(x, y)
    return (x * x + y * y).sqrt().high.scaled(exponent)


def _other_side(x: Pair) -> Pair:
    return ((-x + 1) * (x + 1)).sqrt()


def _sinh(x: Pair) -> Double:
    rise = _expm1(x)
    return ((rise + rise / (rise + 1)).high * 0.5).provided(x.high < 64, _exp(x - _LN2))


def _cosh(x: Pair) -> Double:
    power = _expm1(x) + 1
    return ((power + Pair.of(1) / power).high * 0.5).provided(x.high < 64, _exp(x - _LN2))


def _tanh(x: Pair) -> Double:
    rise = _expm1(x * 2)
    return (rise / (rise + 2)).high.provided(x.high < 64, 1)


def _area(x: Pair, excess: Pair) -> Double:
    """`log(1 + excess)`, where that is close to `2 * x` for a large `x`."""
    is_usual = x.high < 1 / _NEGLIGIBLE
    return (_log1p(excess.provided(is_usual, x)) + Pair.of(0).provided(is_usual, _LN2)).high


def _magnitude(x: Pair) -> Pair:
    return Pair.of(abs(x.high))


_FUNCTIONS: dict[str, Callable[..., Double]] = {
    "exp": _exp,
    "exp2": lambda x: _exp(x * _LN2),
    "exp10": lambda x: _exp(x * _LN10),
    "expm1": lambda x: _expm1(x).high,
    "log": lambda x: _log(x).high,
    "log2": lambda x: (_log(x) * (1 / _LN2)).high,
    "log10": lambda x: (_log(x) * (1 / _LN10)).high,
    "log1p": lambda x: _log1p(x).high,
    "pow": lambda x, y: _exp(_log(_magnitude(x)) * y),
    "cbrt": lambda x: _exp(_log(_magnitude(x)) * Fraction(1, 3)),
    "hypot": _hypot,
    "sin": lambda x: _sine_and_cosine(x)[0].high,
    "cos": lambda x: _sine_and_cosine(x)[1].high,
    "tan": lambda x: Pair.__truediv__(*_sine_and_cosine(x)).high,
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, Pair.of(1)),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "sinh": lambda x: _sinh(_magnitude(x)),
    "cosh": lambda x: _cosh(_magnitude(x)),
    "tanh": lambda x: _tanh(_magnitude(x)),
    "asinh": lambda x: _area(a := _magnitude(x), a + a * a / ((a * a + 1).sqrt() + 1)),
    "acosh": lambda x: _area(x, x - 1 + ((x - 1) * (x + 1)).sqrt()),
    "atanh": lambda x: _log1p(_magnitude(x) * 2 / (-_magnitude(x) + 1)).high * 0.5,
}
"""Each gives at least the magnitude. The sign is libdevice's."""
_LIKE_IDENTITY = ("expm1", "log1p", "sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh")

AVAILABLE = frozenset(_FUNCTIONS)


def rounded(function: str, args: list[Double], libdevices: Double) -> Double:
    ours = _FUNCTIONS[function](*map(Pair.of, args)).call("copysign", libdevices)
    if function in _LIKE_IDENTITY:
        ours = args[0].provided(abs(args[0]) < _NEGLIGIBLE, ours)
    is_close = abs(ours - libdevices) <= abs(ours) * 2.0**-48 + 4 * math.ulp(0)
    return ours.provided(is_close & (abs(ours) < math.inf), libdevices)
