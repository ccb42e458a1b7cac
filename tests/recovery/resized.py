"""Reads two epochs of each kind of loader, in a job of its own, and writes down what the ranks were given.

resized.py FOLDER KIND... [--steps=LAST] [--batch-size=SIZE] [--fault=RANK:STEP]...
"""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import data

import endospore as es

SAMPLES = 96


class Strided(data.Sampler):
    """Has its share as a list, so nothing but its indices tells how it was made."""

    def __init__(self, rank, size):
        self.share = list(range(rank, SAMPLES, size))

    def __len__(self):
        return len(self.share)

    def __iter__(self):
        return (self.share[at] for at in torch.randperm(len(self.share)).tolist())


class Buckets:
    """Batches of one, two and three samples, which must not be mixed."""

    def __init__(self, rank, size):
        whole = [
            range(at + n * (n - 1) // 2, at + n * (n + 1) // 2) for n in (1, 2, 3) for at in range(0, 72, 6)
        ]
        whole += [range(at, at + 2) for at in range(72, SAMPLES, 2)]
        self.share = [list(batch) for batch in whole[rank::size]]

    def __iter__(self):
        return iter(self.share)


class Stream(data.IterableDataset):
    def __init__(self, rank=0, size=1):
        self.rank, self.size = rank, size

    def __iter__(self):
        worker, share = data.get_worker_info(), range(self.rank, SAMPLES, self.size)
        return iter(share[worker.id :: worker.num_workers] if worker else share)


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        torch.rand((), generator=self.generator)
        return index


def make(kind, rank, size):
    words, rows, loader = kind.split("-"), range(SAMPLES), data.DataLoader
    options = {"num_workers": 2, "persistent_workers": True} if "workers" in words else {}
    if "stateful" in words and "accelerate" not in words:
        from torchdata.stateful_dataloader import StatefulDataLoader as loader
    if "accelerate" in words:
        from accelerate import Accelerator, data_loader

        Accelerator(cpu=True)
        if "buckets" in words:
            whole = loader(rows, batch_sampler=Buckets(0, 1).share)
        else:
            whole = loader(
                Stream() if "stream" in words else Noisy(), flags.batch_size, "stream" not in words, **options
            )
        return data_loader.prepare_data_loader(
            whole,
            put_on_device=True,
            rng_types=["generator"],
            dispatch_batches="dispatched" in words,
            use_stateful_dataloader="stateful" in words,
        )
    if "distributed" in words:
        sampler = data.DistributedSampler(rows, size, rank) if size > 1 else None
        return loader(rows, 2, sampler is None, sampler, **options)
    if "unbatched" in words:
        return loader(rows, None, sampler=Strided(rank, size))
    if "buckets" in words:
        return loader(rows, batch_sampler=Buckets(rank, size), **options)
    if "stream" in words:
        return loader(Stream(rank, size), 2)
    if "subset" in words:
        return loader(data.Subset(rows, rows[rank::size]), 2)
    if "range" in words:
        return range(12)
    strided = loader(rows, flags.batch_size, sampler=Strided(rank, size), **options)
    next(iter(strided))  # A look at the data, which starts persistent workers.
    return strided


def read(kind):
    with es.Job(flags.folder / kind) as job:
        # Accelerate starts a stateful loader's workers before it has made the ranks' orders agree.
        torch.manual_seed(0 if "stateful" in kind else job.rank)
        epochs = [[], []]
        for step in job.steps(make(kind, job.rank, job.world_size), total=flags.steps, epochs=2):
            with step:
                marker = flags.folder / f"struck-{job.rank}:{step.number}"
                if f"{job.rank}:{step.number}" in flags.fault and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                given = torch.zeros(SAMPLES, dtype=torch.int64)
                given[step.batch] = 1
                dist.all_reduce(given)
                epochs[step.epoch] += torch.arange(SAMPLES).repeat_interleave(given).tolist()
        if job.rank == 0:
            (flags.folder / f"{kind}.json").write_text(json.dumps(epochs))


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("kinds", nargs="+")
parser.add_argument("--steps", type=int)
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--fault", action="append", default=[])
flags = parser.parse_args()
for name in flags.kinds:
    read(name)
