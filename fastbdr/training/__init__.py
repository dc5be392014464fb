"""BDR inside a training loop."""

from fastbdr.training.bdr import BDR
from fastbdr.training.history import StepSummary
from fastbdr.training.plateau import Plateau
from fastbdr.training.schedule import PacedSchedule
from fastbdr.training.suspects import Suspect

__all__ = ["BDR", "PacedSchedule", "Plateau", "StepSummary", "Suspect"]
