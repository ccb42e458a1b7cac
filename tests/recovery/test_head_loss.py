"""The head's launcher dies or is cut off, and another takes over."""

import contextlib
import json
import random
import signal
from datetime import timedelta

import msgspec
import pytest
import torch.distributed as dist

import endospore as es
from endospore.checkpoint.keyvalue import set_in_parts
from endospore.launcher.head_lock import FOLDER_NAME, HeadLock, HeadRecord
from endospore.recovery.rpc.control import request
from endospore.recovery.rpc.job_store import SCRIPT_PREFIX, JobStore
from endospore.storage import syscalls
from endospore.storage.location import LOCK_NAME
from tests.recovery.runs import EACH_STEP, Run, endospore_run, free_port, held, is_alive, wait_for

FSDP = "--layout=fsdp"


class Cluster(contextlib.ExitStack):
    """Launchers of one worker each, on loopback or each on a host of `network`."""

    def __init__(self, folder, nodes, arguments, faults, network=None, conf="read_timeout=3"):
        super().__init__()
        endpoint = "10.0.0.1" if network else f"127.0.0.1:{free_port()}"
        self._flags = f"--nnodes={nodes}", f"--rdzv-endpoint={endpoint}", f"--rdzv-conf={conf}"
        self._folder, self._arguments, self._faults, self._network = folder, arguments, faults, network

    def start(self, node_rank=None):
        flags = *self._flags, *([] if node_rank is None else [f"--node-rank={node_rank}"])
        inside = self._network.on(self._network.add_host()) if self._network else ()
        launcher = endospore_run(1, *flags)
        return self.enter_context(
            Run(self._folder, launcher, *self._arguments, faults=self._faults, inside=inside)
        )


def kill_node(run, rank):
    pid = run.trace("start", rank)[-1]["pid"]
    run.process.kill()
    wait_for(lambda: not is_alive(pid))


def starts(run):
    return [len(run.trace("start", rank)) for rank in range(run.events("start")[0]["world_size"])]


@pytest.mark.parametrize("layout", [pytest.param((), marks=pytest.mark.thorough), (FSDP,)])
def test_the_head_is_lost_twice_and_each_time_the_other_worker_goes_on(tmp_path, clean, layout):
    faults = ["1:backward:3:hold", "0:forward:8:hold"]
    with Cluster(tmp_path, 2, (*layout, EACH_STEP), faults) as cluster:
        first, second = cluster.start(0), cluster.start(1)
        with held(tmp_path, 0):
            kill_node(first, 0)
            third = cluster.start(0)
        with held(tmp_path, 1):
            assert starts(first) == [2, 1] and request(tmp_path / "run", "status")["restarts"] == 1
            kill_node(second, 1)
            fourth = cluster.start(1)
        fourth.finish()
        assert third.finish().digests() == clean(2, *layout)
    assert starts(first) == [2, 2] and len(first.events("new-head")) == 2
    assert first.recoveries() == [("snapshot" if layout else "live", step) for step in (2, 7)]
    assert es.Checkpoints(tmp_path / "run").steps() == [12, 10, 5]
    assert not (tmp_path / "run" / FOLDER_NAME).exists()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_heads_killed_at_any_moment_lose_nothing(tmp_path, clean, seed):
    dice, arguments = random.Random(seed), (*[FSDP] * (seed % 2), "--steps=150", "--in-run")
    with Cluster(tmp_path, 3, (*arguments, "--pace=0.03"), []) as cluster:
        runs = [cluster.start(rank) for rank in range(3)]
        for count in range(4):
            target = max(runs[0].commits(0), default=0) + dice.randrange(3, 20)
            wait_for(lambda: max(runs[0].commits(0), default=0) >= target)  # noqa: B023
            runs[rank := node_rank_of_head(tmp_path)].process.kill()
            runs[rank].process.wait()
            runs[rank] = cluster.start(rank)
            wait_for(lambda: len(runs[0].events("recovered")) > count)  # noqa: B023
        assert [run.finish().digests() for run in runs] == [clean(3, *arguments)] * 3
    assert len(runs[0].events("new-head")) == 4


def node_rank_of_head(folder):
    record = json.loads(max((folder / "run" / FOLDER_NAME).glob("*-*")).read_text())
    return next(join["node_rank"] for join in record["placed"] if join["node"] == record["head"])


@pytest.mark.thorough
@pytest.mark.parametrize("layout", [(), (FSDP,)])
def test_a_head_that_is_cut_off_keeps_the_lead_while_it_has_the_lock(tmp_path, clean, network, layout):
    with Cluster(tmp_path, 3, (*layout, EACH_STEP), ["1:backward:3:hold"], network) as cluster:
        head, *others = (cluster.start(rank) for rank in range(3))
        with held(tmp_path, 0):
            network.unplug(1)
        wait_for(lambda: len(head.events("node-lost")) == 2)
        wait_for(lambda: all("lost the launcher" in run.output for run in others))
        network.plug(1)
        assert [run.finish().digests() for run in (head, *others)] == [clean(3, *layout)] * 3
    assert not head.events("new-head") and head.recoveries()[-1][1] == 2


