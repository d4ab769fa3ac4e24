"""How much of the processor a call may use."""

from functools import partial

import numba
from numba.np.ufunc import parallel

find_numbas_counter = partial(vars(parallel).get, "_get_num_threads")
"""Gives the C function behind `numba.get_num_threads`, once numba's pool has started."""


def thread_count() -> int:
    """`numba.get_num_threads` would start numba's own pool, which nothing has asked for."""
    return int(numba.get_num_threads() if parallel._is_initialized else numba.config.NUMBA_NUM_THREADS)
