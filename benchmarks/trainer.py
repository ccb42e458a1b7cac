"""What the Trainer adds to a step of about 10 ms, beside a plain loop and Lightning.

A machine's speed wanders by more than that, so each step is its own measure: the time that it spends outside
its two passes and its update is compared with the time inside them.

python benchmarks/trainer.py
"""

import logging
import queue
import tempfile
import time
import warnings
from functools import partial

import lightning
import numpy as np
import torch
from results import record
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from endospore.train import Trainer

WIDTH, BATCH, STEPS, ROUNDS = 256, 512, 300, 3
WARM_UP = 100  # Steps, in which a job spends its fixed allowance for early snapshots.


def plain(model, optimizer, loader):
    for x, y in loader:
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def ours(model, optimizer, loader, folder=None):
    trainer = Trainer(model, loss_fn=functional.cross_entropy, optimizer=optimizer, folder=folder)
    trainer.fit(loader, epochs=1, progress=False)


def ours_with_folder(model, optimizer, loader):
    with tempfile.TemporaryDirectory() as folder:
        ours(model, optimizer, loader, folder)


def theirs(model, optimizer, loader, **options):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder, **options)
        trainer.fit(module, loader)


CONTENDERS = {
    "plain loop": plain,
    "endospore": ours,
    "endospore, with a folder": ours_with_folder,
    "Lightning": partial(theirs, enable_progress_bar=False, enable_model_summary=False),
    "Lightning, barebones": partial(theirs, barebones=True),
}


class Descent(torch.optim.Optimizer):
    """Gradient descent that notes when the update itself begins and ends."""

    def __init__(self, parameters, note):
        super().__init__(parameters, {})
        self.note = note

    def step(self, closure=None):
        if closure:
            closure()
        self.note()
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad, alpha=0.1)
        self.note()


def turn(contender, loader):
    """Each step's time inside and outside of its work, and the last layer's weights at the end."""
    torch.manual_seed(0)
    hidden = [part for _ in range(4) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
    times = queue.SimpleQueue()  # A job would take a list for the script's state, and record it.

    def note(*_):
        times.put(time.process_time())

    model.register_forward_pre_hook(note)
    model[0].weight.register_post_accumulate_grad_hook(note)
    contender(model, Descent(model.parameters(), note), loader)
    moments = [times.get() for _ in range(times.qsize())]
    spans = np.diff(moments[4 * WARM_UP - 1 :]).reshape(STEPS, 4)  # Between steps, passes, between, update.
    return np.stack([spans[:, 1::2].sum(1), spans[:, ::2].sum(1)], 1), model[-1].weight


def main():
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    shape = (WARM_UP + STEPS, BATCH)
    loader = DataLoader(TensorDataset(torch.randn(*shape, WIDTH), torch.randint(10, shape)), batch_size=None)
    turns = [{name: turn(contender, loader) for name, contender in CONTENDERS.items()} for _ in range(ROUNDS)]
    lengths = {}
    for name in CONTENDERS:
        inside, outside = np.concatenate([found[name][0] for found in turns]).T
        lengths[name] = np.array([1 + outside.sum() / inside.sum(), np.median(1 + outside / inside)])
        overhead, usual = 100 * (lengths[name] / lengths["plain loop"] - 1)
        print(
            f"{name:26} work {1000 * inside.mean():.1f} ms, the rest {1000 * outside.mean():.2f} ms, "
            f"overhead {overhead:.1f}% ({usual:.1f}% on the median step), "
            f"same weights: {torch.equal(turns[0][name][1], turns[0]['plain loop'][1])}"
        )
    relative = {name: 100 * length[0] / lengths["plain loop"][0] for name, length in lengths.items()}
    record("A training step of 10 ms", "% of a plain loop's time", relative)


if __name__ == "__main__":
    main()
