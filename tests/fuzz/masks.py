"""Programs that read and assign through masks, and that append to lists."""

from .program import Array, Call, Program

_LENGTHS = (1, 2, 255, 257, 1791, 1792, 1793, 3585)
"""Around the edges of a GPU's tiles."""


def _condition(rng, x, k):
    """For numbers or arrays. Some hold everywhere or nowhere, as `alpha` and `q` have it."""
    return rng.choice((f"{x} > 0", f"{x} >= alpha * 2", f"np.isnan({x})", f"{k} == 2", f"{k} < q * 9", f"{k} != 0"))


def _program(rng, exact, lines):
    def array(name, dtypes, axes):
        return Array(name, rng.choice(dtypes), axes, layout=rng.choice("CCA"))

    floats, integers = ("float64", "float64", "float32"), ("int64", "int32", "uint8")
    arrays = [array(name, floats, ("n",)) for name in ("x", "y")]
    arrays += [array("K", integers, ("n",)), array("a", floats, ("n", "m")), array("L", integers, ("n", "m"))]

    def call(length, **options):
        return Call({"n": length, "m": rng.choice((1, 3, 9)), "p": 1}, rng.randrange(10**6), **options)

    calls = call(0), call(7), *(call(rng.choice(_LENGTHS), special=special) for special in (False, False, True))
    source = "def f(n, m, q, alpha, x, y, K, a, L):\n" + "".join(f"    {line}\n" for line in lines)
    return Program(source, ("n", "m", "q", "alpha"), tuple(arrays), (*calls, call(70_001, threaded=True)), exact)


def _of_vectors(rng, exact, x, y, k, mask):
    """A vector whose length the data decides, and a number that comes of one."""
    vectors = [f"{x}[{mask}]", f"{k}[{mask}]", f"({x}[{mask}] * {y}[{mask}])", f"np.extract({mask}, {y})"]
    vectors += [f"np.nonzero({mask})[0]", f"np.flatnonzero({k})", f"{y}[np.where({mask})[0]]", f"({x} + 1)[{mask}]"]
    vector = rng.choice(vectors)
    vector = rng.choice((vector, vector, f"np.diff({vector})", f"np.cumsum({vector})", f"{vector}[::-1].copy()"))
    numbers = [f"{vector}.sum()", f"len({vector})", f"{vector}.max()", f"{vector}.argmin()", f"({vector} > 1).any()"]
    return vector, rng.choice(numbers + [f"{vector}.mean()", f"np.nanprod({vector})"] * exact)


def masks(rng, exact):
    if rng.random() < 0.3:
        mask = rng.choice(("keep", f"({_condition(rng, 'a[i]', 'L[i]')})"))
        vector, number = _of_vectors(rng, exact, "a[i]", "a[i]", "L[i]", mask)
        body = rng.choice(
            (
                [f"y[i] = {number}"],
                [f"v = {vector}", "for e in v: y[i] = e - y[i]"],
                [f"v = {vector}", "if len(v): y[i] = v[-1]"],
                [f"a[i][{mask}] = x[i]", f"y[i] = {number}"],
            )
        )
        body.insert(0, f"keep = {_condition(rng, 'a[i]', 'L[i]')}")
        return _program(rng, exact, ["for i in range(n):", *(f"    {line}" for line in body)])
    lines, results = [f"keep = {_condition(rng, 'x', 'K')}"], []
    for _ in range(rng.choice((1, 1, 2))):
        mask, plane = rng.choice(("keep", f"({_condition(rng, 'y', 'K')})")), f"({_condition(rng, 'a', 'L')})"
        matrices = [f"a[{mask}]", f"L[{mask}, 1:]", "a[:, L.sum(axis=0) > 0]", f"np.argwhere({plane})"]
        matrices += [f"np.nonzero({plane})[1]", f"np.flatnonzero({plane})", "np.repeat(x, np.abs(K))", "np.cumsum(L)"]
        statements = [f"x[{mask}] = alpha", f"y[{mask}] += x[{mask}]", f"x[{mask}] = y[{mask}] - 1", f"a[{mask}] = q"]
        statements += [f"x[{mask}] = y[: {mask}.sum()]", f"K[{mask}] = K[{mask}][::-1]"]
        lines += [rng.choice(statements)] * (rng.random() < 0.4)
        value = rng.choice((*_of_vectors(rng, exact, "x", "y", "K", mask), rng.choice(matrices)))
        if rng.random() < 0.4:
            lines.append(f"{(name := f'v{len(lines)}')} = {value}")
            value = name
        results.append(value)
    return _program(rng, exact, [*lines, f"return {', '.join(results)}, n"])


def lists(rng, exact):
    is_nest = rng.random() < 0.5
    x, k = ("a[i, j]", "L[i, j]") if is_nest else ("x[i]", "K[i]")
    loops = [f"for i in range({rng.choice(('n', 'n', 'n - 1, -1, -1'))})"]
    loops += [f"for j in range({rng.choice(('m', 'min(i, m)', 'min(K[i], m)'))})"] * is_nest
    item = rng.choice((x, f"{k} + i", f"(i, {k} + 1)", f"(i, {x})", f"{x} > 1"))
    result = rng.choice(("found", "np.array(found)", "np.array(found)", "len(found)"))
    condition, other = _condition(rng, x, k), _condition(rng, x, k)
    if rng.random() < 0.2:
        return _program(rng, exact, [f"found = [{item} {' '.join(loops)} if {condition}]", f"return {result}, n"])
    is_sure = "(i," not in item and rng.random() < 0.3  # with tuples, numba may fail to compile that
    body = [
        f"found.append({item})" if is_sure else f"if {condition}: found.append({item})",
        *[f"if {other}: found.append({item})"] * (rng.random() < 0.3),
        *[rng.choice(("y[i] = len(found)", f"y[i] = {x}", f"y[i] = 1 // ({k} - q * 2)"))] * (rng.random() < 0.4),
    ]
    nest = [*("    " * depth + f"{loop}:" for depth, loop in enumerate(loops))]
    nest += ("    " * len(loops) + line for line in body)
    if is_nest and "(i," not in item and rng.random() < 0.3:
        use = rng.choice(("found[-1]", "max(found)", "np.array(found)[0]"))
        return _program(rng, exact, [nest[0], "    found = []", *nest[1:], f"    if len(found): x[i] = {use}"])
    return _program(rng, exact, ["found = []", *nest, f"return {result}, n"])
