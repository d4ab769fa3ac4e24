"""The 30 kernels of PolyBench/C 4.2.1, by Louis-Noël Pouchet and Tomofumi Yuki, as plain Python loops.

    gemm = polybench.KERNELS["gemm"]
    polyacc.jit(gemm.function)(*gemm.arguments("LARGE"))

`python -m polybench` verifies and times them. Only the names in `__all__` are public.
"""

from .benchmark import Benchmark
from .kernels import blas, datamining, linear_algebra, medley, solvers, stencils

__all__ = ["KERNELS", "Benchmark"]

KERNELS: dict[str, Benchmark] = {
    benchmark.name: benchmark
    for category in (datamining, blas, linear_algebra, solvers, medley, stencils)
    for benchmark in category.BENCHMARKS
}
