"""Programs that draw random numbers in a `range`. Each seeds both generators, and returns their next numbers too."""

from .program import Array, Call, Program

_UNITS = ("np.random.random()", "np.random.rand()", "np.random.uniform(alpha, 7)", "random.random()")
_INTEGERS = ("np.random.randint(m + 1)", "np.random.randint(q, q + m + 1)", "random.randrange(0, 20, 3)")
_EXPONENTIALS = ("np.random.exponential(2.0)", "random.expovariate(1.5)")
_NORMALS = ("np.random.normal(alpha, 2)", "np.random.randn()", "np.random.lognormal()", "random.gauss(0, 1)")
_LENGTHS = (1, 2, 155, 156, 311, 312, 313, 623, 624, 625, 1793)
"""Around the ends of the generator's blocks."""


def _statement(rng, kind):
    x, y = rng.choice(kind), rng.choice(kind)
    return rng.choice(
        (
            [f"a[i] = {x}"],
            [f"v = {x}", f"a[i] += v * v - {y}"],
            [f"hits += {x} < {y}"],
            [f"if {x} > 0.5: a[i] = i"],
            [f"if q > 0: a[i] = {x}"],
            [f"if a[i] > 0: a[i] = {x}"],
            [f"hits += int(3 * {x})", "K[i] = hits"],
            [f"K[int(abs({x}) * 9) % n] += 1"],
            [f"K[i] = 7 // int({x} * 300)"],
            [f"for j in range({rng.choice(('m', 'd, m', 'm - 1, -1, -2', 'min(i, m)'))}): b[i, j] = {x}"],
            [f"for j in range(m): a[i] = max(a[i], {x})"],
            [f"while {x} > 0.6 and K[i] < 5: K[i] += 1"],
        )
    )


def draws(rng, library):
    """With `library`, it may use samplers that call `log`."""
    kinds = [_UNITS + _EXPONENTIALS * library, _INTEGERS, *[_NORMALS] * library]
    lines = ["np.random.seed(q + 3); random.seed(d)", "hits = 0"]
    for _ in range(rng.choice((1, 1, 2))):
        lines.append(rng.choice(("pass", *(rng.choice(each) for each in kinds))))
        if rng.random() < 0.2:
            sized = [
                "a[:] += np.random.random(len(a))",
                "b[:] = np.random.rand(*b.shape)",
                "a[:] = np.random.choice(K, n)",
            ]
            lines.append(rng.choice([*sized, *["b[:] = np.random.normal(1, 2, (n, m))"] * library]))
            continue
        is_seeded, kind = rng.random() < 0.25, rng.choice(kinds)
        body = ["np.random.seed(K[i] + i); random.seed(i)"] * is_seeded
        for _ in range(rng.choice((1, 1, 2, 3))):
            body += _statement(rng, rng.choice(kinds) if is_seeded or rng.random() < 0.3 else kind)
        lines += [f"for i in range({rng.choice(('n', 'n', 'd, n', 'n - 1, -1, -1'))}):", *(f"    {x}" for x in body)]
    lines.append("return hits, np.random.normal(), np.random.random(), random.gauss(0, 1), random.random()")
    source = "def f(n, m, d, q, alpha, a, b, K):\n" + "".join(f"    {line}\n" for line in lines)

    def call(length, **options):
        return Call({"n": length, "m": rng.choice((0, 1, 3, 4)), "p": 1}, rng.randrange(10**6), **options)

    calls = call(0), *(call(rng.choice(_LENGTHS)) for _ in range(4)), call(150_001, threaded=True)
    arrays = Array("a", "float64", ("n",)), Array("b", "float32", ("n", "m")), Array("K", "int64", ("n",))
    return Program(source, ("n", "m", "d", "q", "alpha"), arrays, calls, exact=True)
