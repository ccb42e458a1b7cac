"""How a job meets faults."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from endospore.diagnostics.sdc.findings import SdcConfig
from endospore.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RecoveryConfig:
    """How a `Job` meets faults. The defaults suit most runs.

    Attributes:
        hang_timeout_s: How long others wait for a rank. By default ten times the slowest recent step, and
            30 s at least. `endospore run --hang-timeout` overrides it.
        timeout_s: The deadline of every other wait: set-up, a collective, a save, work between steps.
        snapshot_every: Steps between snapshots in host memory. By default they take at most 2.5% of
            the time, or 0.5% where every rank has a replica.
        on_bad_step: What to do when a step goes bad twice in a row: "skip" its batches, "rollback" to
            a snapshot or checkpoint (and skip if it goes bad yet again), or "abort".
        max_retries: How often one step may be discarded, or one rank die in it, before the job gives up.
        spike_factor: A reported `loss` or `grad_norm` this many times its recent median makes a step
            bad. By default only NaN and infinity do.
        sdc: Look for silent data corruption, and repair it. Off by default.
        doctor_s: For how long a rank tests its hardware after a device error or a corruption, or None.
        seek: What to do when a shortcut to a place in the data gives another batch than before. "exact"
            reads the epoch again up to there, and "fast" goes on and says so. "restart" is "exact", but
            begins the epoch again if a resume finds a dataset of another length, which otherwise stops it.
    """

    hang_timeout_s: float | None = None
    timeout_s: float = 1800.0
    snapshot_every: int | None = None
    on_bad_step: Literal["skip", "rollback", "abort"] = "skip"
    max_retries: int = 16
    spike_factor: float | None = None
    sdc: SdcConfig | None = None
    doctor_s: float | None = 0.25
    seek: Literal["exact", "fast", "restart"] = "exact"

    def __post_init__(self) -> None:
        for name in ("hang_timeout_s", "timeout_s", "spike_factor", "doctor_s"):
            value, floor = getattr(self, name), 1 if name == "spike_factor" else 0
            if value is not None and not (isinstance(value, int | float) and value > floor):
                raise UsageError(f"{name} must be a number above {floor}, not {value!r}.")
        if not isinstance(self.sdc, SdcConfig | None):
            raise UsageError(f"sdc must be an endospore.diagnostics.SdcConfig, not {self.sdc!r}.")
        require_count("snapshot_every", self.snapshot_every, least=1)
        require_count("max_retries", self.max_retries, least=0)
        if self.on_bad_step not in ("skip", "rollback", "abort"):
            raise UsageError(f"on_bad_step must be 'skip', 'rollback' or 'abort', not {self.on_bad_step!r}.")
        if self.seek not in ("exact", "fast", "restart"):
            raise UsageError(f"seek must be 'exact', 'fast' or 'restart', not {self.seek!r}.")


def require_count(name: str, value: int | None, *, least: int) -> None:
    """Refuse a setting that is neither None nor a whole number of at least `least`."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


_ALWAYS_ON = ("TTP", "UCE", "HCCE", "ARF", "TSP")
_TFT_KEYS = (*_ALWAYS_ON, "RSC", "TRE", "TRE_SNAPSHOT_STEPS")


def apply_ms_enable_tft(config: RecoveryConfig, text: str, *, supervised: bool) -> RecoveryConfig:
    """Fold MindSpore's `MS_ENABLE_TFT`, such as `{TTP:1,ARF:1,TRE:2}`, into a config."""
    features = _parse_tft(text)
    for key, value in features.items():
        if key in (*_ALWAYS_ON, "RSC") and value != 1:
            raise UsageError(f"MS_ENABLE_TFT: {key} is always on, so it can only be 1, not {value}.")
        if key in ("ARF", "RSC") and not supervised:
            raise UsageError(
                f"MS_ENABLE_TFT: {key} needs the launcher. Start the script with `endospore run`."
            )
    if features.get("TRE", 0) > 2:
        raise UsageError(f"MS_ENABLE_TFT: TRE is 0, 1 or 2, not {features['TRE']}.")
    if "TRE_SNAPSHOT_STEPS" in features:
        if features.get("TRE") != 2:
            raise UsageError("MS_ENABLE_TFT: TRE_SNAPSHOT_STEPS goes with TRE:2.")
        config = replace(config, snapshot_every=features["TRE_SNAPSHOT_STEPS"])
    if "TRE" in features:
        config = replace(config, on_bad_step="rollback" if features["TRE"] else "abort")
    return config


def _parse_tft(text: str) -> dict[str, int]:
    text = text.strip()
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1]
    features: dict[str, int] = {}
    for item in text.split(",") if text.strip() else ():
        match = re.fullmatch(r"\s*(\w+)\s*:\s*([0-9]{1,9})\s*", item)
        if not match or match[1] not in _TFT_KEYS:
            raise UsageError(f"MS_ENABLE_TFT: {item.strip()!r} is not KEY:NUMBER with a key of {_TFT_KEYS}.")
        if match[1] in features:
            raise UsageError(f"MS_ENABLE_TFT names {match[1]} twice.")
        features[match[1]] = int(match[2])
    return features
