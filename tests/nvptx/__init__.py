"""The GPU's library."""
