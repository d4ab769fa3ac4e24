"""A float64 matrix product written as three loops, beside NumPy's BLAS on as many threads.

python -m benchmarks.blas [SIDE]
"""

import argparse
import time
from collections.abc import Callable

import numba
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import polyacc

from .programs import gemm

_ROUNDS = 5
_REST_SECONDS = 0.3
"""Idle threads of either pool spin for a while, and would take cores from the other."""


def _seconds(call: Callable[[], object]) -> float:
    time.sleep(_REST_SECONDS)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", type=int, nargs="?", default=2000)
    side, threads = parser.parse_args().side, numba.config.NUMBA_NUM_THREADS
    A, B = np.random.default_rng(0).uniform(-1, 1, (2, side, side))
    ours, theirs = np.zeros((side, side)), np.zeros((side, side))
    product = polyacc.jit(gemm, target="cpu", strict=True)
    product(ours, A, B)
    np.testing.assert_allclose(ours, A @ B, atol=1e-9)

    with threadpool_limits(threads, "blas"):
        for pool in (pool for pool in threadpool_info() if pool["user_api"] == "blas"):
            print(
                f"{pool['internal_api']} {pool['version']}: {pool.get('architecture')}, {pool['num_threads']} threads"
            )
        calls = {"polyacc": lambda: product(ours, A, B), "BLAS": lambda: np.matmul(A, B, out=theirs)}
        rounds = [{name: _seconds(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    rates = {name: 2e-9 * side**3 / min(each[name] for each in rounds) for name in calls}
    print(", ".join(f"{name} {rate:.1f} GFLOP/s" for name, rate in rates.items()))
    print(f"ratio {rates['polyacc'] / rates['BLAS']:.2f} on {threads} threads")


if __name__ == "__main__":
    main()
