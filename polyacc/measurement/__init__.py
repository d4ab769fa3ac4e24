"""Verifying and timing calls, for tuning, the profiler, PolyBench and `polyacc exec`."""
