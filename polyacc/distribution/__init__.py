"""A loop function as a Dask graph. Only a call of `distribute` imports Dask.

    arguments             the function, typed for this call                                  TypedCall
    program               its model as one region, for these sizes and numbers               Program
    splitting, nests      time loops around nests whose loops can be cut                     Node
    trace                 the time loops unrolled, and each name resolved to an array        Step
    grids                 chunks for the arrays that came without any                        Grid
    phases, tiles         the steps that share tasks, and the part of each step for a task   Phase
    graph, stored         the tasks, and the pieces of chunks that each needs

`tasks`, `running` and `kernels` are what a worker does.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .errors import DistributionError

__all__ = ["DistributionError", "distribute"]


def distribute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """What `function(*args, **kwargs)` would do, as lazy Dask arrays. Nothing is computed, and no argument changes.

    The arguments are Dask arrays, NumPy arrays and numbers. The result has the new contents of each array that the
    function writes, under its parameter's name, and under "return" what the function returns, if anything.

    Raises `DistributionError` if a loop cannot be split among the chunks.
    """
    if not find_spec("dask"):
        advice = "Install the extra polyacc[dask], or run: pip install 'dask[array,distributed]'"
        raise ImportError(f"polyacc.distribute needs Dask. {advice}", name="dask")
    from .results import lazy_results

    return lazy_results(function, args, kwargs)
