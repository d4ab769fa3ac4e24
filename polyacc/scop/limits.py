"""The stated limits of the compiler. Past one, a loop runs as numba's own."""

NEST_DEPTH = 16
STORES_PER_NEST = 2000
STATEMENTS_PER_NEST = 128

# Sizes and integer arguments that subscripts or bounds depend on. Together with the
# magnitudes that `affine` tracks, this keeps index arithmetic from wrapping.
PARAMETER_MAGNITUDE = 2**40

# Processor time in the compile worker, for one region.
SCHEDULING_SECONDS = 8.0
TRANSLATION_SECONDS = 60.0

# isl's own count of its work while a region is modelled, which happens outside the worker.
MODELLING_OPERATIONS = 40_000_000
# The same for the cost model, which past this goes by the sizes of the arrays alone.
COUNTING_OPERATIONS = 4_000_000
# The same for one step of a user's schedule.
STEP_OPERATIONS = 20_000_000

VARIANTS_PER_REGION = 12

# Temporaries may take this many bytes, plus this many times the size of the region's arrays.
TEMPORARY_BYTES = 64 << 20
DEVICE_TEMPORARY_BYTES = 256 << 20
TEMPORARY_FACTOR = 2
