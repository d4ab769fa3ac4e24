"""The host as a target: tiles, vector loops and threads."""
