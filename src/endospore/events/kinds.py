"""Each kind of event in a run's log. docs/run-folder.md says what the fields mean.

A field has a default if a reader can do without it. Fields that a reader does not know are ignored.
"""

from __future__ import annotations

import re
import time
from typing import Annotated, Any, get_args

import msgspec

FORMAT_VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


def _tag(class_name: str) -> str:
    """The name in the log, which must never change: `NodeLostEvent` is `node-lost`."""
    return "-".join(re.findall("[A-Z][a-z]+", class_name.removesuffix("Event"))).lower()


class _TimedEvent(msgspec.Struct, tag_field="event", tag=_tag, gc=False):
    time: Seconds


class StartEvent(_TimedEvent):
    world_size: Count = 1
    format: int = FORMAT_VERSION


class StepEvent(_TimedEvent):
    step: Count
    duration_s: Seconds
    metrics: dict[str, Any] = {}


class RestoredEvent(_TimedEvent):
    step: Count


class SavedEvent(_TimedEvent):
    step: Count
    stall_s: Seconds = 0.0


class LastBreathEvent(_TimedEvent):
    step: Count


class FaultEvent(_TimedEvent):
    kind: str
    ranks: list[Count]
    step: Count
    detail: str = ""
    response: str = "recover"


class RecoveredEvent(_TimedEvent):
    """`cause` says why it was not `exact`, and the last three add up to `duration_s`.

    What is None here was not recorded, as in the first release's logs.
    """

    source: str
    step: Count
    steps_lost: Count = 0
    duration_s: Seconds = 0.0
    exact: bool | None = None
    cause: str = ""
    noticing_s: Seconds | None = None
    setup_s: Seconds | None = None
    transfer_s: Seconds | None = None


class StragglerEvent(_TimedEvent):
    rank: Count
    step: Count
    factor: float


class PauseEvent(_TimedEvent):
    step: Count = 0


class ResumeEvent(_TimedEvent):
    step: Count = 0


class SaveEvent(_TimedEvent):
    step: Count = 0


class StopEvent(_TimedEvent):
    step: Count = 0


class RestartEvent(_TimedEvent):
    step: Count = 0
    detail: str = ""


class NodeJoinedEvent(_TimedEvent):
    host: str
    nodes: Count


class NodeLostEvent(_TimedEvent):
    host: str
    ranks: list[Count]
    detail: str = ""


class NewHeadEvent(_TimedEvent):
    host: str
    port: Count


class ResizedEvent(_TimedEvent):
    world_size: Count
    nodes: Count = 1


class WarningEvent(_TimedEvent):
    """A `cause` says why the run is not exact. With `overrules`, the last recovery was logged as exact."""

    message: str
    cause: str | None = None
    overrules: bool = False

    def __post_init__(self) -> None:
        if self.cause is None:  # Earlier logs have it in the message alone.
            found = re.search("(?:is not|may not be) exact.*?: (.+)", self.message, re.DOTALL)
            self.cause = found[1] if found else ""
            self.overrules = self.cause.startswith("after a recovery")


class EndEvent(_TimedEvent):
    step: Count = 0
    stopped: bool = False


class AbortEvent(_TimedEvent):
    step: Count = 0
    reason: str = ""


Event = (
    StartEvent
    | StepEvent
    | RestoredEvent
    | SavedEvent
    | LastBreathEvent
    | FaultEvent
    | RecoveredEvent
    | StragglerEvent
    | PauseEvent
    | ResumeEvent
    | SaveEvent
    | StopEvent
    | RestartEvent
    | NodeJoinedEvent
    | NodeLostEvent
    | NewHeadEvent
    | ResizedEvent
    | WarningEvent
    | EndEvent
    | AbortEvent
)

BY_NAME: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(Event)}


def make_event(name: str, /, **fields: Any) -> Event:
    """An event of this moment. Raises `KeyError` or `TypeError` for a name or a field not defined here."""
    return BY_NAME[name](time.time(), **fields)
