import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

from endospore import EndosporeError, UsageError
from endospore.cli import main
from endospore.diagnostics import check_order
from endospore.diagnostics.order.check import check_traces, explain_hang, pack
from endospore.diagnostics.order.trace import Operation, Trace
from tests.diagnostics.tables import HEADER, row, tables

FIXTURE = Path(__file__).parents[1] / "fixtures" / "collectives-1"


def summary(report):
    return [(finding.kind, finding.ranks) for finding in report.findings]


def test_a_pipeline_with_collectives_is_consistent(tmp_path):
    shared = [row(), row("Broadcast", root=1), row("AllGather", shape="(2)")]
    first = [row("Send", dest=1), *shared, row("DistCommIrecv", src=1)]
    second = [row("Receive", src=0), *shared, row("DistCommIsend", dest=0)]
    report = check_order(tables(tmp_path, first, second))
    assert report.ok and (report.ranks, report.operations) == ((0, 1), 10)


@pytest.mark.parametrize("skipped", range(4))
def test_the_operation_that_a_rank_left_out_is_named_with_its_line(tmp_path, skipped):
    rows = [row(members="0 1 2", shape=f"({size})") for size in range(1, 5)]
    (finding,) = check_order(tables(tmp_path, rows, rows[:skipped] + rows[skipped + 1 :], rows)).findings
    (call,) = finding.calls
    assert (finding.kind, finding.ranks, call.ranks, call.number) == ("missing", (1,), (0, 2), skipped + 1)
    assert call.operation == f"all_reduce of float32[{skipped + 1}]"
    assert call.source.endswith(f"rank_0/execute_order/comm_execute_order.csv:{skipped + 2}")


@pytest.mark.parametrize(
    "odd",
    [{"primitive": "Reduce"}, {"shape": "(8, 5)"}, {"dtype": "Float16"}, {"root": 1}],
    ids=lambda odd: next(iter(odd)),
)
def test_the_rank_that_differs_is_outvoted(tmp_path, odd):
    usual = {"primitive": "Broadcast", "members": "0 1 2", "root": 0}
    report = check_order(tables(tmp_path, [row(**usual)], [row(**usual | odd)], [row(**usual)]))
    assert summary(report) == [("mismatch", (1,))]


def test_ranks_may_differ_where_the_operation_allows_it_or_the_shape_is_unknown(tmp_path):
    first = [row("AlltoAllV", shape="(3)"), row(shape="UnknownShape", dtype="UnknownType")]
    assert check_order(tables(tmp_path, first, [row("AlltoAllV", shape="(5)"), row()])).ok


def test_a_cycle_through_three_groups_and_one_of_two_sends(tmp_path):
    a, b, c = row(group="a"), row(group="b", members="1 2"), row(group="c", members="0 2")
    (finding,) = check_order(tables(tmp_path / "groups", [a, c], [b, a], [c, b])).findings
    assert (finding.kind, finding.ranks) == ("cycle", (0, 1, 2))
    assert [call.group for call in finding.calls] == ["a", "b", "c"]
    sends = ([row("Send", dest=1 - rank), row("Receive", src=1 - rank)] for rank in range(2))
    assert summary(check_order(tables(tmp_path / "sends", *sends))) == [("cycle", (0, 1))]


def test_a_member_with_no_record_counts_when_one_folder_is_named(tmp_path):
    tables(tmp_path, *[[row(members="0 1 2 3")]] * 2)
    assert summary(check_order(tmp_path)) == [("absent", (2, 3))]
    assert check_order(tmp_path, all_ranks=False).ok and check_order(*tmp_path.iterdir()).ok
    assert not check_order(*tmp_path.iterdir(), all_ranks=True).ok


def resaved(text, delimiter=","):
    rows = [line.strip('"').split('","' if line.startswith('"') else ",") for line in text.splitlines()]
    return "\r\n".join(delimiter.join(f'"{c}"' if delimiter in c else c for c in cells) for cells in rows)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: resaved(text).encode("utf-8-sig"),
        lambda text: resaved(text, ";").encode("cp1252"),
        lambda text: resaved(text, "\t").encode("utf-16"),
        lambda text: f"sep=,\nRank 0\n\n{text}\n,,,,,,,,,,,,\n\n".encode(),
        lambda text: text.replace('"(8)"', "-8").replace('"1",', "1.0,").encode(),
        lambda text: text.replace(HEADER, HEADER.replace("_", " ").title() + ",notes").encode(),
        lambda text: "\r".join([HEADER, *sorted(text.splitlines()[1:], reverse=True)]).encode(),
    ],
    ids=["mark", "semicolons", "utf-16", "title", "numbers", "header", "sorted"],
)
def test_a_table_that_a_spreadsheet_saved_reads_the_same(tmp_path, save):
    rows = [row(shape="(8)"), row("Broadcast", root=1), row("AllGather", group="h")]
    path = next(tables(tmp_path, rows, rows).glob("rank_0/*/*.csv"))
    path.write_bytes(save(path.read_text()))
    report = check_order(tmp_path)
    assert report.ok and report.operations == 6


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: "", "no header"),
        (lambda text: text.replace("dest_rank", "target"), "one column 'dest_rank'"),
        (lambda text: text.replace("0 1", "0 x"), "line 2: comm_rank"),
        (lambda text: text.replace("0 1", "0-99999999"), "line 2: comm_rank"),
        (lambda text: text.replace("AllReduce", "Send"), "line 2: dest_rank"),
        (lambda text: text.replace('"(8, 4)"', "(8, 4)"), "line 2 has more cells"),
        (lambda text: text[:-20], "unexpected end"),
    ],
)
def test_a_damaged_table_is_refused_with_its_line(tmp_path, change, complaint):
    path = next(tables(tmp_path, [row()], [row()]).glob("rank_1/*/*.csv"))
    path.write_text(change(path.read_text()))
    with pytest.raises(EndosporeError, match=f"rank_1.*{complaint}"):
        check_order(tmp_path)


