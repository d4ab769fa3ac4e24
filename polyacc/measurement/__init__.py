"""Verifying and timing calls, for tuning, the profiler and PolyBench."""
