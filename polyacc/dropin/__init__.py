"""Try polyacc on a program without editing it: `polyacc.install()` and `polyacc exec`."""

from .decorators import install

__all__ = ["install"]
