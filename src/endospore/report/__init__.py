"""A run's event log as figures and as one HTML page."""

from endospore.report.accounting import TimeAccount
from endospore.report.figures import Figures, summarize
from endospore.report.page import render
from endospore.report.run_log import read_run_log

__all__ = ["Figures", "TimeAccount", "read_run_log", "render", "summarize"]
