"""Writes to bulk state that its version counters miss, and that no sample or audit has come upon."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import endospore as es
from endospore.pytorch.state.aliases import ALIASES
from endospore.pytorch.state.fingerprints import Fingerprinter
from endospore.pytorch.state.readback import Readback
from endospore.recovery.state.snapshots import Snapshots
from tests.recovery.runs import Run, endospore_run

PLAIN = {
    "data": lambda tensor: tensor.data,
    "data of a view": lambda tensor: tensor.detach()[:600].data,
    "view of data": lambda tensor: tensor.data[:600],
    "data twice": lambda tensor: tensor.data.data,
    "numpy": lambda tensor: tensor.detach().numpy(),
    "view of numpy": lambda tensor: tensor.numpy(force=True)[:600],
    "numpy of a column": lambda tensor: tensor.detach()[:, 2:400:2].numpy(),
    "asarray": lambda tensor: np.asarray(tensor.detach()),
    "through numpy and back": lambda tensor: torch.from_numpy(tensor.detach().numpy()),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()),
    "capsule": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.detach())),
}
SHARDED = {
    "data": lambda tensor: tensor.data,
    "local": lambda tensor: tensor.to_local().detach(),
    "local of detached": lambda tensor: tensor.detach().to_local(),
    "local of data": lambda tensor: tensor.data.to_local(),
    "data of local": lambda tensor: tensor.to_local().data,
    "numpy of local": lambda tensor: tensor.to_local().detach().numpy(),
}


def fingerprinter(tensor):
    taker = Fingerprinter(lambda: {"model": [tensor]})
    return lambda: taker.take(Readback(), audit=False)


def check_each_way(ways, make):
    for name, way in ways.items():
        for made in ("before the first boundary", "before this boundary", "in the step"):
            take = fingerprinter(tensor := make())
            alias = way(tensor) if made == "before the first boundary" else None
            take()
            alias = way(tensor) if made == "before this boundary" else alias
            before = take()
            way(tensor).sum()
            assert before.looks_unchanged(), (name, made)
            alias = way(tensor) if alias is None else alias
            if type(alias) in (torch.Tensor, np.ndarray):
                alias[300, 100] += 1
            else:
                alias.clamp_(max=2)
            del alias
            assert not before.looks_unchanged() and take().looks_unchanged(), (name, made)
            assert not ALIASES.are_arrays_held, (name, made)


def test_a_write_through_any_alias_shows_and_a_read_does_not():
    with es.Job(None):
        check_each_way(PLAIN, lambda: torch.zeros(700, 400))
        check_each_way(PLAIN, lambda: nn.Parameter(torch.zeros(700, 400)))
        mesh = init_device_mesh("cpu", (1,))
        check_each_way(
            SHARDED, lambda: nn.Parameter(distribute_tensor(torch.zeros(700, 400), mesh, [Shard(0)]))
        )


@pytest.mark.thorough
def test_aliases_behave_as_they_do_without_a_job():
    weight, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    stock = dict(vars(torch.Tensor)), torch.to_dlpack
    with es.Job(None):
        before = fingerprinter(weight)()
        product = (other * weight.data).sum()
        other.data.add_(1), torch.ones(2).numpy().fill(0)
        assert before.looks_unchanged()
        weight.data[0] = 1
        product.backward()  # Autograd still does not see the write.
        with torch.inference_mode():
            assert weight.data.sum() == 2
        half = torch.ones(2, 3, dtype=torch.bfloat16).T
        shared = torch.from_dlpack(half)
        assert (shared.dtype, shared.stride(), shared.data_ptr()) == (half.dtype, (1, 3), half.data_ptr())
        assert half.untyped_storage().resizable() and not hasattr(half, "__cuda_array_interface__")
        assert torch.eye(2).to_sparse().data.is_sparse and nn.LazyLinear(2).weight.data.numel() == 0
        with pytest.raises(RuntimeError, match="requires grad"):
            weight.numpy()

        def both(x):
            return weight.data * x.data + torch.from_numpy(x.numpy())

        assert torch.compile(both, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]
        sharded = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
        assert torch.compile(lambda x: x.to_local() * 2, backend="eager", fullgraph=True)(sharded).sum() == 4
    assert all(
        vars(torch.Tensor)[name] is stock[0][name] for name in ("__dlpack__", "__cuda_array_interface__")
    )
    assert {"data", "numpy"}.isdisjoint(vars(torch.Tensor)) and torch.to_dlpack is stock[1]


@pytest.mark.thorough
def test_a_kill_after_such_a_write_returns_to_the_snapshot_and_one_after_a_read_does_not(tmp_path):
    faults = [f"1:{step}" for step in (3, 6, 9, 12, 15, 17)]
    script = Path(__file__).with_name("late_changes.py")
    with Run(tmp_path, endospore_run(2, "--max-restarts=9"), script=script, faults=faults).finish() as run:
        once = {"weight": [1], "shared": [1], "queue": [1, 1, 1]}
        assert run.digests() == {0: once, 1: once}
        assert [source for source, _ in run.recoveries()] == ["snapshot"] * 5 + ["live"]
        assert all(event["exact"] for event in run.events("recovered"))


@pytest.mark.thorough
def test_an_array_is_not_handed_out_while_a_snapshot_is_copied(monkeypatch):
    """A write through it could be undone before the copy is checked."""
    order, exported, write = [], threading.Event(), Snapshots.write

    def slowly(*args, **kwargs):
        exported.wait(0.2)
        seal = write(*args, **kwargs)
        order.append("copied")
        return seal

    monkeypatch.setattr(Snapshots, "write", slowly)
    with es.Job(None, recovery=es.RecoveryConfig(snapshot_every=1)) as job:
        job.ignore("order")
        job.protect(table=(table := torch.zeros(9 << 20)))
        for step in job.steps(range(1)):
            with step:
                table.numpy()
                order.append("exported")
                exported.set()
    assert order[:2] == ["copied", "exported"]


def test_a_jobs_own_views_are_no_aliases_under_a_default_device():
    with es.Job(None) as job, torch.device("cpu"):
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(range(2)):
            with step:
                optimizer.step()
            assert not ALIASES.are_arrays_held
