"""`cache=True`."""
