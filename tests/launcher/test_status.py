import json
import tracemalloc

from endospore.cli import main
from endospore.events import EventLog, kinds


def test_status_streams_the_log_and_names_what_was_not_exact(tmp_path, capsys):
    log = EventLog(tmp_path)
    log.append(kinds.RecoveredEvent(1, "live", 3))
    log.append(kinds.RecoveredEvent(1, "snapshot", 5, exact=False, cause="the data differs\x1b[2J"))
    log.append(kinds.WarningEvent(1, "the resume is not exact: the stream moved"))
    for step in range(1, 30_001):
        log.append(kinds.StepEvent(1, step, 0.5, {"loss": 1 / step}))
    log.append(kinds.EndEvent(1, 30_000))
    log.close()
    assert main(["status", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "finished at step 30000; nothing is saved",
        "the recovery to step 5 was not exact: the data differs\\x1b[2J",
        "the resume is not exact: the stream moved",
    ]

    tracemalloc.start()
    try:
        main(["status", str(tmp_path), "--json"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "events.jsonl").stat().st_size / 2
    assert len(json.loads(capsys.readouterr().out)["not_exact"]) == 2
