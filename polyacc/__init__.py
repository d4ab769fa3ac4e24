"""Run plain Python loop nests on a GPU: put `@polyacc.jit` on the function."""

from .errors import BugWarning, DeviceError, OffloadError, OffloadWarning
from .jit import device_name, jit

__all__ = ["BugWarning", "DeviceError", "OffloadError", "OffloadWarning", "device_name", "jit"]
