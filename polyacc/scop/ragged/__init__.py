"""Loops whose bounds are not affine: their lengths, their bounds checks, and the rows that they write."""
