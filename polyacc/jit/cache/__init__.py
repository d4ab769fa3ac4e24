"""`cache=True`: compiled functions on disk.

`key` says what a compilation depends on, `host_code` stores a signature's host code and its outline, each region
stores its own binaries as they are built, and `folder` keeps the files.
"""
