"""What a job costs a device: waits and kernel launches a step, and its copies to the host."""

import os
import threading
import tracemalloc
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn

import endospore as es
from endospore.pytorch.comm.group import world_spec
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.readback import Readback
from endospore.recovery.hostmem.slots import MemorySlots, new_memory
from endospore.recovery.runtime import peer_transfer
from tests.nccl import gpu
from tests.nccl.cpu_kernels import CpuKernels, compute_on_every_thread
from tests.nccl.harness import on_gpu, run

STEPS = 8


def build(layout, depth=2):
    torch.backends.cudnn.enabled = False
    layers = [nn.Linear(8, 8), nn.BatchNorm1d(8), *(nn.Linear(8, 8) for _ in range(depth))]
    model = nn.Sequential(*layers).cuda()
    if layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (model[0], model):
            fully_shard(part)
    return nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_gpu(ranks=2)
def test_a_step_waits_for_a_busy_device_once(layout):
    """With a snapshot at each boundary, and an audit at the first ones."""
    compute_on_every_thread()
    job = es.Job(None, recovery=es.RecoveryConfig(snapshot_every=1))
    with CpuKernels():
        model = build(layout)
        rate, scaler = torch.tensor(0.01).cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
        running, weights, losses, waits = torch.zeros(()).cuda(), torch.ones(8).cuda(), [], []
        batch = torch.randn(4, 8).cuda()
        for step in job.steps(range(14)):
            with step:
                optimizer.zero_grad()
                loss = (model(batch) * weights).square().mean()
                step.report(loss=loss, twice=2 * loss)
                scaler.scale(loss).backward()
                gpu.occupy(0.02)
                scaler.step(optimizer)
                scaler.update()
                dist.all_reduce(loss := loss.detach())
                running += loss
                losses.append(loss)
                step.report(running=running)
                gpu.occupy(0.02)
            waits.append(gpu.count("main_syncs"))
    job.close()
    # The first update has its state checked for saving, and DDP times its first ten steps by events.
    counted = waits[10 if layout == "ddp" else 1 :]
    assert [after - before for before, after in pairwise(counted)] == [1] * (len(counted) - 1)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_gpu(ranks=2)
def test_the_jobs_kernels_do_not_grow_with_each_parameter(layout):
    job = es.Job(None, recovery=es.RecoveryConfig(snapshot_every=1000))
    with CpuKernels():
        model = build(layout, depth=98)
        optimizer = torch.optim.SGD(model.parameters(), foreach=True)
        model(torch.ones(4, 8).cuda()).sum().backward()
    with gpu.counting() as plain:
        optimizer.step()
    readable()
    job.protect(model=model, optimizer=optimizer)
    loss, launches = torch.tensor(1.0).cuda(), []
    for step in job.steps(range(STEPS)):
        with step:
            step.report(loss=loss)
            optimizer.step()
        launches.append(gpu.count("launches"))
    job.close()
    added = min(b - a for a, b in pairwise(launches)) - plain["launches"]
    print(f"{added} launches a step for 200 parameters")
    assert 0 < added <= 20


def readable():
    """Kernels that do nothing leave any bits in their outputs. Read those as zeros."""
    add = Readback.add
    Readback.add = lambda self, tensor: add(self, tensor) and (lambda: torch.zeros_like(tensor, device="cpu"))


@on_gpu
def test_snapshots_go_to_pinned_memory_beside_the_step():
    compute_on_every_thread()
    job = es.Job(None, recovery=es.RecoveryConfig(snapshot_every=1))
    model = nn.Linear(64, 64).cuda()
    optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
    with CpuKernels():
        for step in job.steps([torch.ones(64)] * STEPS):
            with step:
                optimizer.zero_grad()
                model(step.batch.cuda()).sum().backward()
                optimizer.step()
            counts.append({name: gpu.count(name) for name in gpu.COUNTERS})
    job.close()
    assert counts[-1]["registrations"] == 2
    assert counts[-1]["pageable_copies"] == counts[0]["pageable_copies"]
    assert counts[-1]["pinned_copies"] - counts[-2]["pinned_copies"] >= 4


@pytest.mark.parametrize("on_host", [True, False])
@on_gpu
def test_a_transfer_between_devices_holds_a_few_chunks_on_the_host(on_host):
    peer_transfer.CHUNK_BYTES = 16 << 20
    store, memory, nbytes = dist.HashStore(), new_memory(), 256 << 20
    comms = [CommManager(lambda: store, world_spec(rank, 2, "gloo", 60)) for rank in range(2)]
    for comm in comms:
        comm.connect(1)
    values = torch.arange(nbytes // 4, dtype=torch.int32)
    donor, receiver = {"weights": values.cuda()}, {"weights": torch.empty_like(values, device="cuda")}
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Each thread carries one piece.
    tracemalloc.start()
    sending = threading.Thread(
        target=peer_transfer.send, args=(comms[0], capture(donor), [1], MemorySlots(memory))
    )
    sending.start()
    assert peer_transfer.receive(comms[1], receiver, 0, MemorySlots(memory) if on_host else None)
    sending.join()
    chunks = tracemalloc.get_traced_memory()[1] / peer_transfer.CHUNK_BYTES
    assert chunks < 7.5, chunks  # Of 16: three at each end, and half of one for each thread.
    assert torch.equal(receiver["weights"].cpu(), values)
    for comm in comms:
        comm.close()


@on_gpu(ranks=2)
def test_a_bad_step_rebuilds_no_communicator():
    job, spoilt = es.Job(None), []
    job.ignore("spoilt", "inits")
    with CpuKernels():
        model, inits = build("ddp"), set()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps([torch.randn(4, 8).cuda()] * 4):
            with step:
                optimizer.zero_grad()
                is_bad = step.number == 3 and not spoilt and not spoilt.append(step.number)
                (model(step.batch).square().mean() * (torch.nan if is_bad and job.rank else 1)).backward()
                optimizer.step()
            assert step.committed != is_bad
            inits.add((gpu.count("inits"), gpu.count("aborts")))
    job.close()
    assert spoilt and len(inits) == 1


@on_gpu
def test_an_update_in_a_graph_is_refused():
    with es.Job(None):
        optimizer = torch.optim.SGD(nn.Linear(2, 2).cuda().parameters())
        gpu.switch("capturing", 1)
        with pytest.raises(es.UsageError, match="CUDA graph"):
            optimizer.step()
        gpu.switch("capturing", 0)


LOSES_ITS_DEVICE = """
import pathlib, torch, endospore as es
from tests.nccl import gpu
from tests.nccl.cpu_kernels import CpuKernels
job = es.Job(None)
model = torch.nn.Linear(2, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with CpuKernels():
    for step in job.steps(range(4)):
        with step:
            optimizer.step()
        if (job.rank, step.number) == (1, 2) and not (once := pathlib.Path("struck")).exists():
            once.touch()
            gpu.switch("device_error", 710)
"""


def test_a_device_error_at_a_boundary_gets_a_replacement(tmp_path):
    (script := tmp_path / "train.py").write_text(LOSES_ITS_DEVICE)
    output = run(script, ranks=2)
    assert "has lost its device" in output and "recovered in" in output
