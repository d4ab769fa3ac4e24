"""`polyacc.distribute`."""
