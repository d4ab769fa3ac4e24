"""Programs over structured arrays, interleaved views, a `jitclass`, times and lists of arrays.

Each parameter's name says what it is given. All the memory behind the arguments is compared as bytes.
"""

import inspect
import re
import warnings
from dataclasses import dataclass

import numba
import numpy as np
from numba.experimental import jitclass
from numba.typed import List

import polyacc
from tests.support.records import records

from .compare import Invalid, Verdict, device_fault

_FIELDS = [("a", "f8"), ("b", "f4"), ("k", "i4"), ("m", "i8"), ("on", "?"), ("w", "f8", (2,)), ("d", "m8[s]")]
_EXTRA_FIELDS = [("z", "c16"), ("name", "S3"), ("h", "i2")]
_PARAMETERS = ("p", "q", "one", "x", "y", "body", "t", "u", "span", "xs", "ys", "out", "n")
_ERRORS = ArithmeticError, ValueError


@jitclass([("u", numba.float64[::1]), ("v", numba.float64[::1]), ("rate", numba.float64), ("count", numba.int64)])
class Body:
    def __init__(self, u, v):
        self.u, self.v, self.rate, self.count = u, v, 0.75, 1

    @property
    def half(self):
        return self.rate / 2

    def pull(self, i, weight=2.0):
        return self.u[i] * weight - self.v[i]

    def push(self, i, amount):
        self.v[i] += amount


@numba.njit
def nudge(record, amount):
    record.a += amount
    return record.b


@dataclass(frozen=True)
class Typed:
    source: str
    fields: tuple
    aligned: bool
    step: int
    """Between the records of `q`, and the elements of a list's arrays."""
    calls: tuple[tuple[int, bool, bool], ...]
    """The size, whether some arguments share their memory, and whether arrays are passed by `to_device`."""

    def function(self):
        dtype = np.dtype(list(self.fields), align=self.aligned)
        namespace = {"np": np, "nudge": nudge, "RECORD": dtype, "MINUTE": np.timedelta64(1, "m"), "__name__": "fuzzed"}
        exec(compile(self.source, "<fuzzed>", "exec"), namespace)
        return namespace["f"]

    def arguments(self, n, shares):
        """By name, and all their memory."""
        rng, dtype = np.random.default_rng(n), np.dtype(list(self.fields), align=self.aligned)
        first, second, third = (records(dtype, size, seed=k) for k, size in enumerate((n + 1, 2 * n + 2, n + 1)))
        numbers, pool = rng.uniform(-1, 1, (3, n)), rng.uniform(-1, 1, (2, 40 * n + 1))
        times = rng.integers(0, 900, (2, n)).astype("M8[s]")
        times[rng.random(times.shape) < 0.02 * (n % 2)] = np.datetime64("NaT")
        lengths = rng.integers(0, 20, n)
        lists = [List.empty_list(numba.typeof(pool[0, : 4 : self.step])) for _ in pool]
        for rows, memory in zip(lists, pool, strict=True):
            for k in rng.permutation(n):
                start = 40 * k // (1 + 3 * shares)
                rows.append(memory[start : start + lengths[len(rows)] * abs(self.step)][:: self.step])
        values = {
            "p": first[:n],
            "q": first[n % 2 :][:n] if shares and self.step == 1 else second[:: self.step][:n],
            "one": first[0] if shares else third[n],
            "x": (first if shares else third)["a"][:n],
            "y": third["w"][:n, 1],
            "body": Body(numbers[0], numbers[1 - shares]),
            "t": times[0],
            "u": times[1 - shares],
            "span": np.timedelta64(3, "m"),
            "xs": lists[0],
            "ys": lists[1],
            "out": numbers[2],
            "n": n,
        }
        return values, [first, second, third, numbers, pool, times]

    def _outcome(self, function, n, shares, on_device):
        values, memory = self.arguments(n, shares)
        given = {name: values[name] for name in inspect.signature(function.py_func).parameters}
        moved = {name: polyacc.to_device(given[name]) for name in ("p", "t", "out") if on_device and name in given}
        try:
            results = function(*(given | moved).values())
        except _ERRORS as error:
            results = (type(error).__name__,)
        for name, array in moved.items():
            array.copy_to_host(given[name])
        found = [*results, *memory, values["body"].u, values["body"].rate, values["body"].count]
        return [np.asarray(each).tobytes() for each in found]

    def check(self, target):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", polyacc.BugWarning)
            theirs = numba.njit(self.function(), no_cfunc_wrapper=True)
            ours = polyacc.jit(self.function(), target=target, exact=True)
            for n, shares, on_device in self.calls:
                try:
                    expected = self._outcome(theirs, n, shares, False)
                except numba.NumbaError as error:
                    raise Invalid(str(error)) from None
                try:
                    actual = self._outcome(ours, n, shares, on_device)
                except Exception as error:
                    return Verdict(f"{type(error).__name__}: {error}")
                if actual != expected:
                    wrong = [k for k, pair in enumerate(zip(actual, expected, strict=False)) if pair[0] != pair[1]]
                    return Verdict(f"the values {wrong} differ\nat n={n}, shares={shares}, on_device={on_device}")
        return Verdict(device_fault(ours), bool(set(ours.stats.calls) - {"numba"}), len(self.calls))


