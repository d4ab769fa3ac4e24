"""What a type checker is to make of a user's code. mypy reads this file, and nothing runs it."""

from typing import assert_type

import polyacc


@polyacc.jit
def bare(n: int, scale: float = 1.0) -> float:
    return n * scale


@polyacc.jit("f8(i8)", target="cpu", fastmath={"contract"}, parallel=True)
def called(n: int) -> float:
    return n


assert_type(bare(1, scale=2.0), float)
assert_type(called(1), float)
assert_type(called.py_func(1), float)
assert_type(bare.stats.calls["cpu"], int)
assert_type(bare.explain(1).flops, int | None)
assert_type(bare.with_schedule(bare.schedule(1))(1), float)
assert_type(polyacc.jit(called.py_func, exact=True)(1), float)
bare("1")  # type: ignore[arg-type]
called.explain()  # type: ignore[call-arg]
called.explian(1)  # type: ignore[attr-defined]
polyacc.jit(exakt=True)  # type: ignore[call-overload]
