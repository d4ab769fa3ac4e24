"""`explain` and `timings`."""
