"""A script for the stock Lightning trainer, which does not know of endospore.

stock_lightning.py FOLDER [--with=HABIT]... [--fault=RANK:PLACE:BATCH:ACTION]... [--set=NAME=VALUE]...

BATCH counts the training batches of all epochs, from 1.
"""

import argparse
import ast
import csv
import importlib
import json
import os
import signal
import time
import warnings
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--with", action="append", default=[], dest="habits")
parser.add_argument("--fault", action="append", default=[])
parser.add_argument("--set", action="append", default=[])
flags = parser.parse_args()
habits, out = set(flags.habits), flags.folder / "out"
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
pl = importlib.import_module("pytorch_lightning" if "old-name" in habits else "lightning.pytorch")
pl.utilities.rank_zero_only.rank = rank  # The tests import Lightning before there are ranks.
warnings.simplefilter("ignore")


def strike(place):
    for fault in flags.fault:
        marker = flags.folder / f"struck-{fault}"
        number = trainer.fit_loop.epoch_loop.batch_progress.total.ready
        if fault.startswith(f"{rank}:{place}:{number}:") and not marker.exists():
            action = fault.rpartition(":")[2]
            if action != "poison":
                marker.touch()
            if action == "raise":
                raise ZeroDivisionError
            if action == "hang":
                time.sleep(600)
            if action in ("nan", "poison"):
                return torch.nan
            os.kill(os.getpid(), signal.Signals[action])
    return 1.0


class Noisy(Dataset):
    """It draws from the generator that dropout draws from."""

    def __init__(self, count, noise):
        self.x, self.noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(4), (self.x[index].sum() > 0).long(), index


class Stream(IterableDataset):
    def __iter__(self):
        yield from (row for index, row in enumerate(Noisy(28, 0.1)) if index % size == rank)


def loading():
    if "persistent" in habits:
        return {"num_workers": 1, "persistent_workers": True}
    if "generator" in habits:
        return {"generator": torch.Generator().manual_seed(1)}
    return {"num_workers": int("workers" in habits)}


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.moved = 0

    def train_dataloader(self):
        if "stream" in habits:
            return DataLoader(Stream(), 2)
        rows = Noisy(
            24 if "numbered" in habits else 14 * size,
            0.1 * (1 + self.trainer.current_epoch * ("reload" in habits)),
        )
        loader = DataLoader(rows, 2, shuffle=True, **loading())
        return [loader, DataLoader(Noisy(6 * size, 0.1), 2, shuffle=True)] if "two" in habits else loader

    def val_dataloader(self):
        return DataLoader(Noisy(12, 0.1), 2, **loading())

    test_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, _):
        self.moved += 1
        return [torch.cat(parts) for parts in zip(*batch, strict=True)] if type(batch[0]) is list else batch


class Net(pl.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        norm = nn.LayerNorm(8) if "fsdp" in habits else nn.BatchNorm1d(8)
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), norm, nn.Dropout(0.2)), nn.Linear(8, 2)
        self.accuracy, self.val_accuracy = (torchmetrics.Accuracy("multiclass", num_classes=2) for _ in "ab")
        self.automatic_optimization = "manual" not in habits
        self.outputs, self.means, self.worst = [], [], 0.0

    def configure_model(self):
        if "fsdp" in habits and not hasattr(self.body, "reshard"):
            for part in (self.body, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, index):
        with (flags.folder / f"batches-{rank}").open("a") as file:
            print(trainer.fit_loop.epoch_loop.batch_progress.total.ready, os.getpid(), file=file)
        if "numbered" in habits:
            with (flags.folder / "samples").open("a") as file:
                print(json.dumps([self.global_step, self.current_epoch, batch[2].tolist()]), file=file)
        scores = self(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1]) * strike("forward")
        self.accuracy(scores, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.outputs.append(loss.detach())
        if not self.automatic_optimization:
            for optimizer in self.optimizers():
                optimizer.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
            self.lr_schedulers().step()
        return loss

    def on_train_batch_end(self, *_):
        strike("after")

    def on_train_epoch_end(self):
        self.means.append(sum(map(float, self.outputs)))
        self.outputs.clear()
        strike("epoch")

    def validation_step(self, batch, index):
        scores = self(batch[0])
        self.log("val_loss", loss := nn.functional.cross_entropy(scores, batch[1]), sync_dist=True)
        self.val_accuracy.update(scores, batch[1])
        self.log("val_accuracy", self.val_accuracy)
        self.worst = max(self.worst, 9.0 if self.trainer.sanity_checking else float(loss))
        if index == 1:
            strike("validation")

    def test_step(self, batch, index):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)
        strike("test")

    def configure_optimizers(self):
        schedules, lr = torch.optim.lr_scheduler, self.hparams.lr
        if "manual" in habits:
            optimizers = [torch.optim.Adam(part.parameters(), lr) for part in (self.body, self.head)]
            return optimizers, [schedules.StepLR(optimizers[0], 2, 0.9)]
        optimizer = torch.optim.AdamW(self.parameters(), lr)
        steps = 9 if "stream" in habits else int(self.trainer.estimated_stepping_batches)
        plateau = schedules.ReduceLROnPlateau(optimizer, "max", 0.7, patience=0)
        return [optimizer], [
            {"scheduler": schedules.StepLR(optimizer, steps // 4, 0.9), "interval": "step"},
            {"scheduler": schedules.ExponentialLR(optimizer, 0.9)},
            {"scheduler": plateau, "monitor": "val_loss", "strict": False},
        ]


class Counts(pl.Callback):
    def __init__(self):
        self.batches, self.epochs = 0, []

    def on_train_batch_end(self, *_):
        self.batches += 1

    def on_train_epoch_start(self, trainer, _):
        self.epochs.append([trainer.global_step, torch.rand(()).item()])

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Thaw(pl.Callback):
    def __init__(self):
        self.scores = torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()])

    def on_train_epoch_start(self, trainer, module):
        module.head.bias.requires_grad_(size > 1 or trainer.current_epoch > 0)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.scores.update(outputs["loss"])

    def on_train_end(self, trainer, module):
        module.means += [float(score.sum()) for score in self.scores.compute().values()]


