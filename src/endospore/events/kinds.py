"""Each kind of event in a run's log. docs/run-folder.md says what the fields mean.

A field has a default if a reader can do without it. Fields that a reader does not know are ignored.
"""

from __future__ import annotations

import time
from typing import Annotated, Any, get_args

import msgspec

FORMAT_VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class _Event(msgspec.Struct, tag_field="event", tag=str.lower, gc=False):
    time: Seconds


class Start(_Event):
    world_size: Count = 1
    format: int = FORMAT_VERSION


class Step(_Event):
    step: Count
    duration_s: Seconds
    metrics: dict[str, Any] = {}


class Restored(_Event):
    step: Count


class Saved(_Event):
    step: Count
    stall_s: Seconds = 0.0


class LastBreath(_Event, tag="last-breath"):
    step: Count


class Fault(_Event):
    kind: str
    ranks: list[Count]
    step: Count
    detail: str = ""
    response: str = "recover"


class Recovered(_Event):
    """`cause` says why a recovery is not `exact`. The last three are parts of `duration_s`, if measured."""

    source: str
    step: Count
    steps_lost: Count = 0
    duration_s: Seconds = 0.0
    exact: bool = True
    cause: str = ""
    noticing_s: Seconds | None = None
    setup_s: Seconds | None = None
    transfer_s: Seconds | None = None


class Straggler(_Event):
    rank: Count
    step: Count
    factor: float


class Pause(_Event):
    step: Count = 0


class Resume(_Event):
    step: Count = 0


class Save(_Event):
    step: Count = 0


class Stop(_Event):
    step: Count = 0


class Restart(_Event):
    step: Count = 0
    detail: str = ""


class NodeJoined(_Event, tag="node-joined"):
    host: str
    nodes: Count


class NodeLost(_Event, tag="node-lost"):
    host: str
    ranks: list[Count]
    detail: str = ""


class NewHead(_Event, tag="new-head"):
    host: str
    port: Count


class Resized(_Event):
    world_size: Count
    nodes: Count = 1


class Warned(_Event, tag="warning"):
    message: str


class End(_Event):
    step: Count = 0
    stopped: bool = False


class Abort(_Event):
    step: Count = 0
    reason: str = ""


Event = (
    Start
    | Step
    | Restored
    | Saved
    | LastBreath
    | Fault
    | Recovered
    | Straggler
    | Pause
    | Resume
    | Save
    | Stop
    | Restart
    | NodeJoined
    | NodeLost
    | NewHead
    | Resized
    | Warned
    | End
    | Abort
)

BY_NAME: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(Event)}


def make_event(name: str, /, **fields: Any) -> Event:
    """An event of this moment. Raises `KeyError` or `TypeError` for a name or a field not defined here."""
    return BY_NAME[name](time.time(), **fields)
