"""`Trainer`: fit, evaluate and predict, built on `Job`."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, IterableDataset

from endospore.errors import UsageError
from endospore.recovery.job import Job, named_folder, open_job, require_loader
from endospore.recovery.rpc.environment import Environment
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.train import data_parallel as parallelism
from endospore.train.amp import Level, auto_mixed_precision
from endospore.train.callbacks.interruption import BackupAndRestore
from endospore.train.callbacks.monitors import History, ProgressBar
from endospore.train.checks import require_choice, require_count
from endospore.train.context import Callback, Callbacks, RunContext, listed
from endospore.train.data_parallel import DataParallelRanks
from endospore.train.evaluation import Evaluator
from endospore.train.fitting import EvalState, FitLoop, FitSchedule, FitState
from endospore.train.objective import Objective
from endospore.train.scaling import LossScaleManager
from endospore.train.update import Update, default_scaler

#: The jobs that trainers have opened, and whether one has been fitted in. Any other job is the script's.
_ours: weakref.WeakKeyDictionary[Job, bool] = weakref.WeakKeyDictionary()


class Trainer:
    """Trains a model, and under `endospore run` keeps training it through faults.

        trainer = Trainer(model, loss_fn=nn.CrossEntropyLoss(), optimizer=optimizer, folder="runs/digits")
        history = trainer.fit(loader, epochs=10, valid_loader=held_out)

    It uses the `Job` that the script has open, or else opens one. Every rank makes the same calls.

    Args:
        loss_fn: Takes the model's output and the batch's target. Without it, the model takes the whole
            batch and returns its loss: alone, under "loss", or first in a tuple.
        scheduler: Stepped after each update, or with `schedule_by="epoch"` after each epoch.
        metrics: Names from `metrics.names()`, torchmetrics objects, or a dict of either.
        accumulate: Batches for each update.
        clip_norm: The most that the norm of all gradients may be.
        amp_level, amp_dtype: See `auto_mixed_precision`.
        loss_scale_manager: By default a dynamic one for float16, and none otherwise.
        compile: True, or the arguments of `torch.compile`.
        parallel: What several ranks do with a model that is neither wrapped nor sharded yet.
        device: By default the GPU that the model is on, or else this rank's, if there is one.
        folder: Holds checkpoints and the event log, and is resumed from. None keeps nothing on disk.
        save_every: Steps between those checkpoints, or "epoch".
        target: The key of the target in dict batches, if it is not one of the usual ones.
        eval_indexes: The places of loss, prediction and target in the tuple that the model returns.

    Attributes:
        rank, world_size: This worker's place in the job.
    """

    model: nn.Module
    optimizer: Optimizer | None
    scheduler: Any
    loss_scale_manager: LossScaleManager | None
    rank: int
    world_size: int

    def __init__(
        self,
        model: nn.Module,
        *,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        schedule_by: Literal["step", "epoch"] = "step",
        metrics: Any = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        amp_level: Level = "O0",
        amp_dtype: torch.dtype = torch.float16,
        loss_scale_manager: LossScaleManager | None = None,
        compile: bool | Mapping[str, Any] = False,
        parallel: Literal["ddp", "fsdp"] = "ddp",
        device: torch.device | str | None = None,
        folder: PathLike | None = None,
        save_every: int | Literal["epoch"] | None = None,
        target: str | None = None,
        eval_indexes: tuple[int, int, int] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model must be an nn.Module, not {model!r:.80}.")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError(
                "pass endospore.train.ReduceLROnPlateau as a callback in this scheduler's place."
            )
        require_count("accumulate", accumulate or 0, least=1)
        require_count("save_every", None if save_every == "epoch" else save_every, least=1)
        require_choice("schedule_by", schedule_by, ("step", "epoch"))
        require_choice("parallel", parallel, ("ddp", "fsdp"))
        environment = Environment.read()
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.rank, self.world_size = environment.rank, environment.size
        self._alone = environment.size == 1 and environment.launch is None
        self._folder = None if folder is None else str(locate(folder))
        self._save_every, self._schedule_by, self._accumulate = save_every, schedule_by, accumulate
        self._compile, self._parallel = compile, parallel
        self._device = None if device is None else torch.device(device)
        self._metrics = None
        if metrics is not None:
            from endospore.train.metrics.metric_set import MetricSet

            self._metrics = MetricSet(metrics)
        objective = Objective(loss_fn=loss_fn, target=target, indexes=eval_indexes)
        auto_mixed_precision(model, amp_level, amp_dtype)
        self.loss_scale_manager = (
            default_scaler(model, loss_scale_manager) if optimizer else loss_scale_manager
        )
        self._update = Update(
            objective=objective, optimizer=optimizer, scaler=self.loss_scale_manager, clip_norm=clip_norm
        )
        self._fits = 0
        self._fitted_in: Job | None = None
        self._fit_state = FitState()
        self._eval_state = EvalState(self._fit_state)
        self._prepared: tuple[Job | None, Evaluator] | None = None

    def fit(
        self,
        loader: Iterable[Any],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        valid_loader: Iterable[Any] | None = None,
        valid_frequency: int | Collection[int] | None = None,
        valid_every_steps: int | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        prefetch: int = 0,
        progress: bool = True,
    ) -> dict[str, list[Any]]:
        """Train until epoch `epochs` or step `steps` is done. Returns the history, as lists by epoch.

        Args:
            loader: On several ranks, a stock `DataLoader` is dealt out among them.
            valid_frequency: Validate after every so many epochs, or after those listed. By default after
                each, unless there is `valid_every_steps`.
            initial_epoch: How many epochs to count as done. A folder's checkpoint needs no such hint.
            steps_per_epoch: Makes an epoch this many steps, with the data carrying on from one to the next.
            prefetch: How many batches a thread keeps ready on the device.
            progress: Show a bar, if there is a terminal.

        Raises:
            SystemExit: With status 75 after a request to stop, once the checkpoint is durable.
        """
        _require_batches(loader)
        if valid_loader is not None:
            _require_batches(valid_loader)
        elif valid_frequency is not None or valid_every_steps is not None:
            raise UsageError("there is no valid_loader to validate with.")
        given, history = listed(callbacks), History()
        folder, save_every = self._saving(given)
        schedule = FitSchedule(
            epochs=epochs,
            steps=steps,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            accumulate=self._accumulate,
            prefetch=prefetch,
            valid_frequency=valid_frequency,
            valid_every_steps=valid_every_steps,
            schedule_by=self._schedule_by,
            save_every=save_every,
        )
        with self._job_for_fit(folder) as job:
            if save_every is not None and job.folder is None:
                raise UsageError("save_every needs a folder to save in.")
            evaluator = self._prepare(job)
            run = self._context(evaluator, job)
            hooks = Callbacks([history, *given, *[ProgressBar()] * progress], run)
            self._fit_state.begin(run, hooks)
            if not self.model.training:  # Parts that were put in evaluation mode on purpose stay so.
                self.model.train()
            fit = FitLoop(
                job=job,
                schedule=schedule,
                fit_state=self._fit_state,
                update=self._update,
                evaluator=evaluator,
                scheduler=self.scheduler,
                loader=evaluator.ranks.training_share(loader),
                valid_loader=valid_loader,
            )
            with hooks.entered():
                fit.train(lambda: self._protect(job))
        self._fits += 1
        return history.history

    def evaluate(
        self, loader: Iterable[Any], *, callbacks: Callback | Iterable[Callback] | None = None
    ) -> dict[str, Any]:
        """Return "loss" and each metric over all of the loader's samples, the same on every rank."""
        _require_batches(loader)
        job = self._job_for_evaluation()
        evaluator = self._prepare(job)
        run = self._context(evaluator, job)
        hooks = Callbacks(listed(callbacks), run)
        with hooks.entered():
            evaluator.evaluate(loader, run, hooks)
        return {"loss": run.eval_results["eval_loss"], **run.metrics}

    def predict(self, *inputs: Any, **named: Any) -> Any:
        """Return the model's output for these inputs, or for all of a `DataLoader`, joined in host memory."""
        job = self._job_for_evaluation()
        evaluator = self._prepare(job)

        def compute() -> Any:
            if (
                len(inputs) == 1
                and not named
                and isinstance(inputs[0], DataLoader | IterableDataset | Iterator)
            ):
                return evaluator.predict(inputs[0])
            return evaluator.predict_batch(inputs, named)

        return job.call(compute) if job else compute()

    # The job.

    def _saving(self, callbacks: list[Callback]) -> tuple[str | None, int | Literal["epoch"] | None]:
        backups = [callback for callback in callbacks if isinstance(callback, BackupAndRestore)]
        if len(backups) + (self._folder is not None) > 1:
            raise UsageError("a run has one folder. Give `folder=` or one BackupAndRestore, not both.")
        if backups:
            return backups[0].backup_dir, self._save_every or backups[0].save_freq
        return self._folder, self._save_every or ("epoch" if self._folder else None)

    @contextlib.contextmanager
    def _job_for_fit(self, folder: str | None) -> Iterator[Job]:
        """Yield the job to fit in: the open one if it suits `folder`, or else a new one.

        A single process closes its own job after each fit. With several ranks it stays open, since DDP and
        FSDP use its process group.
        """
        job = open_job()
        if (
            job
            and job in _ours
            and (named_folder(job) != folder or (_ours[job] and self._fitted_in is not job))
        ):
            job.close()
        elif job and folder not in (None, named_folder(job)):
            raise UsageError(
                f"the open Job's folder is {named_folder(job)}, so the trainer cannot use {folder}."
            )
        with contextlib.ExitStack() as stack:
            if (job := open_job()) is None:
                if self._alone and self._fits and folder:
                    folder = str(locate(folder) / f"fit-{self._fits + 1}")
                job = self._open(folder)
                if self._alone:
                    stack.enter_context(job)
            if self._fitted_in is not job:
                self._fitted_in, self._fit_state.fit = job, 0
            if job in _ours:
                _ours[job] = True
            yield job

    def _job_for_evaluation(self) -> Job | None:
        return open_job() or (None if self._alone else self._open(self._folder))

    def _open(self, folder: str | None) -> Job:
        job = Job(folder, backend="gloo" if self._device and self._device.type != "cuda" else None)
        _ours[job] = False
        return job

    def _protect(self, job: Job) -> None:
        loss_fn = self._update.objective.loss_fn
        learns = isinstance(loss_fn, nn.Module) and any(p.requires_grad for p in loss_fn.parameters())
        if learns and self.world_size > 1:
            raise UsageError("the ranks would not share this loss_fn's gradients. Make it part of the model.")
        parts = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "loss_scale_manager": self.loss_scale_manager,
            "loss_fn": loss_fn if learns else None,
            "trainer": self._fit_state,
            "callbacks": self._eval_state,
        }
        job.protect(**{name: part for name, part in parts.items() if part is not None})

    # The model.

    def _prepare(self, job: Job | None) -> Evaluator:
        """Move, wrap and compile the model, once for each job that it is parallel in."""
        group = job if self.world_size > 1 else None
        if self._prepared and self._prepared[0] is group:
            return self._prepared[1]
        device, forward = self._choose_device(job), self.model
        is_split = bool(group) and parallelism.is_split(self.model)
        ranks = DataParallelRanks(self.rank, self.world_size, job.device if job else device, is_split)
        if isinstance(loss_fn := self._update.objective.loss_fn, nn.Module):
            loss_fn.to(device)
        if not parallelism.is_parallel(self.model):
            self.model.to(device)
            if group and self._parallel == "fsdp":
                parallelism.shard(self.model, self.optimizer, ranks)
            elif group:
                forward = parallelism.replicated(self.model)
        options = self._compile if isinstance(self._compile, Mapping) else {}
        evaluator = Evaluator(
            model=self.model,
            forward=torch.compile(forward, **options) if self._compile is not False else forward,
            objective=self._update.objective,
            metrics=self._metrics,
            ranks=ranks,
            device=device,
        )
        self._prepared = group, evaluator
        return evaluator

    def _choose_device(self, job: Job | None) -> torch.device:
        default = job.device if job else torch.device("cuda" if torch.cuda.is_available() else "cpu")
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        device = self._device or next((tensor.device for tensor in tensors if not tensor.is_cpu), default)
        if device.type == "cuda" and (device.index is None or (self._device is None and self.world_size > 1)):
            return torch.device("cuda", torch.cuda.current_device())
        return device

    def _context(self, evaluator: Evaluator, job: Job | None) -> RunContext:
        return RunContext(
            self.model,
            evaluator.ranks,
            job,
            optimizer=self.optimizer,
            loss_fn=self._update.objective.loss_fn,
            loss_scale_manager=self.loss_scale_manager,
        )


def _require_batches(loader: object) -> None:
    require_loader(loader)
    if isinstance(loader, torch.Tensor) or (isinstance(loader, Dataset) and not isinstance(loader, Iterable)):
        raise UsageError(f"a {type(loader).__name__} gives samples, not batches. Wrap it in a DataLoader.")
