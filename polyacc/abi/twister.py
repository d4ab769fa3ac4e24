"""The constants of MT19937, and how kernels split its sequence of words into streams."""

STATE, MIDDLE = 624, 397
"""The recurrence is `x[k + STATE] = x[k + MIDDLE] ^ twist(x[k], x[k + 1])`."""
TWIST = 0x9908B0DF
DEGREE = 19937

JUMP, JUMPS = 262_412, 128
"""A stream begins at a multiple of so many words, and there is a polynomial for each of the first so many multiples.

On a modelled H100, a jump takes 1.4 µs of the whole card, and a stream of this length 100 µs of one multiprocessor.
"""
