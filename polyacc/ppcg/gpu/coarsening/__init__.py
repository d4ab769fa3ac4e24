"""Thread coarsening: several points for each thread, for filters and searches over all pairs."""
