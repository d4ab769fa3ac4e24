"""Questions about a scheduled nest that the mappings of all targets ask."""
