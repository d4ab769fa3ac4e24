"""Make a compiled signature ready to be called."""

from .executor import Executor
from .in_place import InPlaceExecutor
from .specialization import Specialization
from .stats import CallStats


def activate(compiled: Specialization) -> None:
    ledger = CallStats(compiled)
    (InPlaceExecutor if compiled.options.in_place else Executor)(compiled, ledger).install()
    compiled.state.ledgers.append(ledger)