def _field(rng, array, name, index="i"):
    forms = "{0}[{2}].{1}", "{0}[{2}]['{1}']", "{0}.{1}[{2}]", "{0}['{1}'][{2}]"
    return rng.choice(forms).format(array, name, index)


def _number(rng):
    index = rng.choice(["i", "i", "n - 1 - i", "i - 1", "q[i].k % n"])
    field = _field(rng, rng.choice("pq"), rng.choice(["a", "b", "k", "m"]), index)
    return rng.choice([field, field, field, "q[i].w[1]", "one.b", "one.w[0]", "y[i]", "body.half", "body.pull(i)", "i"])


def _records(rng):
    value, target = f"{_number(rng)} * 0.5 + {_number(rng)}", _field(rng, "p", rng.choice("ab"))
    statements = (
        [f"{target} = {value}"],
        ["r = p[i]", "if r.on:", f"    r.a += {value}", "    r['k'] += 1", "r.on = r.a > 0"],
        [f"p[i].w[{rng.choice(['0', '1', 'i % 2', ':'])}] -= {value}"],
        ["p[i].w = q[i].w" if rng.random() < 0.5 else "p[i].d += MINUTE"],
        [f"p[{rng.choice(['i', 'n - 1 - i', 'q[i].k % n'])}] = {rng.choice(['q[i]', 'one'])}"],
        [f"out[i] = nudge(p[i], {value})"],
        ["p[q[i].k % n].m += q[i].m"],
        ["total += p[i].m - q[i].k"],
        [f"{target} = 7 // (q[i].k + (n % 3 > 0))"],
        ["one.m += p[i].k"],
        ["if q[i].a > 0:", "    p[total] = q[i]", "    total += 1"],
    )
    chosen = rng.sample(statements[:-1], 2) if rng.random() < 0.9 else statements[-1:]
    header = rng.choice(["range(n)", "range(len(p))", "range(min(n, one.k * 20))"])
    return ["total = 0", f"for i in {header}:", *(f"    {line}" for each in chosen for line in each)]


def _whole_records(rng):
    return rng.choice(
        (
            ["for r, s in zip(p, q):", "    r.a = s.a - r.b", "    r.k = s.m"],
            ["p.a[:] = p.b * 2 + q['a']", "total = (p.k + q.m).sum()"],
            [f"p[{rng.choice(['1:', ':-1'])}] = {rng.choice('pq')}[1:]"],
            [f"made = p[{rng.choice(['p.on', 'q.a > 0', 'q.k % n'])}]", "made.m[:] += 1"],
            ["made = p.copy()", "for i in range(n):", "    made[i].a += q[i].b"],
            ["made = np.zeros(n, RECORD)", "for i in range(n):", "    made[i].k = p[i].k", "    made[i].w[1] = i"],
        )
    )


