"""Running a user's script clean and under faults, and comparing the states that come of it."""

from endospore.drill.series import Drill
from endospore.drill.trial_plan import FAULTS, DrillConfig, FaultName
from endospore.drill.verdicts import Divergence, TrialVerdict, Unrepeatable

__all__ = ["FAULTS", "Divergence", "Drill", "DrillConfig", "FaultName", "TrialVerdict", "Unrepeatable"]
