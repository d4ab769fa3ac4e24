"""Why a call cannot be distributed."""


class DistributionError(ValueError):
    """`distribute` cannot split a function among the chunks of its arguments. Nothing has been computed."""
