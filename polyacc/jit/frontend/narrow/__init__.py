"""Give the floats of 16 and 8 bits their meaning: all that is read of them is a float32.

Type inference first finds where they are used. The conversions are then written into numba's IR, which is typed again
as any other. So regions, host code and `parallel=True` all start from the same statements.

    x = a[i]        ->   t = a[i]; x = +t
    np.sum(a)       ->   np.sum(a.astype(np.float32))
    a += b          ->   a[...] = a.astype(np.float32) + b
    helper(a)       ->   a copy of the helper that is compiled with these passes
"""
