"""Several ranks under the launcher, which exchange real data."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

import endospore as es
from endospore.events import EventReader
from tests.nccl import gpu
from tests.nccl.harness import HERE, on_gpu, run
from tests.recovery.test_kept_groups import GRID, check_grid


def events(folder, name):
    return [event for event in EventReader(Path(folder)).read() if event["event"] == name]


def once(folder, name):
    """True in the first process that asks."""
    if is_first := not (mark := Path(folder, name)).exists():
        mark.touch()
    return is_first


@pytest.mark.parametrize(
    ("layout", "ranks", "strikes"),
    [
        ("ddp", 2, ["0:forward:3", "0:connect:0", "1:backward:5", "1:update:7"]),
        ("fsdp", 2, ["1:forward:3", "1:connect:0", "0:backward:5", "0:update:7"]),
        ("hsdp", 4, ["3:backward:3", "3:connect:0", "0:forward:6"]),
    ],
)
def test_kills_and_a_second_fault_in_a_recovery_leave_the_same_bits(tmp_path, layout, ranks, strikes):
    digests = []
    for out, planned in ((tmp_path / "clean", []), (tmp_path / "struck", strikes)):
        out.mkdir()
        run(HERE / "train.py", out, layout, *planned, ranks=ranks, timeout_s=280)
        digests.append([(out / f"digest-{rank}").read_text() for rank in range(ranks)])
    assert sorted(path.name for path in out.glob("*:*")) == sorted(strikes)
    assert [fault["ranks"] for fault in events(out / "run", "fault")] == [[int(s[0])] for s in strikes]
    assert not events(out / "run", "restart")
    assert digests[0] == digests[1]
    losses = [step["metrics"]["loss"] for step in events(tmp_path / "clean" / "run", "step")]
    assert 0 < losses[-1] < losses[0]


def test_idle_groups_outlast_faults_and_no_gloo_mesh_is_made(tmp_path):
    run(GRID, tmp_path, ranks=4)
    assert not any(commit["meshes"] for commit in check_grid(tmp_path))
    assert "live" in {event["source"] for event in events(tmp_path / "run", "recovered")}


@on_gpu(ranks=3, deadline_s=120)
def test_a_mesh_is_joined_by_members_that_do_not_use_it_or_have_destroyed_it():
    with es.Job(None) as job:
        for group in (dist.new_group(), dist.new_group(backend="gloo")):
            if job.rank == 0:
                time.sleep(0.5)
                dist.send(torch.ones(1), 1, group)
            elif job.rank == 1:
                assert dist.recv(got := torch.zeros(1), 0, group) == 0 and got.item() == 1
            dist.destroy_process_group(group)


@on_gpu(ranks=2, deadline_s=120)
def test_the_rank_with_the_slow_or_hung_device_is_blamed(tmp_path):
    """Every host issues at once. Rank 1 is to blame, where a tie would name rank 0."""
    folder = f"{tmp_path}/run"
    with es.Job(folder, recovery=es.RecoveryConfig(hang_timeout_s=5, doctor_s=None)) as job:
        x, side = torch.ones(2).cuda(), torch.cuda.Stream()
        job.ignore("x")
        for step in job.steps(range(14)):
            with step:
                if job.rank == 1:
                    gpu.occupy(3600 if step.number == 13 and once(tmp_path, "hung") else 0.3)
                dist.all_reduce(x)
                with torch.cuda.stream(side):  # As FSDP2 gathers.
                    gpu.occupy(0.3 * job.rank)
                    dist.all_reduce(x)
                torch.cuda.current_stream().wait_stream(side)
                gpu.occupy(0.3 * job.rank)
                dist.all_reduce(x)
    if job.rank == 0:
        assert {event["rank"] for event in events(folder, "straggler")} == {1}
        assert [(fault["kind"], fault["ranks"]) for fault in events(folder, "fault")] == [("hang", [1])]


@pytest.mark.parametrize("killed_in", [1, 3])
@on_gpu(ranks=2, deadline_s=120)
def test_dtensors_generator_is_broadcast_once_whatever_is_replaced(tmp_path, killed_in):
    with es.Job(f"{tmp_path}/run", recovery=es.RecoveryConfig(hang_timeout_s=20, doctor_s=None)) as job:
        torch.manual_seed(7 + job.rank)
        mesh = dist.init_device_mesh("cuda", (2,))
        x, issued = DTensor.from_local(torch.ones(4).cuda(), mesh, [Replicate()]), []
        job.ignore("x", "issued")
        dist.group.WORLD.manager.listeners.append(lambda collective: issued.append(collective.name))
        for step in job.steps(range(4)):
            with step:
                issued.clear()
                torch.nn.functional.dropout(x, 0.5)
                assert issued == ["broadcast"] * (step.number == 1)
                if (job.rank, step.number) == (1, killed_in) and once(tmp_path, "killed"):
                    os.kill(os.getpid(), signal.SIGKILL)
        assert torch.cuda.initial_seed() == 7
    if job.rank == 0:
        assert [fault["ranks"] for fault in events(f"{tmp_path}/run", "fault")] == [[1]]


@on_gpu(ranks=3, deadline_s=120)
def test_two_members_of_a_group_send_to_each_other_without_the_third(tmp_path):
    """Rank 2 dies while rank 1 is inside NCCL's call, connecting to it for a batch."""
    with es.Job(f"{tmp_path}/run", recovery=es.RecoveryConfig(hang_timeout_s=20, doctor_s=None)) as job:
        group, last_two = dist.new_group(), dist.new_group([1, 2])
        dist.all_reduce(torch.ones(1).cuda(), group=group)
        other = 3 - job.rank
        for step in job.steps(range(3)):
            with step:
                if job.rank == 0:
                    continue
                if (job.rank, step.number) == (2, 1) and once(tmp_path, "killed"):
                    time.sleep(2)
                    os.kill(os.getpid(), signal.SIGKILL)
                mine = torch.tensor([10.0 * step.number + job.rank]).cuda()
                got = [torch.zeros(1).cuda(), torch.zeros(1).cuda(), torch.zeros(1), torch.zeros(1)]
                pair = [
                    dist.P2POp(dist.isend, mine, other, group),
                    dist.P2POp(dist.irecv, got[0], other, group),
                ]
                for work in dist.batch_isend_irecv(pair):
                    work.wait()
                for sender in (1, 2):
                    if job.rank == sender:
                        dist.send(mine, other, group)
                        dist.send(mine.cpu(), other, group)
                        dist.send(mine.cpu(), other, last_two)
                    else:
                        dist.recv(got[1], other, group)
                        dist.recv(got[2], other, group)
                        assert dist.recv(got[3], group=last_two) == other
                assert [tensor.item() for tensor in got] == [10 * step.number + other] * 4
    if job.rank == 0:
        assert [fault["ranks"] for fault in events(f"{tmp_path}/run", "fault")] == [[2]]
