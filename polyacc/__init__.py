"""Run plain Python loop nests on a GPU: put `@polyacc.jit` on the function."""

import typing

from numba import prange

from . import versions
from .arrays import DeviceArray, empty, synchronize, to_device, zeros
from .distribution import DistributionError
from .errors import BugWarning, DeviceError, OffloadError, OffloadWarning, ScheduleError, TuningWarning
from .profiling import profile

if typing.TYPE_CHECKING or not versions.OBJECTION:
    from . import plugins
    from .distribution import distribute
    from .dropin import install
    from .jit import device_name, jit
    from .stages import load
    from .ufuncs import guvectorize, stencil, vectorize

    plugins.install()
else:
    from .untested import __getattr__ as __getattr__
    from .untested import device_name, guvectorize, install, jit, stencil, vectorize

njit = jit

__all__ = [
    "BugWarning",
    "DeviceArray",
    "DeviceError",
    "DistributionError",
    "OffloadError",
    "OffloadWarning",
    "ScheduleError",
    "TuningWarning",
    "device_name",
    "distribute",
    "empty",
    "guvectorize",
    "install",
    "jit",
    "load",
    "njit",
    "prange",
    "profile",
    "stencil",
    "synchronize",
    "to_device",
    "vectorize",
    "zeros",
]
