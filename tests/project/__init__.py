"""The docs, the examples and the supported versions."""
