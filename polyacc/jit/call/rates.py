"""The constants of the cost model: round figures that only have to tell the places apart.

The GPU's costs for a call, a run, a diagonal and the bus were fitted on an H100. Its others are estimates.
"""

from ...cpu.tasks import WORTH_THREADS
from ...scop.work import Prices
from .generators import MIXED

# Seconds in numba's loops.
ACCESS, ARITHMETIC = 0.2e-9, Prices(plain=0.2e-9, division=2e-9, function=10e-9)
MIXING = 0.2e-9
"""For an `xor` and the arithmetic around it. Integers count only so, as the work of a hash or a generator."""
HOST_BYTE = 1 / 20e9
VECTOR_GAIN, CACHED_BYTES = 6, 2 << 20
"""Loops that numba vectorises are so much faster if they touch no more. Stencils gave 8 to 9 with AVX-512."""

BLAS_BYTE, LEAST_BLAS, BLAS_LEAD = 0.009e-9, 1 << 18, 1.5
"""For each byte of an element, a multiply-add in a product of two matrices takes this long on one thread of BLAS.

A call with fewer than so many gets no threads there. Our own products take up to half as long again.
"""

CPU_START, CPU_GAIN = 46e-6, 2
"""Short loops gain nothing. In long ones, each thread is this much faster than numba, through tiles and vectors."""
WAKING, JOINING = 2e-6, 0.5e-6
"""For each thread: to wake it for a run, and for it to claim a task of a launch and report back. Both are estimates."""
LEAST_SHARED = WORTH_THREADS * ACCESS
"""A launch that would take numba's loops less long is one task. Above that, a task has a quarter of it at least."""
TILE_WIDTH = 512
"""The points on a diagonal of a wavefront that give one more of its tiles to the threads."""
SCALAR_GAIN = 0.8
"""The same where there are no vectors, and there may be bounds to check."""
SPAN_GAIN = 0.3
"""The same where numba's loops have vectors and ours have none. Measured for overlap-add, at 0.35 with AVX2."""
FEW_CHAINS = 8
"""Fewer recurrences than a vector has lanes run as scalar code."""
WIDE_ROW, NARROW_GAIN = 32, 0.6
"""Narrower rows that the data scatters are one task. Measured with AVX-512: 0.6 to 0.85 up to 16 columns, 1.2 at 40."""
UNDO_BYTE = 1 / 5e9
"""A copy into new memory."""
FORK, EVEN_SHARE = 3e-6, 0.85
"""For numba's threads to begin and end a loop, and what each further one is worth: its share is fixed in advance."""
STREAMING_THREADS = 4
"""They take all the bandwidth of memory."""

GPU_RUN, GPU_LAUNCH, GPU_STEP = 30e-6, 3e-6, 20e-9
"""For a run of a region, for a launch, and for each iteration of a loop that a thread has to run in order."""
GPU_WAIT = 150e-6
"""For a run whose results host code asks for."""
DIAGONAL, LIGHT_DIAGONAL = 2e-6, 0.3e-6
"""For a step of a wavefront, and of one through a plane whose points have no loop."""
TABLE, ARRAY = 300e-6, 85e-6
"""Python's time for a call that copies arrays, and for each of them."""
GPU_THREAD = 10
"""An iteration in one thread of a GPU takes this many times as long as in numba's loops, and `GPU_STEP` at least."""
TEAM = 32
"""The threads that share a ragged row, at least."""
GPU_GAIN = 4
"""Of one multiprocessor over numba's loops."""
BUS_BYTE = 1 / 12e9
LIST_ROW, LIST_START, PACKED_ROWS, LIST_BYTE = 60e-9, 2000, 8, 1 / 1e9
"""Python's time for each array of a list, and for how many more it begins. To pack them takes some times as long."""
DRAWS = {"unit": (3.5e-9, 2.5e-9), "normal": (12e-9, 10e-9), "integer": (5e-9, 4e-9), MIXED: (8e-9, 12e-9)}
"""Seconds for a random number of each kind: in numba's loops, and on one thread of the CPU target."""
LENDING, GPU_STREAMS = 150e-6, 200e-6
"""Python's time for a generator, and what a GPU takes to split one and to run a stream."""
REPEATS = 20
"""How often a region in one of numba's loops is taken to run."""
IDIOM_LAUNCHES = 4
