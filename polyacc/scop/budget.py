"""A limit on the work that isl may do."""

from collections.abc import Iterator
from contextlib import contextmanager

import islpy as isl


class TooIntricate(Exception):
    pass


@contextmanager
def operation_limit(operations: int) -> Iterator[None]:
    context = isl.DEFAULT_CONTEXT
    context.reset_operations()
    context.set_max_operations(operations)
    try:
        yield
    except isl.Error as error:
        try:
            isl.Set("{ [i] : i > 0 }")  # isl's messages do not always say so, but past the limit all fails
        except isl.Error:
            raise TooIntricate from error
        raise
    finally:
        context.set_max_operations(0)
        context.reset_operations()