def test_a_head_whose_lock_has_lapsed_gives_way_and_the_run_has_one_writer(tmp_path, clean, network):
    with Cluster(tmp_path, 2, (EACH_STEP,), ["1:backward:3:hold"], network) as cluster:
        head, other = cluster.start(0), cluster.start(1)
        with held(tmp_path, 0):
            (tmp_path / "run" / FOLDER_NAME / LOCK_NAME).unlink()  # As when its lease runs out.
            network.unplug(1)
        wait_for(lambda: "gives up the lead" in head.output and head.events("new-head"))
        network.plug(1)
        head.finish()
        assert other.finish().digests() == clean(2)
    assert starts(head) == [2, 1] and len(head.events("new-head")) == 1
    assert head.logged_steps() == [*range(1, 13)]
    assert [event["noticing_s"] for event in head.events("recovered")] == [pytest.approx(3)]


@pytest.mark.thorough
def test_a_standby_fills_in_for_a_silent_head_and_a_paused_run_stays_paused(tmp_path, clean, network):
    with Cluster(tmp_path, 2, (FSDP,), ["1:backward:3:hold"], network) as cluster:
        head, other = cluster.start(0), cluster.start(1)
        with held(tmp_path, 0):
            standby = cluster.start()
            wait_for(lambda: head.events("node-joined")[-1]["nodes"] == 3)
            request(tmp_path / "run", "pause")
        wait_for(lambda: request(tmp_path / "run", "status")["state"] == "paused")
        network.unplug(1)
        kill_node(head, 0)
        wait_for(
            lambda: head.events("recovered") and request(tmp_path / "run", "status")["state"] == "paused"
        )
        request(tmp_path / "run", "resume")
        standby.finish()
        assert other.finish().digests() == clean(2, FSDP)
    assert starts(head) == [2, 1]


@pytest.mark.thorough
def test_with_no_node_to_replace_the_heads_the_others_write_a_last_breath(tmp_path, clean):
    with Cluster(tmp_path, 3, (FSDP, EACH_STEP), ["1:backward:4:hold"], conf="join_timeout=8") as cluster:
        head, *others = (cluster.start(rank) for rank in range(3))
        with held(tmp_path, 0):
            kill_node(head, 0)
        assert all("only 2 of 3 nodes" in run.finish(1).output for run in others)
    assert Run(tmp_path, endospore_run(3), FSDP).finish().digests() == clean(3, FSDP)
    assert [event["step"] for event in head.events("restored")] == [3]


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["import", "setup", "after"])
def test_a_head_lost_outside_the_training_has_every_worker_restarted(tmp_path, clean, place):
    with Cluster(tmp_path, 2, (), [f"1:{place}:0:hold"]) as cluster:
        head, other = cluster.start(0), cluster.start(1)
        with held(tmp_path, 0):
            wait_for(lambda: head.trace("start", 0))
            kill_node(head, 0)
            again = cluster.start(0)
        again.finish()
        assert other.finish().digests() == clean(2)


@pytest.mark.thorough
def test_a_run_that_may_shrink_goes_on_without_its_head(tmp_path):
    arguments = FSDP, "--samples=512", EACH_STEP
    with Cluster(tmp_path, "1:2", arguments, ["1:backward:4:hold"], conf="last_call_timeout=5") as cluster:
        head, other = cluster.start(0), cluster.start(1)
        with held(tmp_path, 0):
            head.process.send_signal(signal.SIGKILL)
        other.finish()
    assert [event["step"] for event in head.events("restored")] == [3]
    assert head.events("resized")[-1]["world_size"] == 1 and head.logged_steps()[-1] == 12


def test_where_locks_keep_nobody_out_the_records_still_leave_one_head(tmp_path, monkeypatch):
    monkeypatch.setattr(syscalls, "try_lock", lambda _: "unsupported")
    old, *rivals = (HeadLock(str(tmp_path), "run") for _ in range(3))
    records = [HeadRecord(term, f"node {term}", ("host", 1), 1, []) for term in range(2)]
    old.acquire()
    old.write(records[0])
    for rival in rivals:
        assert rival.read() == records[0]
        rival.acquire()
    rivals[0].write(records[1])
    for late in (rivals[1], old):
        with pytest.raises(es.LockedError, match="another launcher leads"):
            late.write(records[1])
    old.release(run_has_ended=True)
    (tmp_path / FOLDER_NAME / "run-00000003").write_bytes(b'{"term": 2, "he')  # Its writer was killed.
    assert rivals[1].read() == records[1]
    rivals[1].release(run_has_ended=True)
    assert old.read() is None


def test_torch_reaches_the_new_heads_store_through_a_prefix_made_before():
    job_store, slot = JobStore(dist.HashStore(), "job"), []
    job_store.keep_with(slot.append, None)
    scripts = dist.PrefixStore(SCRIPT_PREFIX, job_store)
    job_store.current = current = dist.HashStore()
    scripts.set("a", "1")
    scripts.append("a", "2")
    scripts.multi_set(["b"], ["3"])
    scripts.wait(["a"])
    scripts.wait(["b"], timedelta(seconds=60))
    assert scripts.multi_get(["a", "b"]) == [b"12", b"3"] and scripts.compare_set("b", "3", "4") == b"4"
    assert (scripts.add("n", 2), scripts.check(["n"]), scripts.delete_key("n")) == (2, True, True)
    assert scripts.num_keys() == 2
    assert scripts.clone().get("a") == current.get(f"{SCRIPT_PREFIX}/a") == b"12"
    set_in_parts(job_store, "log", value := bytes(5 << 20))
    job_store.flush()
    assert [msgspec.msgpack.decode(data) for data in slot] == [{"job/log": value}]
