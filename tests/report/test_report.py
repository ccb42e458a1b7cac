"""The report, on logs whose every second is known."""

import json
import random
from html.parser import HTMLParser
from pathlib import Path

import pytest

from endospore.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures" / "job-1"
PARTS = ("noticing_s", "setup_s", "transfer_s", "other_s", "redone_s")


class Log:
    """Writes events as a job would, each `after_s` seconds after the last."""

    def __init__(self, folder, world_size=2):
        self.folder, self.now, self.lines = folder, 1.8e9, []
        self.add("start", world_size=world_size, format=1)

    def add(self, event, after_s=0, **fields):
        self.now += after_s
        self.lines.append(json.dumps({"time": self.now, "event": event, **fields}))

    def steps(self, first, last, each_s=1):
        for step in range(first, last + 1):
            self.add("step", each_s, step=step, duration_s=each_s, metrics={"loss": 1 / step})

    def fault(self, after_s, step, kind="death", ranks=(1,), detail="killed by SIGKILL"):
        self.add("fault", after_s, kind=kind, ranks=ranks, step=step, detail=detail, response="recover")

    def recovered(self, after_s, step, source="live", steps_lost=0):
        self.add("recovered", after_s, source=source, step=step, steps_lost=steps_lost, duration_s=after_s)

    def write(self, tail="\n"):
        (self.folder / "events.jsonl").write_text("\n".join(self.lines) + tail)
        return self.folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text, self.size = [], "", path.stat().st_size
        self.paths, self.is_narrow = [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "div":  # A chart comes a second time, for narrow screens.
            self.is_narrow = dict(attributes).get("class") == "narrow"
        elif tag == "path" and not self.is_narrow:
            self.paths.append(dict(attributes))

    def handle_data(self, data):
        self.text += f"{data}\n"

    def marks(self, kind):
        return [found for found in self.paths if found["class"] == kind]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture
def report(tmp_path, capsys):
    def make(run):
        assert main(["report", str(run), "--json", "--out", str(tmp_path / "page.html")]) == 0
        figures = json.loads(capsys.readouterr().out)
        assert sum(figures["seconds"].values()) == pytest.approx(figures["running_s"])
        figures["seconds"] = {use: round(s, 3) for use, s in figures["seconds"].items() if s > 1e-4}
        return figures, Page(tmp_path / "page.html")

    return make


def test_a_log_of_format_1_gives_a_page_beside_it(tmp_path, capsys):
    (tmp_path / "events.jsonl").write_bytes((FIXTURE / "events.jsonl").read_bytes())
    assert main(["report", str(tmp_path), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["state"], figures["step"], figures["saved_step"]) == ("finished", 7, 7)
    assert figures["last_metrics"] == {"loss": 0.18763631582260132}
    assert not (tmp_path / "report.html").exists()
    assert main(["report", str(tmp_path / "events.jsonl")]) == 0
    assert "7 steps, 0 faults" in capsys.readouterr().out
    assert "Finished at step 7." in Page(tmp_path / "report.html").text


def test_a_recovery_is_exact_or_has_a_cause_unless_its_log_does_not_say(log, report):
    for step, fields in enumerate([{"exact": True}, {"exact": False, "cause": "the <data> differs"}, {}], 1):
        log.steps(step, step)
        log.fault(1, step + 1)
        log.add("recovered", 1, source="live", step=step, duration_s=1, **fields)
    log.fault(1, 4)
    figures, page = report(log.write())
    verdicts = [(i["exact"], i["cause"]) for i in figures["incidents"]]
    assert verdicts == [(True, ""), (False, "the <data> differs"), (None, ""), (None, "")]
    assert {i[part] for i in figures["incidents"] for part in PARTS[:-1]} == {None}
    for words in (
        "Exact",
        "Not exact",
        "Cause: the <data> differs",
        "Exactness not logged",
        "No recovery logged",
        "1 of 2",
    ):
        assert page.text.count(f"\n{words}\n") == 1


def test_a_recoverys_parts_add_up_to_the_time_that_it_lost(log, report):
    log.steps(1, 10)
    log.fault(30.5, 11, "hang")
    times = {"duration_s": 35, "noticing_s": 30, "setup_s": 3, "transfer_s": 2}
    log.add("recovered", 5, source="snapshot", step=6, steps_lost=4, exact=True, **times)
    log.steps(7, 11)
    figures, page = report(log.write())
    (incident,) = figures["incidents"]
    assert [incident[part] for part in PARTS] == [30, 3, 2, 0.5, 4] and incident["lost_s"] == 39.5
    shown = "Noticing|30 s|Set-up|3 s|Transfer|2 s|Redone|4 s|4 steps|Other|500 ms|Time lost|39.5 s"
    assert shown in page.text.replace("\n", "|") and "Step 11: rank 1 hung" in page.text


@pytest.mark.parametrize("doubt", ["may not be exact", "is not exact, as some state does not come back"])
def test_an_audit_overrules_a_recovery_that_was_logged_as_exact(log, report, doubt):
    log.steps(1, 3)
    log.fault(0, 4)
    log.add("recovered", 1, source="live", step=3, exact=True)
    log.steps(4, 4)
    log.add("warning", message=f"the run {doubt}: after a recovery, ema differs")
    (incident,) = report(log.write())[0]["incidents"]
    assert (incident["exact"], incident["cause"]) == (False, "after a recovery, ema differs")


@pytest.mark.parametrize("overrules", [False, True])
def test_a_warning_overrules_a_recovery_by_its_fields_and_not_its_words(log, report, overrules):
    log.steps(1, 3)
    log.fault(0, 4)
    log.add("recovered", 1, source="live", step=3, exact=True)
    log.add("warning", message="is not exact: after a recovery", cause="why", overrules=overrules)
    (incident,) = report(log.write())[0]["incidents"]
    assert (incident["exact"], incident["cause"] or "") == ((False, "why") if overrules else (True, ""))


def test_a_recovery_with_no_fault_is_listed(log, report):
    log.steps(1, 5)
    log.add("restart", step=5, detail="replicas differ")
    log.add("restored", 3, step=3)
    log.add(
        "recovered",
        source="checkpoint",
        step=3,
        steps_lost=2,
        exact=False,
        cause="why",
        noticing_s=0,
        setup_s=2,
        transfer_s=1,
    )
    log.steps(4, 6)
    figures, page = report(log.write())
    (incident,) = figures["incidents"]
    assert (incident["kinds"], incident["steps_lost"], incident["lost_s"]) == ([], 2, 5)
    assert "Cause: why" in page.text and "restarting every worker (replicas differ)" in page.text


def test_a_lost_head_is_told_and_the_wait_for_a_new_one_is_recovery(log, report):
    log.lines.insert(0, json.dumps({"time": log.now - 50, "event": "node-joined", "host": "a", "nodes": 1}))
    log.steps(1, 3)
    log.add("node-joined", 90.5, host="c", nodes=1)  # A standby, which joins itself as it takes over.
    log.add("node-lost", host="a", ranks=[0], detail="it has not come back")
    log.add("new-head", host="c", port=29400)
    log.fault(0, 4, ranks=[0], detail="the head was lost")
    log.add("recovered", 2, source="live", step=3, exact=True, noticing_s=0, setup_s=91, transfer_s=1)
    log.steps(4, 4)
    log.add("node-joined", 0.5, host="a", nodes=3)
    log.add("step", 0.5, step=5, duration_s=1)
    figures, page = report(log.write())
    assert figures["seconds"] == {"steps": 5, "discarded": 0.5, "recovery": 92} and figures["down_s"] == 0
    assert [(n["at_s"], n["after_step"], n["event"]) for n in figures["notices"]] == [
        (93.5, 3, "node-lost"),
        (93.5, 3, "new-head"),
        (97, 4, "node-joined"),
    ]
    assert "the node at a was lost, with rank 0" in page.text and "the launcher at c took over" in page.text
    assert len(page.marks("node")) == 1


def test_each_second_goes_to_its_cause(log, report):
    log.add("step", 7, step=1, duration_s=3, metrics={})  # 4 s of set-up, and 2 s of compiling
    log.steps(2, 10)
    log.add("saved", step=10, stall_s=0.25)
    log.steps(11, 12)
    log.fault(0.5, 13)
    log.recovered(2, 12)
    log.add("step", 4, step=13, duration_s=4, metrics={})  # The replacement got its weights in this one.
    log.now += 5  # An evaluation.
    log.steps(14, 15)
    log.fault(30, 16, "hang", [0])
    log.recovered(1, 15)
    log.steps(16, 17)
    log.add("pause", 0.5, step=17)
    log.add("step", 0.5, step=18, duration_s=1, metrics={})
    log.add("resume", 8, step=18)
    log.steps(19, 20)
    log.add("saved", 1.5, step=20, stall_s=1.5)
    log.add("end", step=20, stopped=False)
    figures, page = report(log.write())
    assert figures["seconds"] == {
        "steps": 19.75,
        "between_steps": 5,
        "start_up": 6,
        "saves": 1.75,
        "paused": 8,
        "discarded": 0.5,
        "hangs": 30,
        "recovery": 6,
    }
    assert figures["goodput"] == pytest.approx(24.75 / 77)
    assert [(i["kinds"], i["ranks"], i["lost_s"]) for i in figures["incidents"]] == [
        (["death"], [1], 5.5),
        (["hang"], [0], 31),
    ]
    assert "32.1%" in page.text and (len(page.marks("fault")), len(page.marks("save"))) == (2, 2)


def test_steps_that_a_rollback_undid_are_lost_time_and_leave_the_curve(log, report):
    log.steps(1, 10)
    log.fault(0, 11, ranks=[0])
    log.fault(0.5, 11, ranks=[1])
    log.recovered(0.5, 8, "checkpoint", steps_lost=2)
    log.add("restored", step=4)  # The newest checkpoint turned out to be damaged.
    log.steps(5, 6)
    figures, page = report(log.write())
    assert figures["seconds"] == {"steps": 6, "recovery": 1, "redone": 6}
    (incident,) = figures["incidents"]
    assert (incident["ranks"], incident["steps_lost"], incident["lost_s"]) == ([0, 1], 6, 7)
    assert (figures["state"], figures["step"], figures["steps_redone"]) == ("unfinished", 6, 6)
    assert figures["last_metrics"] == {"loss": 1 / 6}
    assert page.marks("undone")[0]["d"].count("M") == 6 == page.marks("line")[0]["d"].count(",")


def test_a_step_that_commits_during_a_recovery_is_not_lost(log, report):
    log.steps(1, 3)
    log.fault(0.75, 4)
    log.add("step", 2, step=4, duration_s=0.5, metrics={})
    log.recovered(0, 4)
    log.steps(5, 6)
    assert report(log.write())[0]["seconds"] == {"steps": 5.75, "recovery": 2}


def test_time_between_starts_is_set_apart_unless_the_launcher_restarted(log, report):
    log.steps(1, 7)
    log.lines[-1] = log.lines[-1][:30]  # The host went down in mid-line.
    log.add("start", 999, world_size=4, format=1)
    log.fault(1, 1)  # In the set-up, before the coordinator knows of any step.
    log.recovered(1, 0, "setup")
    log.add("restored", 1, step=5)
    log.steps(6, 8)
    log.fault(0, 9)
    log.add("last-breath", 1, step=8)
    log.add("restart", step=8)
    log.add("start", 3, world_size=4, format=1)
    log.recovered(1, 8, "checkpoint")
    log.add("restored", step=8)
    log.steps(9, 9)
    log.add("abort", step=9, reason="rank 0 raised KeyError")
    figures, page = report(log.write('\n{"time":18'))
    assert figures["seconds"] == {"steps": 9, "start_up": 2, "recovery": 6, "redone": 1}
    assert (figures["starts"], figures["down_s"], figures["unreadable_lines"]) == (2, 1000, 2)
    assert "Failed after step 9. rank 0 raised KeyError. Step 8 is saved." in page.text
    assert "rank 3\n" in page.text and len(page.marks("start")) == 1


def test_a_change_of_size_is_recovery_and_not_time_down(log, report):
    log.steps(1, 3)
    log.add("end", step=3, stopped=True)
    log.add("resized", 1, world_size=4, nodes=2)
    log.add("start", 2, world_size=4, format=1)
    log.add("restored", step=3)
    log.steps(4, 5)
    figures, page = report(log.write())
    assert figures["seconds"] == {"steps": 5, "recovery": 3}
    assert (figures["state"], figures["starts"], figures["down_s"]) == ("unfinished", 1, 0)
    assert "went on with 4 ranks" in page.text


def test_the_logs_text_stays_text_and_the_page_fetches_nothing(tmp_path, report):
    text = '"><script src=//x></script></svg></title>&lt;'
    (folder := tmp_path / "<img src=x>").mkdir()
    log = Log(folder)
    log.add("step", 1, step=1, duration_s=1, metrics={text: 1, "loss": None})
    log.fault(1, 2, kind=text, detail=text)
    log.add("recovered", source=text, step=1, exact=False, cause=text)
    log.add("node-lost", host=text, ranks=[0], detail=text)
    log.add("new-head", host=text, port=1)
    log.add("warning", message=text)
    log.add("abort", reason=text)
    page = report(log.write())[1]
    assert page.text.count(text) >= 10 and "<img src=x>" in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    assert not any({"src", "href"} & found.keys() for _, found in page.elements)


def test_the_page_does_not_grow_with_the_run(tmp_path, report):
    log = Log(tmp_path, world_size=10_000)
    for first in range(1, 50_000, 50):
        log.steps(first, first + 49)
        log.add("saved", step=first + 49, stall_s=0.01)
        log.fault(0.5, first + 50, ranks=[first % 10_000])
        log.recovered(0.25, first + 49)
    figures, page = report(log.write())
    assert (figures["step"], len(figures["incidents"])) == (50_000, 1000)
    assert page.size < 500_000 and "200 of 1,000" in page.text and "9703-9999" in page.text


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_any_events_gives_a_page(tmp_path, report, seed):
    draw = random.Random(seed)
    kinds = (
        "start step step step step restored saved fault recovered straggler pause resume restart end abort"
    )
    kinds = [
        *kinds.split(),
        "last-breath",
        "resized",
        "node-joined",
        "node-lost",
        "new-head",
        "warning",
        "not-known-yet",
    ]
    odd = [None, -1, 0, 1e-320, 1e300, -1e300, 10**400, "x", [], {}]
    for _ in range(20):
        log = Log(tmp_path, world_size=draw.choice([0, 1, 3, 2**53]))
        for _ in range(draw.choice([0, 1, 3, 40])):
            fields = {
                **dict.fromkeys(("step", "rank", "steps_lost", "nodes", "port"), draw.randrange(6)),
                **dict.fromkeys(("duration_s", "stall_s", "factor", *PARTS[:3]), draw.choice([0, 0.5, 50])),
                **dict.fromkeys(("kind", "source", "host", "message"), "hang"),
                "ranks": draw.choice([[], [0], [7, 1]]),
                "metrics": {"loss": draw.choice([1, 1 + 2e-16, 1e9, *odd])},
            }
            fields[draw.choice([*fields, *"abcdefghijklmnopqrstuvwxyz"])] = draw.choice(odd)
            log.add(draw.choice(kinds), draw.choice([0, 0, 1, 1e6, -5]), **fields)
        figures, page = report(log.write())
        assert 0 <= figures["goodput"] <= 1
        assert not any("nan" in str(value) for _, found in page.elements for value in found.values())


def test_an_unknown_kind_of_event_changes_nothing(log, report):
    log.steps(1, 2)
    before = report(log.write())[0]
    log.lines.insert(2, '{"time": 5, "event": "eclipse", "step": "total"}')
    assert report(log.write())[0] == before


def test_what_cannot_be_reported_is_named(tmp_path, capsys):
    def complaint(*flags, status=1):
        assert main(["report", str(tmp_path), *flags]) == status
        return capsys.readouterr().err

    assert "no event log" in complaint()
    (tmp_path / "events.jsonl").write_bytes(b"\0" * (3 << 20))
    assert "holds no events" in complaint()
    (tmp_path / "events.jsonl").write_text('{"time": 1, "event": "start", "format": 2}\n')
    assert "newer release" in complaint()
    Log(tmp_path).write()
    assert "ends in .html" in complaint("--out", str(tmp_path / "events.jsonl"), status=2)
    assert "cannot write" in complaint("--out", str(tmp_path / "absent" / "page.html"))
