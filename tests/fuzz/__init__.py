"""A differential fuzzer: random loop programs, run by polyacc and by numba. See docs/internals/testing.md."""
