"""Tools that find faulty hardware, silent corruption, deadlocks and memory overruns. They only report.

Each name is imported when it is first used, so reading records loads no torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from endospore.exports import lazy_exports

if TYPE_CHECKING:
    from endospore.diagnostics.doctor.health import Check, Health
    from endospore.diagnostics.doctor.stress import stress_detect
    from endospore.diagnostics.dryrun.dryrun_report import DryRunReport, Traffic
    from endospore.diagnostics.dryrun.runner import dry_run
    from endospore.diagnostics.dryrun.switch import is_dry_run, mock
    from endospore.diagnostics.norms import GradientNorms, LocalNorms
    from endospore.diagnostics.order.find_logs import check_order
    from endospore.diagnostics.order.order_report import OrderFinding, OrderReport
    from endospore.diagnostics.order.recorder import Recording, record_collectives
    from endospore.diagnostics.sdc.detector import Detector, sdc_detect
    from endospore.diagnostics.sdc.findings import Corruption, SdcConfig, Verdict
    from endospore.diagnostics.sdc.replay import replay

__all__ = [
    "Check",
    "Corruption",
    "Detector",
    "DryRunReport",
    "GradientNorms",
    "Health",
    "LocalNorms",
    "OrderFinding",
    "OrderReport",
    "Recording",
    "SdcConfig",
    "Traffic",
    "Verdict",
    "check_order",
    "dry_run",
    "is_dry_run",
    "mock",
    "record_collectives",
    "replay",
    "sdc_detect",
    "stress_detect",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "doctor.health": ["Check", "Health"],
        "doctor.stress": ["stress_detect"],
        "dryrun.dryrun_report": ["DryRunReport", "Traffic"],
        "dryrun.runner": ["dry_run"],
        "dryrun.switch": ["is_dry_run", "mock"],
        "norms": ["GradientNorms", "LocalNorms"],
        "order.find_logs": ["check_order"],
        "order.order_report": ["OrderFinding", "OrderReport"],
        "order.recorder": ["Recording", "record_collectives"],
        "sdc.detector": ["Detector", "sdc_detect"],
        "sdc.findings": ["Corruption", "SdcConfig", "Verdict"],
        "sdc.replay": ["replay"],
    },
)
