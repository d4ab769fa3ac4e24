"""The decorator, and all use of numba's compiler."""

from ..versions import OBJECTION

if OBJECTION:
    raise ImportError(OBJECTION)

from . import pickling
from .decorator import device_name, jit

pickling.register()

__all__ = ["device_name", "jit"]
