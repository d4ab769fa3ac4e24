"""Contractions on a GPU: tiles in shared memory and registers, on the SIMT or the tensor cores."""
