"""The exceptions and warnings that polyacc adds to numba's."""


class DeviceError(RuntimeError):
    """There is no usable GPU, or it failed at a point where the call could not go on without it."""


class OffloadError(RuntimeError):
    """Under `strict=True`, a call offloaded nothing. Its arguments are as they were."""


class ScheduleError(ValueError):
    """A step of a schedule could change the answer, or does not fit the loops or the target."""


class OffloadWarning(UserWarning):
    """A call ran on the CPU although the GPU was asked for. Its results are numba's."""


class TuningWarning(UserWarning):
    """A file of tuned choices cannot be read or written. The compiler's own choices are used instead."""


class BugWarning(RuntimeWarning):
    """polyacc failed on a loop through a fault of its own, and left it to numba. Please report it."""


def pass_on_interrupt(error: Exception) -> None:
    """Raise what is really Ctrl-C: numba wraps it in a `SystemError` if it comes during a call."""
    if isinstance(error.__cause__, KeyboardInterrupt):
        raise error.__cause__
