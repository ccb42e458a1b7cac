"""A DDP script that changes its state in another unusual way at every third step, before the update."""

import argparse
import json
import os
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import endospore as es

AT = 1000  # No fingerprint's sample has this element.


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.array = np.zeros(300_000, np.float32)
        self.register_buffer("shared", torch.from_numpy(self.array))
        self.register_buffer("queue", torch.zeros(300_000))
        self.weight = nn.Parameter(torch.zeros(300_000))


WAYS = {
    "numpy": lambda bank: bank.weight.detach().numpy(),
    "asarray": lambda bank: np.asarray(bank.queue),
    "dlpack": lambda bank: np.from_dlpack(bank.queue),
    "buffer's data": lambda bank: bank.queue.data,
    "array from before the job": lambda bank: bank.array,
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fault", action="append", default=[])
    args = parser.parse_args()
    torch.manual_seed(0)
    bank = Bank()
    job = es.Job(args.folder / "run", recovery=es.RecoveryConfig(snapshot_every=100))
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in job.steps([torch.ones(2, 4)], total=3 * len(WAYS) + 2):
        with step:
            if step.number % 3 == 0:
                way = list(WAYS.values())[step.number // 3 - 1]
                way(bank)[AT + step.number] += 1
            bank.weight.detach().numpy().sum()  # Reading is no change.
            fault = f"{job.rank}:{step.number}"
            if fault in args.fault and not (marker := args.folder / f"fault-{fault}").exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            model(step.batch).square().mean().backward()
            optimizer.step()
    changed = {name: tensor[tensor != 0].tolist() for name, tensor in bank.state_dict().items()}
    with (args.folder / "trace.jsonl").open("a") as file:
        file.write(json.dumps({"what": "end", "rank": job.rank, "digest": changed}) + "\n")


if __name__ == "__main__":
    main()
