"""How much of the processor a call may use."""

import numba
from numba.np.ufunc import parallel


def thread_count() -> int:
    """`numba.get_num_threads` would start numba's own pool, which nothing has asked for."""
    return int(numba.get_num_threads() if parallel._is_initialized else numba.config.NUMBA_NUM_THREADS)
