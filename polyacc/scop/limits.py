"""The stated limits of the compiler. Past one, a loop runs as numba's own."""

NEST_DEPTH = 16
STORES_PER_NEST = 2000
STATEMENTS_PER_NEST = 128

# Sizes and integer arguments that subscripts or bounds depend on. Together with the
# magnitudes that `affine` tracks, this keeps index arithmetic from wrapping.
PARAMETER_MAGNITUDE = 2**40
