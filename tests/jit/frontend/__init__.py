"""From numba's IR to regions."""
