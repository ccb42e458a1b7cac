"""A trainer class whose rank 0 keeps a weight average, and samples from it after every second step."""

import argparse
import copy
import json
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import endospore as es


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.online, self.mean = model, copy.deepcopy(model).requires_grad_(False)

    def update(self):
        for mean, online in zip(self.mean.parameters(), self.online.parameters(), strict=True):
            mean.lerp_(online.detach(), 0.5)


class Trainer:
    def __init__(self, job, args):
        self.job, self.args, self.count = job, args, 0
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        if job.rank == 0:
            self.average = Average(model)
        self.model = DistributedDataParallel(model) if job.world_size > 1 else model
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def trace(self, what, **fields):
        with (self.args.folder / "trace.jsonl").open("a") as file:
            file.write(json.dumps({"what": what, "rank": self.job.rank, **fields}) + "\n")

    def strike(self, place, step):
        fault = f"{self.job.rank}:{place}:{step.number}"
        if fault in self.args.fault and not (marker := self.args.folder / f"fault-{fault}").exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def train(self):
        for step in self.job.steps([torch.ones(2, 4)], total=self.args.steps):
            with step:
                self.optimizer.zero_grad()
                self.model(step.batch).square().mean().backward()
                self.optimizer.step()
                self.strike("updated", step)
            self.count += 1
            if self.job.rank == 0:
                self.average.update()
                if step.committed and step.number % 2 == 0:
                    self.sample(step)
        state = getattr(self, "average", self.model).state_dict()
        self.trace("end", digest=[self.count, *(tensor.tolist() for tensor in state.values())])

    def sample(self, step):
        if not (self.args.guard_sampling and step.replayed):
            self.average.mean(torch.randn(4))
        self.strike("sampling", step)
        if not step.replayed:
            self.trace("sample", step=step.number)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--guard-sampling", action="store_true")
    parser.add_argument("--fault", action="append", default=[])
    args = parser.parse_args()
    job = es.Job(args.folder / "run", recovery=es.RecoveryConfig(snapshot_every=100))
    Trainer(job, args).train()
