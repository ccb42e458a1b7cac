"""A job's process group passes for torch's own, and says so when torch is not what it was written for."""

import re
import threading
import types
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import batch_isend_irecv
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

import endospore as es
from endospore.pytorch.comm import group as groups
from endospore.pytorch.patching import patch
from tests.recovery.runs import Run, endospore_run, wait_for


def test_a_kill_beside_an_async_save_returns_to_before_that_save(tmp_path):
    with Run(tmp_path, endospore_run(2), script=Path(__file__).with_name("group_calls.py")).finish() as run:
        assert run.recoveries() == [("snapshot", 1)] and len(run.trace("start", 0)) == 1
        for step in (2, 4, 6):
            saved = es.load(tmp_path / f"dcp-{step}")
            assert saved["weight"].tolist() == [[-step] * 4] and saved["rank-0"] == saved["rank-1"] == step


def test_a_group_answers_what_libraries_ask():
    with es.Job(None, backend="gloo", recovery=es.RecoveryConfig(timeout_s=77)):
        world, cpu = dist.group.WORLD, torch.device("cpu")
        assert dist.get_backend() == world._get_backend_name() == world._get_backend(cpu).name() == "gloo"
        assert dist.get_backend_config() == "cpu:gloo,cuda:gloo" and cpu in world._device_types
        assert not world._get_backend(cpu).supports_tensor_alloc(cpu)
        world.get_group_store().set("key", "value")
        assert world.get_group_store().get("key") == b"value"
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.block_current_stream()
        work.synchronize()
        assert work.is_completed() and work.exception() is None
        assert dist.new_group()._get_backend(cpu).options._timeout == timedelta(seconds=77)
        with pytest.raises(es.UsageError, match="symmetric memory"):
            torch._C._distributed_c10d._SymmetricMemory.rendezvous(torch.ones(1), world.group_name)


def test_an_operation_has_its_future_whether_that_is_asked_for_before_or_after_its_end():
    with es.Job(None, backend="gloo"):
        early, late = (dist.all_reduce(torch.full((2,), value), async_op=True) for value in (1.0, 2.0))
        doubled = early.get_future().then(lambda done: 2 * done.value()[0])
        late.wait()
        assert doubled.wait().tolist() == late.get_future().wait()[0].tolist() == [2.0, 2.0]


def test_operations_with_no_future_share_threads_which_end_with_the_job():
    def waiters():
        return [thread for thread in threading.enumerate() if thread.name == "endospore-wait"]

    before, out = waiters(), torch.empty(2)
    with es.Job(None, backend="gloo"):
        for value in range(50):
            dist.reduce_scatter(out, [torch.full((2,), float(value))])
            assert out.tolist() == [value] * 2
        assert len(waiters()) - len(before) < 10
    wait_for(lambda: set(waiters()) <= set(before))


def test_a_new_groups_settings_reach_its_communicator_which_goes_when_it_is_destroyed():
    with es.Job(None, backend="gloo"):
        group = dist.new_group([0], timeout=timedelta(seconds=9))
        dist.barrier(group, device_ids=[0])
        pool = group.manager._pool
        options = pool.get(group.spec.name)._connection(None).backend.options
        assert (options._timeout.seconds, options.global_ranks_in_group) == (9, [0])
        assert options.group_name == group.group_name
        c10d._set_pg_timeout(timedelta(seconds=5), group)
        assert options._timeout.seconds == group.spec.timeout.seconds == 5
        dist.destroy_process_group(group)
        wait_for(lambda: [communicator.spec.name for communicator in pool.all()] == ["world"])
        assert not group.manager.failed


def test_batch_isend_irecv_is_one_operation_under_nccl_however_it_was_imported(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    with es.Job(None, backend="gloo"):
        group, routed = dist.new_group([0]), []
        monkeypatch.setattr(group, "spec", groups.GroupSpec("pair", 0, 2, "nccl", timedelta(seconds=1)))
        monkeypatch.setattr(group.manager, "route", lambda collective: routed.append(collective) or "work")
        monkeypatch.setattr(c10d, "_check_not_self_rank", lambda *_: None, raising=False)
        tensor = torch.ones(1).as_subclass(OnGpu)
        works = batch_isend_irecv([dist.P2POp(op, tensor, 0, group) for op in (dist.isend, dist.irecv)])
    assert works == ["work"] and [[part.name for part in one.parts] for one in routed] == [["send", "recv"]]


def test_a_worker_that_sees_one_gpu_takes_it_unless_another_has(monkeypatch):
    store, gpu = dist.HashStore(), types.SimpleNamespace(uuid="a")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    device = groups.choose_device("nccl", 3)
    assert device == torch.device("cuda", 0)
    groups.claim_device(device, 3, store)
    groups.claim_device(device, 3, store)  # Its replacement.
    with pytest.raises(es.UsageError, match="a GPU for each worker"):
        groups.claim_device(device, 2, store)
    gpu.uuid = "b"
    groups.claim_device(device, 2, store)


@pytest.mark.parametrize(
    ("owner", "name", "new", "said"),
    [
        (DistributedDataParallel, "_ddp_init_helper", None, "_ddp_init_helper, which is gone"),
        (DistributedDataParallel, "_set_static_graph", lambda self, mode: 0, r"now takes \(self, mode\)"),
        (c10d, "_new_process_group_helper", lambda rank, size, ranks, backend: 0, r"now takes \(rank, size"),
        (DistributedDataParallel, "_ddp_init_helper", lambda self: 0, "_by_size, which is no longer called"),
    ],
)
def test_a_job_does_not_open_on_a_torch_that_its_patches_do_not_fit(monkeypatch, owner, name, new, said):
    monkeypatch.setattr(owner, name, new) if new else monkeypatch.delattr(owner, name)
    with pytest.raises(es.UsageError, match=f"{said}.* in torch {re.escape(torch.__version__)}"):
        es.Job(None)
    assert not dist.is_initialized()


def test_a_patch_on_top_of_another_sees_torchs_signature():
    def wrapper(original, *args):
        return original(*args) + 1

    module = types.ModuleType("module")
    module.add = lambda left, right: left + right
    with patch(module, "add", wrapper), patch(module, "add", wrapper, takes=("left", "right")):
        assert module.add(1, 2) == 5
    assert module.add(1, 2) == 3
