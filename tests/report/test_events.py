"""Typed events, on disk and in words."""

import contextlib
import json
import logging
from pathlib import Path

import msgspec

from endospore.events import EventLog, EventReader, kinds
from endospore.events.wording import describe
from endospore.recovery.rpc.server import Server

FIXTURE = Path(__file__).parents[1] / "fixtures" / "job-1"


def test_a_log_of_format_1_is_read_and_written_back_unchanged(tmp_path):
    with contextlib.closing(EventLog(tmp_path)) as log:
        for event in EventReader(FIXTURE).events():
            log.append(event)
    assert EventReader(tmp_path).read() == EventReader(FIXTURE).read() != []


def test_unknown_fields_and_kinds_are_ignored(tmp_path):
    lines = [{"event": "restored", "step": 3, "new": 1}, {"event": "new"}, {"event": "saved", "step": "x"}]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps({"time": 1, **line}) + "\n" for line in lines))
    assert list(EventReader(tmp_path).events()) == [kinds.RestoredEvent(time=1, step=3)]


def test_a_recovery_that_is_not_exact_says_why_even_with_no_launcher(caplog):
    fields = {"source": "snapshot", "step": 4, "steps_lost": 1, "duration_s": 0.5}
    exact = kinds.make_event("recovered", **fields, noticing_s=0.1, setup_s=0.2, transfer_s=0.2)
    words = "recovered in 0.50 s from a snapshot; step 5 is next, steps lost: 1"
    assert describe(exact) == words
    assert describe(msgspec.structs.replace(exact, exact=False, cause="why")) == f"{words}; not exact: why"
    with contextlib.closing(Server(1, b"", host=None)) as server, caplog.at_level(logging.WARNING):
        server.log("recovered", **fields)
        server.log("recovered", **fields, exact=False, cause="why")
    assert caplog.messages == [f"endospore: {words}; not exact: why"]
