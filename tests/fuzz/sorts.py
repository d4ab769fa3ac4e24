"""Programs that sort or select, and programs with cursors."""

from .program import Array, Call, Program

_DTYPES = ("float64", "float64", "float32", "int64", "int32", "uint8")
_TILES = (255, 257, 2047, 2048, 2049, 4500)
"""Lengths around the edges of a GPU's tiles."""
_ROWS = (1, 2, 15, 16, 17, 112, 113, 200, 201, 530)
"""Lengths around those where the algorithm changes."""
_SCALARS = ("n", "m", "p", "d", "q", "alpha")


def _program(lines, arrays, calls, exact):
    source = f"def f({', '.join([*_SCALARS, *(array.name for array in arrays)])}):\n"
    return Program(source + "".join(f"    {line}\n" for line in lines), _SCALARS, tuple(arrays), tuple(calls), exact)


def _call(rng, n, m=1, p=1, **options):
    return Call({"n": n, "m": m, "p": p}, rng.randrange(10**6), **options)


def _number(rng, x):
    """A number from the vector `x`, which has four elements or more."""
    nan, kind = rng.choice(("", "nan")), rng.choice(("", ", kind='mergesort'"))
    return rng.choice(
        (
            f"np.{nan}median({x})",
            f"np.{nan}percentile({x}, {rng.choice((0, 10, 50, 100, 'd * 33.3'))})",
            f"np.{nan}quantile({x}, (0.25, 0.8))[d % 2]",
            f"np.sort({x})[q % 4 - 2]",
            f"np.sort({x})[:3][d % 3]",
            f"np.partition({x}, d)[d]",
            f"np.argsort({x}{kind})[{rng.choice((': d + 1', '1:4', '-3:'))}][-1]",
            f"len(np.unique({x}))",
        )
    )


def _vector(rng, x):
    kinds = "np.sort({})", "np.argsort({})", "np.argsort({}, kind='mergesort')"
    return rng.choice(kinds).format(x)


def sorts(rng, exact):
    dtype, layout = rng.choice(_DTYPES), rng.choice("CCA")
    if rng.random() < 0.3:
        x = rng.choice(("a", "a", "a * 2 + 1", "a[a != 2]"))
        lines = rng.choice(
            ([f"return {_vector(rng, x)}"], [f"return np.unique({x})"], [f"return {_number(rng, 'a')}"], ["a.sort()"])
        )
        calls = [_call(rng, 0), *(_call(rng, rng.choice(_TILES), special=special) for special in (False, False, True))]
        return _program(
            lines, [Array("a", dtype, ("n",), 4, layout)], [*calls, _call(rng, 150_001, threaded=True)], exact
        )
    x, window = (
        rng.choice(("a[i]", "a[i]", "np.abs(a[i] - 1)")),
        rng.choice(("a[i : i + 3, j : j + 3]", "a[i : i + d + 1, j : j + 5]")),
    )
    part = rng.choice(("a[i, :4]", "a[i, : 4 + i % 3]", "a[i, : 4 + (a[i, 0] > 0) * m]"))
    body = rng.choice(
        (
            [f"out[i] = {_vector(rng, x)}"],
            [f"out[i] = np.{rng.choice(('', 'arg'))}partition({x}, q % 4)"],
            [f"out[i, 0] = {_number(rng, x)}"],
            [f"out[i, 0] = {_number(rng, part)}"],
            [rng.choice(("a[i].sort()", "a[i, 1:].sort()", "a[i, :4].sort()"))],
            ["for j in range(min(m, 20)):", f"    out[i, j] = np.{rng.choice(('', 'nan'))}median({window})"],
        )
    )
    arrays = Array("a", dtype, ("n", "m"), 4, layout), Array("out", "float64", ("n", "m"), 4)
    calls = [
        _call(rng, rng.choice((1, 3, 35)), max(rng.choice(_ROWS) - 4, 0), special=each) for each in (False, False, True)
    ]
    calls += _call(rng, 0, 3), _call(rng, 3000, 20, threaded=True)
    return _program(["for i in range(n):", *(f"    {line}" for line in body)], arrays, calls, exact)


def ranks(rng, exact):
    keys = rng.choice(("p", "p", "7"))
    key = rng.choice(("K[i]", "K[i]", "K[n - 1 - i]")) if keys == "p" else "(K[i] + i) % 7"
    condition = rng.choice(("True", "True", "a[i] > 0", "not np.isnan(a[i])", "i % 3 != 1", "q > 0"))
    other = f"abs(K[i] + 1) % {keys}"
    moves = [key, other] if rng.random() < 0.2 else [key]
    loop = f"for i in range({rng.choice(('n', 'n', 'd, n', 'n - 1, -1, -1'))}):"
    counting = [f"count = np.zeros({keys}, np.{rng.choice(('int64', 'int32'))})", loop, f"    if {condition}:"]
    counting += [f"        count[{each}] += 1" for each in moves]
    first, size = "np.cumsum(count) - count", "2 * n + 1"
    start, shape, spelling = rng.choice(
        (
            (first, size, ["out[cursor[{k}]] = {v}", "cursor[{k}] += 1"]),
            (first, size, ["slot = cursor[{k}]", "cursor[{k}] = slot + 1", "out[slot] = {v}", "b[i] = slot"]),
            (first, f"({size}, 2)", ["for j in range(2):", "    out[cursor[{k}], j] = {v} + j", "cursor[{k}] += 1"]),
            (f"({first}) // 2", size, ["out[cursor[{k}]] = {v}", "cursor[{k}] += 1"]),
            ("count.sum() - np.cumsum(count)", size, ["out[cursor[{k}]] = {v}", "cursor[{k}] += 1"]),
            ("np.cumsum(count)", size, ["cursor[{k}] -= 1", "out[cursor[{k}]] = {v}"]),
            ("count * 0", size, ["out[first[{k}] + cursor[{k}]] = {v}", "cursor[{k}] += 1"]),
            ("count * 0", "1", ["b[i] = cursor[{k}]", "cursor[{k}] += 2"]),
            (
                "count % 7",
                f"({keys}, 5)",
                ["if cursor[{k}] < 5:", "    out[{k}, cursor[{k}]] = {v}", "    cursor[{k}] += 1"],
            ),
        )
    )
    lines = [
        *counting,
        f"first, cursor, out = {first}, ({start}).astype(count.dtype), np.zeros({shape})",
        loop,
        f"    if {condition}:",
    ]
    lines += (f"        {line.format(k=each, v=rng.choice(('i', 'a[i]')))}" for each in moves for line in spelling)
    arrays = (
        Array("K", rng.choice(("int64", "int32")), ("n",), indexes="p"),
        Array("a", "float64", ("n",)),
        Array("b", "int64", ("n",)),
    )
    calls = [
        _call(rng, rng.choice(_TILES), p=rng.choice((1, 5, 256, 257, 70_000)), special=each)
        for each in (False, False, True)
    ]
    calls += _call(rng, 0), _call(rng, 1), _call(rng, 150_001, p=rng.choice((3, 900)), threaded=True)
    return _program([*lines, "return cursor, out"], arrays, calls, exact)
