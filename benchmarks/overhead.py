"""What a call that does almost nothing costs, beside numba's.

python -m benchmarks.overhead
"""

import timeit
from functools import partial

import numba
import numpy as np

import polyacc

from .programs import total

_CALLS, _ROUNDS = 20_000, 15


def main() -> None:
    functions = {
        "numba": numba.njit(total),
        **{target: polyacc.jit(total, target=target) for target in ("auto", "cpu")},
    }
    calls = {name: partial(function, np.ones(4)) for name, function in functions.items()}
    rounds = [{name: timeit.timeit(call, number=_CALLS) for name, call in calls.items()} for _ in range(_ROUNDS)]
    best = {name: min(each[name] for each in rounds) / _CALLS for name in calls}
    for name, seconds in best.items():
        print(f"{name:<6}{seconds * 1e9:6.0f} ns  {seconds / best['numba']:.2f}")


if __name__ == "__main__":
    main()
