"""Fits and predicts with samplers that the trainer does not know, and writes down each rank's samples.

custom_sampling.py FOLDER [STEP SIGNAL]
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

import endospore as es
from endospore.train import LambdaCallback, Trainer


class Shuffled(Sampler):
    def __init__(self, indices, generator=None):
        self.indices, self.generator = list(indices), generator

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return (self.indices[at] for at in torch.randperm(len(self), generator=self.generator))


class Model(nn.Linear):
    def forward(self, x):
        seen.extend(x.flatten().tolist())
        return super().forward(x).sum() if self.training else x


def strike(run):
    global step
    step, marker = run.cur_step_num, Path(sys.argv[1], f"struck-{sys.argv[2]}")
    if rank == 0 and step == int(sys.argv[2]) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.Signals[sys.argv[3]])


def note(samples):
    with Path(sys.argv[1], f"steps-{rank}").open("a") as file:
        print([step, samples], file=file)


def predicted(trainer, loader):
    return trainer.predict(rows if isinstance(loader, list) else loader).flatten().tolist()


found, rank, rows = {}, int(os.environ["RANK"]), torch.arange(12.0)[:, None]
torch.manual_seed(rank)
loaders = {
    "sampler": DataLoader(rows, 2, sampler=Shuffled(range(12))),
    "generator": DataLoader(rows, 2, sampler=Shuffled(range(12), torch.Generator().manual_seed(rank))),
    "batches": DataLoader(rows, batch_sampler=[[0], [1, 2, 3], [4, 5], [6], [7, 8, 9], [10, 11]]),
    "list": list(rows.split(2)),
    "own list": list(rows[rank::2].split(2)),
    "own share": DataLoader(rows, 2, sampler=Shuffled(range(rank, 12, 2))),
    "own data": DataLoader(rows[rank::2], 2, sampler=Shuffled(range(6))),
}
if sys.argv[2:]:
    model, seen, loader = Model(1, 1), [], loaders["sampler"]
    trainer = Trainer(model, optimizer=torch.optim.SGD(model.parameters(), 0.0), folder=f"{sys.argv[1]}/run")
    model.register_forward_pre_hook(lambda _, inputs: note(inputs[0].flatten().tolist()))
    trainer.fit(loader, epochs=2, callbacks=LambdaCallback(on_train_step_begin=strike))
    sys.exit()
for name, loader in loaders.items():
    with es.Job(None):
        model, seen = Model(1, 1), []
        trainer = Trainer(model, optimizer=torch.optim.SGD(model.parameters(), 0.0))
        trainer.fit(loader, epochs=2)
        found[name] = {"fit": seen.copy(), "predict": predicted(trainer, loader)}
Path(sys.argv[1], f"found-{rank}.json").write_text(json.dumps(found))
