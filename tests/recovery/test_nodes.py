"""Runs of several launchers, each on a host of its own, with nodes killed and cut off."""

import contextlib

import pytest
from torch.utils.data import DistributedSampler

import endospore as es
from endospore.launcher.launch_config import Rendezvous
from endospore.launcher.launcher_messages import Join
from endospore.launcher.membership import Membership
from tests.recovery.runs import EACH_STEP, Run, endospore_run, free_port, held, is_alive, wait_for


@pytest.mark.parametrize("layout", [pytest.param("ddp", marks=pytest.mark.thorough), "fsdp"])
def test_a_killed_node_a_partition_and_a_silent_head_lose_nothing(tmp_path, clean, network, layout):
    arguments = () if layout == "ddp" else (f"--layout={layout}",)
    flags = "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1", "--rdzv-conf=read_timeout=3"
    faults = ["1:backward:3:hold", "1:update:6:hold", "1:forward:10:hold"]
    with contextlib.ExitStack() as stack:

        def node():
            inside = network.on(network.add_host())
            return stack.enter_context(
                Run(tmp_path, endospore_run(1, *flags), *arguments, EACH_STEP, faults=faults, inside=inside)
            )

        head, second = node(), node()
        wait_for((tmp_path / "fault-0").exists)
        second.process.kill()  # Its worker outlives it by a moment, and so is never let go on.
        third = node()
        with held(tmp_path, 1):
            network.unplug(3)
        wait_for(lambda: len(head.events("node-lost")) == 2 and "lost the launcher" in third.output)
        network.plug(3)
        with held(tmp_path, 2):
            assert len(head.trace("start", 0)) == 1
            replaced, returned = head.recoveries()
            assert replaced == ("live" if layout == "ddp" else "snapshot", 2)
            # The worker that is cut off may yet record or snapshot step 6, and its node brings that back.
            assert returned in [("snapshot", 5), ("snapshot", 6), *[("live", 6)] * (layout == "ddp")]
            assert [event["noticing_s"] for event in head.events("recovered")] == pytest.approx([0, 3])
            network.unplug(1)
            head.process.kill()
            third.process.terminate()  # Nobody replaces the head's node.
        assert "last-breath checkpoint of step 9" in third.finish(75).output
    assert Run(tmp_path, endospore_run(2), *arguments).finish().digests() == clean(2, *arguments)
    assert [event["step"] for event in head.events("restored")] == [9]


@pytest.mark.thorough
def test_workers_that_share_their_nodes_connection_recover_from_a_kill(tmp_path, clean):
    flags = "--nnodes=2", f"--master-port={free_port()}"
    with contextlib.ExitStack() as stack:
        head, other = (
            stack.enter_context(
                Run(tmp_path, endospore_run(n, *flags, f"--node-rank={n - 1}"), faults=["2:backward:4:kill"])
            )
            for n in (1, 2)
        )
        other.finish()
        assert head.finish().digests() == clean(3)
    assert head.recoveries() == [("live", 3)]


def test_a_run_shrinks_and_grows_and_sees_each_sample_once(tmp_path):
    flags = "--nnodes=1:2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1"
    arguments = "--layout=fsdp", "--samples=2048", "--steps=100000", "--save-every=100000"
    with contextlib.ExitStack() as stack:

        def node(rank):
            launcher = endospore_run(1, *flags, f"--node-rank={rank}")
            return stack.enter_context(Run(tmp_path, launcher, *arguments, "--pace=0.1"))

        def three_steps_with(size):
            def steps():
                return [commit for commit in head.trace("commit", 0) if commit["size"] == size]

            before = len(steps())
            wait_for(lambda: len(steps()) >= before + 3)

        head = node(0)
        three_steps_with(1)
        second = node(1)
        three_steps_with(2)
        second.process.kill()
        three_steps_with(1)
        head.process.terminate()
        head.finish(75)
    assert [event["world_size"] for event in head.events("resized")] == [2, 1]
    last = es.Checkpoints(tmp_path / "run").steps()[0]
    final = {commit["step"]: commit for commit in head.trace("commit", 0)}
    assert sorted(final) == [*range(1, last + 1)]
    batches = {
        (entry["step"], entry["size"], entry["rank"]): entry["samples"] for entry in head.trace("batch")
    }
    seen = [n for (step, size, _), samples in batches.items() if final[step]["size"] == size for n in samples]
    order = list(DistributedSampler(range(2048), 1, 0))
    assert sorted(seen[:2048]) == sorted(order[: len(seen)])