def deadlocks(programs, members):
    """The oracle: let any group go on whose members have all come, until none can."""
    programs = [list(program) for program in programs]
    while ready := [g for g, ranks in members.items() if all(programs[r][:1] == [g] for r in ranks)]:
        for rank in members[ready[0]]:
            programs[rank].pop(0)
    return any(programs)


def test_random_jobs_are_judged_as_playing_them_shows():
    draw, outcomes = random.Random(0), set()
    for _ in range(400):
        size = draw.randint(2, 6)
        members = {f"g{n}": sorted(draw.sample(range(size), draw.randint(2, size))) for n in range(4)}
        order = draw.choices(list(members), k=20)
        programs = [[group for group in order if rank in members[group]] for rank in range(size)]
        program, at = draw.choice(programs), draw.randrange(8)
        dropped = draw.random() < 0.3 and at < len(program)
        program[at : at + 2] = program[at + 1 : at + 2] if dropped else program[at : at + 2][::-1]
        operations = {g: Operation("barrier", g, ",".join(map(str, ranks))) for g, ranks in members.items()}
        traces = {rank: Trace(operations=[operations[g] for g in one]) for rank, one in enumerate(programs)}
        kinds = frozenset(finding.kind for finding in check_traces(traces).findings)
        assert bool(kinds) == deadlocks(programs, members) and (dropped or kinds <= {"cycle"})
        outcomes.add(kinds)
    assert len(outcomes) >= 3


def scalar(source, group="world", members="0-2"):
    return Operation("all_reduce", group, members, "[]", "float32", source=source)


def test_source_lines_tell_which_of_equal_operations_was_left_out():
    loop = [scalar("a.py:1"), scalar("a.py:2"), scalar("a.py:3")] * 3
    traces = {0: Trace(operations=loop), 1: Trace(operations=loop[:4] + loop[5:]), 2: Trace(operations=loop)}
    (finding,) = check_traces(traces).findings
    assert (finding.ranks, finding.calls[0].number, finding.calls[0].source) == ((1,), 5, "a.py:2")


def test_a_hang_is_blamed_on_the_rank_that_waits_for_nobody():
    world, pair = scalar("a.py:1"), scalar("a.py:2", "pair", "1-2")
    tails = {
        0: Trace(operations=[world] * 3, before={world.channel(0): 98}),
        1: Trace(operations=[world, pair], before={world.channel(1): 99}),
        2: Trace(operations=[], before={world.channel(2): 100}),
    }
    explanation = explain_hang({rank: pack(trace) for rank, trace in tails.items()})
    assert explanation.count("missing on rank 2:") == explanation.count("missing") == 2
    assert "number 1 in group pair (ranks 1-2), at a.py:2" in explanation
    assert explain_hang({0: pack(tails[0])}) == explain_hang({0: b"\xc1"}) == ""


def dump(folder, rank, entries, first=0):
    """As NCCL's recorder has it."""
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}}
    shared = {"process_group": ("0", "default_pg"), "input_dtypes": ["Float"], "output_dtypes": ["Float"]}
    described = [
        {"record_id": number, "profiling_name": f"nccl:{name}", "input_sizes": [[size]], **shared}
        | {"output_sizes": [[size]], "collective_seq_id": seq, "p2p_seq_id": p2p}
        for number, (name, size, seq, p2p) in enumerate(entries, first)
    ]
    document = {"version": "2.10", "pg_config": config, "entries": described}
    (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(document))


def test_flight_recorders_that_have_wrapped_are_aligned_by_their_numbers(tmp_path):
    dump(tmp_path, 0, [("all_reduce", seq, seq, 0) for seq in range(50, 56)], first=70)
    dump(tmp_path, 1, [("send 1->0", 1, 52, 9), *(("all_reduce", n, n, 9) for n in range(53, 55))], first=80)
    (finding,) = check_order(tmp_path).findings
    assert (finding.kind, finding.ranks, finding.calls[0].number) == ("missing", (1,), 55)


@pytest.mark.parametrize("batched", [True, False])
def test_crossed_sends_deadlock_unless_they_are_in_one_batch(tmp_path, batched):
    for me, peer in ((0, 1), (1, 0)):
        dump(tmp_path, me, [(f"send {me}->{peer}", 2, 0, 1), (f"recv {me}<-{peer}", 2, 0, 2 - batched)])
    assert check_order(tmp_path).ok == batched


def test_a_pickle_runs_no_code(tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [Touching()]}))
    with pytest.raises(EndosporeError, match="trace_0"):
        check_order(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_the_command_reads_format_1_without_torch():
    check = (
        "import sys; from endospore.cli import main; s = main(); sys.exit(s + 10 * ('torch' in sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", check, "order", FIXTURE, "--json"], capture_output=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["operations"]) == (1, False, 5)
    assert [call["source"] for call in report["findings"][0]["calls"]] == ["train.py:12", "train.py:15"]


def test_statuses_and_hostile_names(tmp_path, capsys):
    assert main(["order", str(tables(tmp_path / "good", [row()], [row()]))]) == 0
    assert main(["order", str(tables(tmp_path / "bad", [row(group="\x1b[2J")], []))]) == 1
    assert "\x1b" not in capsys.readouterr().out
    assert main(["order", str(tmp_path)]) == main(["order", str(tmp_path / "absent")]) == main(["order"]) == 2
    with pytest.raises(UsageError, match="rank 0 has two records"):
        check_order(tmp_path / "good", tmp_path / "bad")
