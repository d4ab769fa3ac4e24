"""`polyacc.tune`."""
