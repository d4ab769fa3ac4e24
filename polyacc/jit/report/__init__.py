"""What `explain` and `timings` return. No call needs it."""