def _views(rng):
    return ["for i in range(n):", f"    x[i] = x[i] * 0.5 + {rng.choice(['y[i]', 'y[-i]', 'p[i].b'])}", "    y[i] -= i"]


def _instances(rng):
    statements = (
        f"body.v[i] = body.u[{rng.choice(['i', 'i - 1'])}] * body.rate + {_number(rng)}",
        "body.push(i, body.pull(i, weight=body.half))",
        "body.count += body.u[i] > 0",
        "body.rate = body.u[i]",
        "out[i] = body.count / body.v[i]",
    )
    between = rng.choice(["body.u, body.v = body.v, body.u", "body.rate *= 0.5", "body.u += 1", "np.random.random()"])
    inner = (f"        {each}" for each in rng.sample(statements, 2))
    return ["for step in range(3):", "    for i in range(len(body.u)):", *inner, f"    {between}"]


def _times(rng):
    gap, relation = rng.choice(["t[i] - u[i]", "t[i] - t[i - 1]", "p[i].d"]), rng.choice(["<", "<=", ">", ">=", "!="])
    statements = (
        [f"out[i] = {gap} {relation} span"],
        [f"u[i] = t[i] + ({gap}) {rng.choice(['* 3', '// 2', '* 0.4'])} - MINUTE"],
        [f"waited += {gap}"],
        [f"if t[i] {relation} best:", "    best = t[i]"],
        [f"best = {rng.choice(['min', 'max'])}(best, u[i])"],
        ["if not np.isnat(t[i]):", "    total += 1"],
        [f"p[q[i].k % n].d += {gap}"],
    )
    lines = (f"    {line}" for each in rng.sample(statements, 2) for line in each)
    whole = rng.choice([[], ["best = t.max()"], ["total = t.argmin()"], ["u += span"]])
    return ["best = t[0]", "waited = p[0].d", "for i in range(n):", *lines, *whole]


def _lists(rng):
    header = rng.choice(
        (
            ["for i in range(len(xs)):", "    row, other = xs[i], ys[i]"],
            ["for i, (row, other) in enumerate(zip(xs, ys)):"],
            ["for i in range(n):", "    row, other = xs[-1 - i], ys[-1 - i]"],
        )
    )
    statements = (
        ["for k in range(len(row)):", "    out[i] = out[i] * 0.5 + row[k] - other[-1 - k]"],
        ["for k in range(1, len(row)):", f"    row[k] += {rng.choice(['row[k - 1]', 'other[k]', 'len(xs[i - 1])'])}"],
        ["row *= 2"],
        ["other[:] = row + 1"],
        ["if len(row):", "    out[i] = row.max() - row[0]"],
        ["for value in other[1:]:", "    total += value > 0"],
    )
    return [*header, *(f"    {line}" for each in rng.sample(statements, 2) for line in each)]


def generate(rng):
    kinds = rng.choices((_records, _whole_records, _views, _instances, _times, _lists), (4, 2, 1, 2, 3, 3), k=2)
    lines = ["total = 0", *(line for kind in kinds[: rng.choice((1, 1, 2))] for line in kind(rng))]
    text = "\n".join(lines)
    results = [name for name in ("total", "made", "best", "waited") if re.search(rf"\b{name}\b", text)]
    names = [name for name in _PARAMETERS if re.search(rf"(?<![.'\w]){name}\b", text)]
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"])
    fields = _FIELDS + rng.sample(_EXTRA_FIELDS, rng.randrange(3))
    rng.shuffle(fields)
    sizes = 1, 2, rng.randrange(30, 36), rng.randrange(63, 67), rng.randrange(200, 1100)
    calls = [(n, False, rng.random() < 0.4) for n in sizes] + [(rng.randrange(20, 70), True, False)]
    source = f"def f({', '.join(names)}):\n{body}"
    return Typed(source, tuple(fields), rng.random() < 0.6, rng.choice((1, 1, 2, -1)), tuple(calls))
