"""The model: what is recognised in a loop nest, and the limits on it."""
