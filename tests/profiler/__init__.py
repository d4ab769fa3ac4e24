"""`polyacc profile`."""
