"""An ordinary training script with everything that makes exact recovery hard, and faults on request.

    train.py FOLDER [--steps N] [--fault RANK:PLACE:STEP:ACTION ...]

Each fault strikes once. Every rank appends what it does to FOLDER/trace.jsonl, and its final state's
hash when it ends.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import endospore as es
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.state import training
from endospore.pytorch.state.fingerprints import Fingerprinter
from endospore.pytorch.state.readback import Readback

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument(
    "--layout", default="ddp", help="or fsdp, hsdp, tp, zero, pipeline, looped, plain, compiled"
)
parser.add_argument("--samples", type=int, help="for a world size that changes; traces each batch")
parser.add_argument("--pace", type=float, default=0, help="seconds to sleep in each step")
parser.add_argument("--loader-workers", type=int, default=0)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--snapshot-every", type=int)
parser.add_argument("--max-retries", type=int, default=es.RecoveryConfig().max_retries)
parser.add_argument("--in-run", action="store_true")
parser.add_argument("--standby", action="store_true")
parser.add_argument("--as-device", action="store_true", help="read tensors as a busy GPU's are read")
parser.add_argument("--no-folder", action="store_true")
parser.add_argument("--late-collective", action="store_true")
parser.add_argument("--bare-collective", action="store_true")
parser.add_argument("--unstorable-call", action="store_true")
parser.add_argument("--on-bad-step", default="skip")
parser.add_argument("--linger", action="store_true", help="end only once FOLDER/leave exists")
parser.add_argument("--fault", action="append", default=[])
args = parser.parse_args()
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
args.folder.mkdir(exist_ok=True)
if args.as_device:
    Readback.is_for, Readback.has_arrived = staticmethod(lambda _: True), property(lambda r: not r.is_needed)


def trace(what, **fields):
    with (args.folder / "trace.jsonl").open("a") as file:
        file.write(
            json.dumps({"what": what, "rank": rank, "size": size, "pid": os.getpid(), **fields}) + "\n"
        )


def strikes(place, number=0):
    """Carry out the fault planned for this place, if it has not struck yet. Returns whether it was a NaN."""
    for index, fault in enumerate(args.fault):
        who, where, when, action = fault.split(":")
        marker = args.folder / f"fault-{index}"
        if (int(who), where, int(when)) == (rank, place, number) and not marker.exists():
            marker.touch()
            if action.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, action))
            elif action == "hold":
                while not (args.folder / f"go-{index}").exists():
                    time.sleep(0.01)
            elif action == "hang":
                time.sleep(1000)
            elif action == "lost":
                lose_device()
            elif action != "nan":
                errors = {"bug": ZeroDivisionError, "bad": es.BadStepError, "network": dist.DistNetworkError}
                if action == "device":
                    next(model.parameters()).data.fill_(7)
                raise errors.get(action, torch.AcceleratorError)(f"planned {action}")
            return action == "nan"
    return False


def lose_device():
    """As in a broken CUDA context, this call of the job's or the script's fails, and so do all later ones."""

    def fail(*_, **__):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")

    training.device_responds = lambda: False
    CommManager.drain = Fingerprinter.take = torch.Tensor.backward = fail


class Noisy(Dataset):
    """Augments with every global generator."""

    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.x = torch.randn(size, 16, generator=generator)
        self.y = torch.randint(4, (size,), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(16) + random.random() + np.random.rand()
        return self.x[index] + 0.1 * noise, self.y[index], index


def build():
    net = nn.Sequential(
        nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 32), nn.Linear(32, 4)
    ).to(job.device)
    if args.layout in ("ddp", "zero"):
        return DistributedDataParallel(net, bucket_cap_mb=0.002)
    if args.layout == "compiled":
        return torch.compile(DistributedDataParallel(net), backend="aot_eager")
    if args.layout == "plain":
        return net
    if args.layout in ("pipeline", "looped"):
        return build_stages(net)
    shape = (2, job.world_size // 2) if args.layout == "hsdp" else (job.world_size,)
    mesh = dist.init_device_mesh(job.device.type, shape, mesh_dim_names=("copy", "part")[-len(shape) :])
    if args.layout == "tp":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        return parallelize_module(net, mesh, {"4": ColwiseParallel(), "5": RowwiseParallel()})
    for part in (net[0], net[4], net):
        dist.fsdp.fully_shard(part, mesh=mesh)
    return net


def build_stages(net):
    global schedule
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

    parts = [net[:4], net[4:]] if args.layout == "pipeline" else [net[:1], net[1:4], net[4:5], net[5:]]
    mine = {index: parts[index] for index in range(rank, len(parts), 2)}
    stages = [PipelineStage(part, index, len(parts), job.device) for index, part in mine.items()]
    if args.layout == "pipeline":
        schedule = Schedule1F1B(stages[0], 2, nn.functional.cross_entropy)
    else:
        schedule = ScheduleInterleaved1F1B(stages, 2, nn.functional.cross_entropy)
    return nn.ModuleDict({str(index): part for index, part in mine.items()})


def loss_of(x, y):
    """A pipeline runs the backward pass too, and has a loss on its last rank only."""
    x, y, losses = x.to(job.device), y.to(job.device), []
    if schedule is None:
        return nn.functional.cross_entropy(model(x), y)
    (schedule.step if model.training else schedule.eval)(*[x][rank:], target=y, losses=losses)
    return sum(losses, torch.zeros(())).detach().requires_grad_(model.training)


def evaluate(number):
    model.eval()
    total = torch.zeros((), device=job.device)
    with torch.no_grad():
        for x, y, _ in DataLoader(Noisy(16), batch_size=8):
            total += loss_of(x, y)
            strikes("call", number)
    dist.all_reduce(total)
    model.train()
    return {"loss": total.item()}


trace("start")
strikes("import")
config = es.RecoveryConfig(
    on_bad_step=args.on_bad_step,
    snapshot_every=args.snapshot_every,
    max_retries=args.max_retries,
    timeout_s=120,
)
if args.no_folder:
    job = es.Job(None, recovery=config)
else:
    job = es.Job(args.folder / "run", save_every=args.save_every, recovery=config)
name = [f"name of rank {rank}"]
dist.broadcast_object_list(name)
assert name == ["name of rank 0"]
strikes("setup")
if args.unstorable_call:
    job.call(object)
torch.manual_seed(rank if args.layout in ("ddp", "zero") else 0)
schedule = None
model = build()
strikes("built")
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(100 + rank)
if args.layout == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
notes = {"validation": [], "samples": 0}
data = Noisy(args.samples or 64 * job.world_size)
sampler = DistributedSampler(data) if job.world_size > 1 or args.samples else None
loader = DataLoader(
    data, batch_size=8, sampler=sampler, shuffle=sampler is None, num_workers=args.loader_workers
)
job.protect(model=model, optimizer=optimizer, scheduler=scheduler, notes=notes)
if args.standby:
    trace("built")
    strikes(
        "standby", sum(f'"built", "rank": {rank}' in line for line in (args.folder / "trace.jsonl").open())
    )
    job.standby()
    trace("active", has_state=bool(optimizer.state))
job.on_rollback(lambda number: trace("rollback", step=number))


def train():
    for step in job.steps(loader, total=args.steps, accumulate=2):
        with step:
            time.sleep(args.pace)
            if args.samples:
                trace(
                    "batch",
                    step=step.number,
                    samples=[n for batch in step.batches for n in batch[2].tolist()],
                )
            optimizer.zero_grad()
            for index, (x, y, _) in enumerate(step.batches, 1):
                skip_sync = args.layout in ("ddp", "zero") and index < len(step.batches)
                with model.no_sync() if skip_sync else contextlib.nullcontext():
                    loss = loss_of(x, y)
                    if strikes("forward", step.number):
                        loss = loss * float("nan")
                    step.report(loss=loss)
                    loss.backward()
                notes["samples"] += len(x) + rank
            if args.layout != "tp":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            strikes("backward", step.number)
            optimizer.step()
            strikes("update", step.number)
            if args.late_collective:
                dist.all_reduce(loss := loss.detach())
                notes["loss"] = loss.item()
            scheduler.step()
        if step.committed:
            trace("commit", step=step.number, generation=job._session.comm.generation)
            strikes("commit", step.number)
            if not step.replayed:
                trace("once", step=step.number)
            if args.bare_collective:
                dist.all_reduce(count := torch.ones((), device=job.device))
                assert count.item() == job.world_size
            if step.number % 4 == 0:
                notes["validation"].append(job.call(functools.partial(evaluate, step.number))["loss"])
                strikes("evaluated", step.number)
    while args.linger and not (args.folder / "leave").exists():
        time.sleep(0.01)


job.run(train) if args.in_run else train()
strikes("after")
digest = hashlib.sha256(
    repr((notes, optimizer.param_groups[0]["lr"], torch.rand(1), random.random())).encode()
)
for tensor in model.state_dict().values():
    digest.update(getattr(tensor, "to_local", tensor.detach)().cpu().numpy().tobytes())
trace("end", digest=digest.hexdigest())
