"""From numba's typed IR to regions, and to host code that calls them. Nothing else in `jit` uses numba's IR."""