class Hooked(pl.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["mine"] = trainer.global_step

    def on_load_checkpoint(self, trainer, module, checkpoint):
        assert checkpoint["mine"] == checkpoint["global_step"]


def save_and_strike(stock):
    def save(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        strike("save")

    return save


io = pl.plugins.TorchCheckpointIO
io.save_checkpoint = save_and_strike(io.save_checkpoint)
flags.folder.mkdir(exist_ok=True)
pl.seed_everything(0, verbose=False)
logger = pl.loggers.CSVLogger(out, name="logs")
logger.log_hyperparams({"note": "before the trainer"})
keeper = pl.callbacks.ModelCheckpoint(out / "saves", monitor="val_loss", save_top_k=2, save_last=True)
stopping, counts = pl.callbacks.EarlyStopping("val_loss", patience=9, strict=False), Counts()
strategy = "ddp" if size > 1 else "auto"
if "fsdp" in habits:
    strategy = pl.strategies.ModelParallelStrategy(size, 1, save_distributed_checkpoint="sharded" in habits)
if "static" in habits:
    strategy = pl.strategies.DDPStrategy(static_graph=True)
settings = {
    "accelerator": "cpu",
    "devices": size,
    "strategy": strategy,
    "max_epochs": 3,
    "accumulate_grad_batches": 1 if "manual" in habits else 2,
    "log_every_n_steps": 1,
    "enable_model_summary": False,
    "logger": logger,
    "callbacks": [keeper, stopping, counts, *[Hooked()] * ("hooked" in habits)],
    **{name: ast.literal_eval(value) for name, value in (text.split("=", 1) for text in flags.set)},
}
if "impatient" in habits:
    stopping.patience, stopping.min_delta = 2, -9.0
if "extras" in habits:
    kinds = pl.callbacks
    settings["callbacks"] += [
        kinds.ModelCheckpoint(every_n_train_steps=3, save_top_k=-1),
        kinds.GradientAccumulationScheduler({0: 1, 1: 3}),
        kinds.LearningRateMonitor(),
        kinds.EMAWeightAveraging(decay=0.5),
        kinds.TQDMProgressBar(),
        Thaw(),
    ]
    settings |= {"accumulate_grad_batches": 1, "max_time": {"days": 1}, "profiler": "simple"}
    settings["logger"] = [logger, pl.loggers.TensorBoardLogger(out, "board")]
if "reload" in habits:
    settings["reload_dataloaders_every_n_epochs"] = 2
if "explicit" in habits:
    from endospore.integrations.lightning import Trainer
else:
    Trainer = pl.Trainer
trainer, module, data = Trainer(**settings), Net(), Data()
tests = trainer.validate(module, data, verbose=False) if "validate" in habits else []
trainer.fit(module, data, ckpt_path="last")
if "twice" in habits:
    trainer.fit_loop.max_epochs += 1
    trainer.fit(module, data)
weights = {
    name: (value.full_tensor() if hasattr(value, "full_tensor") else value).flatten().tolist()
    for name, value in module.state_dict().items()
}
metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
if "test" in habits:
    tests += trainer.test(datamodule=data, ckpt_path="best", verbose=False)
outcome = {
    "weights": weights,
    "metrics": metrics,
    "tests": tests,
    "steps": [trainer.global_step, trainer.current_epoch],
    "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
    "attributes": [module.means, module.worst, data.moved, vars(counts)["epochs"], counts.batches],
    "stopping": [stopping.wait_count, float(stopping.best_score)],
    "best": {Path(path).name: float(score) for path, score in keeper.best_k_models.items()},
}
if rank == 0:
    files = (path.relative_to(out) for path in out.rglob("*"))
    outcome["files"] = sorted(
        str(path) for path in files if not ("_endospore" in path.parts or "tfevents" in path.name)
    )
    with Path(logger.log_dir, "metrics.csv").open() as file:
        outcome["rows"] = list(csv.DictReader(file))
(flags.folder / f"outcome-{rank}.json").write_text(json.dumps(outcome))
