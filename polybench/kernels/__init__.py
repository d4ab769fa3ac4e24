"""The kernels and their inputs, one module for each of PolyBench's categories.

A kernel keeps the loops, the names and the order of floating-point operations of the C original, so it
gives the same bits. Nothing here is rearranged to suit a compiler: that would defeat the benchmark.
"""
