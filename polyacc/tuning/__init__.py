"""The search for the settings that make a function fastest on given arguments."""

from ..jit.report.tuning import Trial, Tuning, Variant
from .searching import search
from .workbench import Workbench, chosen

__all__ = ["Trial", "Tuning", "Variant", "Workbench", "chosen", "search"]
