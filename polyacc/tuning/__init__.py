"""The search for the settings that make a function fastest on given arguments."""

from .results import Trial, Tuning
from .searching import search
from .variants import Variant
from .workbench import Workbench, chosen

__all__ = ["Trial", "Tuning", "Variant", "Workbench", "chosen", "search"]
