"""One stage at a time."""
