"""NumPy's functions as plain loops, which are lowered into a region like the user's own helpers.

Each gives numba's bits wherever a comparison decides. A `raise` here only hands the call back to numba's own function.
"""