@pytest.mark.thorough
@pytest.mark.parametrize("lost", [0, 1])
def test_a_job_with_no_folder_says_that_it_would_start_over_and_that_it_does(tmp_path, lost):
    flags = "--nnodes=1:2", f"--master-port={free_port()}", "--rdzv-conf=last_call_timeout=8"
    with contextlib.ExitStack() as stack:

        def node(rank):
            launcher = endospore_run(1, *flags, f"--node-rank={rank}")
            return stack.enter_context(Run(tmp_path, launcher, "--no-folder", faults=["0:forward:4:hold"]))

        runs = [node(0), node(1)]
        wait_for(lambda: all("would start from the beginning" in run.output for run in runs))
        wait_for((tmp_path / "fault-0").exists)
        runs[lost].process.kill()
        wait_for(lambda: not is_alive(runs[0].trace("start", lost)[0]["pid"]))
        if lost == 0:
            node(0)
        else:
            (tmp_path / "go-0").touch()
        survivor = runs[1 - lost].finish()
    assert survivor.output.count("the job starts from the beginning") == 1
    assert survivor.commits(0) == [1, 2, 3, *range(1, 13)]


def test_a_launcher_with_other_flags_is_turned_away_and_a_lone_head_gives_up(tmp_path):
    common = "--nnodes=2", f"--master-port={free_port()}"
    with Run(tmp_path, endospore_run(1, *common, "--node-rank=0")) as head:
        stranger = Run(tmp_path, endospore_run(1, *common, "--node-rank=1", "--rdzv-id=another"))
        greedy = Run(tmp_path, endospore_run(1, "--nnodes=3", common[1], "--node-rank=1"))
        assert "ENDOSPORE_TOKEN" in stranger.finish(2).output
        assert "--nnodes 3:3" in greedy.finish(2).output
        head.process.terminate()
        head.finish(75)
    alone = Run(tmp_path, endospore_run(1, *common, "--rdzv-conf=join_timeout=0"))
    assert "only 1 of 2 nodes" in alone.finish(1).output
    assert not alone.trace("start")


def test_a_replacement_takes_the_lost_ranks_and_the_others_keep_theirs():
    membership = Membership(Rendezvous(least_nodes=2, most_nodes=3, last_call_s=5, join_timeout_s=60), 0)

    def come(name, now, workers=2):
        membership.add(Join(name, "", workers, None, (name, 1)), now)

    def nodes():
        return [(slot.node, list(slot.ranks)) for slot in membership.placement.nodes]

    come("head", 0)
    assert [membership.verdict(now) for now in (59, 60)] == ["keep", "give-up"]
    come("b", 10)
    assert [membership.verdict(now) for now in (14, 15)] == ["keep", "form"]
    come("c", 11)
    assert membership.verdict(11) == "form"
    membership.form()
    come("spare", 12)
    assert membership.verdict(100) == "keep"
    membership.remove("b", 100)
    assert membership.fill_vacancies()
    assert nodes() == [("head", [0, 1]), ("spare", [2, 3]), ("c", [4, 5])]
    membership.remove("spare", 200)
    come("small", 201, workers=1)
    assert (membership.fill_vacancies(), membership.verdict(201)) == (False, "form")
    membership.form()
    assert nodes() == [("head", [0, 1]), ("c", [2, 3]), ("small", [4])]
