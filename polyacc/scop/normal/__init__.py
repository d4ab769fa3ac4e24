"""Passes that give the spellings of one job the same model, so that a mapping has only one of them to match."""

AS_SPELLED = "normal forms"
"""A variant that drops this key gets none of these passes, as a stored schedule may be older than they are."""
LATER_FORMS = "safe divisors and alternating sweeps"
"""The same for these two, which are younger than the others."""
