"""`cache=True`: compiled functions on disk.

`fingerprint` digests what a compilation depends on, and `host_code` stores a signature's host code and its outline.
Each region stores its own binaries as they are built. `jit/store` keeps the files.
"""
