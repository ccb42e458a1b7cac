"""Patching Lightning's `Trainer.fit` to run under a job, where its configuration is supported."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from endospore.integrations import trainer_job
from endospore.integrations.lightning import launch_values, loggers
from endospore.integrations.lightning.fit import NAME, AttachedFit
from endospore.integrations.lightning.library import package_of, part

TESTED = ("2.6",)

#: Callbacks that change the fit in ways that no state describes.
_CALLBACKS = {
    "StochasticWeightAveraging": "replaces the scheduler and the epochs",
    "ModelPruning": "replaces parameters",
    "BatchSizeFinder": "runs the loop by itself",
    "LearningRateFinder": "runs the loop by itself",
}

_fitting: list[Any] = []
_running: list[Any] = []
_attached_fits = 0


def attach_lightning() -> None:
    _attach("lightning.pytorch")


def attach_pytorch_lightning() -> None:
    _attach("pytorch_lightning")


def _attach(package: str) -> None:
    trainer = importlib.import_module(f"{package}.trainer.trainer").Trainer
    trainer.fit, trainer._run = around(trainer.fit, fit), around(trainer._run, run)
    if _is_tested(package):
        loggers.attach(package)


def around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """A method that calls `wrapper(stock, ...)`. It keeps the signature, which `LightningCLI` reads."""

    @functools.wraps(stock)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, trainer, *args, **kwargs)

    return method


def fit(stock: Callable[..., None], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """The stock `fit`, under a job if it can be."""
    global _attached_fits
    if _fitting[-1:] == [trainer]:  # Our own `Trainer`, under the launcher.
        return stock(trainer, model, *args, **kwargs)
    reason = _why_unsupported(trainer) or _why_fit_unsupported(trainer, model)
    _fitting.append(trainer)
    try:
        if reason:
            trainer_job.decline(NAME, reason)
            return stock(trainer, model, *args, **kwargs)
        _attached_fits += 1
        with AttachedFit(trainer).installed():
            return stock(trainer, model, *args, **kwargs)
    finally:
        _fitting.pop()


def run(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the stock `_run`, so that any process group it makes, as in an early `validate`, is a job's."""
    trainer_job.claim_group(_is_for_trainer)
    _running.append(trainer)
    try:
        return stock(trainer, *args, **kwargs)
    finally:
        _running.pop()


def _is_for_trainer() -> bool:
    return bool(_running) and _why_unsupported(_running[-1]) is None


def _is_tested(package: str) -> bool:
    version: str = importlib.import_module(package).__version__
    return version.startswith(tuple(f"{tested}." for tested in TESTED))


def _why_unsupported(trainer: Any) -> str | None:
    strategy = trainer.strategy
    if not _is_tested(package_of(trainer)):
        return f"Lightning {part(trainer, ':__version__')} is untested (tested: {', '.join(TESTED)})"
    kinds = tuple(part(trainer, f"strategies:{n}Strategy") for n in ("SingleDevice", "DDP", "ModelParallel"))
    if isinstance(strategy, part(trainer, "strategies:DeepSpeedStrategy")):
        return "DeepSpeed keeps its own state"
    if isinstance(strategy, part(trainer, "strategies:FSDPStrategy")):
        return "FSDP1 cannot be brought back (FSDP2 can, through ModelParallelStrategy)"
    if not isinstance(strategy, kinds) or strategy.root_device.type not in ("cpu", "cuda"):
        return f"{type(strategy).__name__} on {strategy.root_device.type} is untested"
    is_parallel = not isinstance(strategy, kinds[0])
    if getattr(strategy, "_start_method", "popen") != "popen" or (is_parallel and "RANK" not in os.environ):
        return "its strategy starts workers of its own"
    if getattr(strategy, "_ddp_kwargs", {}).get("static_graph"):
        return "static_graph=True gives the first step other collectives than the rest"
    if getattr(strategy.checkpoint_io, "_key", None):
        return "its checkpoints are encrypted, and a last breath would not be"
    return None


def _why_fit_unsupported(trainer: Any, model: Any) -> str | None:
    if _fitting:
        return "it runs inside another fit"
    if _attached_fits and launch_values.is_launched():
        return "only a script's first fit can be returned to"
    for name, words in _CALLBACKS.items():
        if any(isinstance(callback, part(trainer, f"callbacks:{name}")) for callback in trainer.callbacks):
            return f"{name} {words}"
    takes = part(trainer, "utilities.signature_utils:is_param_in_hook_signature")
    if hasattr(model, "training_step") and takes(model.training_step, "dataloader_iter", explicit=True):
        return "its training_step reads the loader by itself"
    loops = {"_FitLoop": trainer.fit_loop, "_TrainingEpochLoop": trainer.fit_loop.epoch_loop}
    if any(type(loop) is not part(trainer, f"loops:{name}") for name, loop in loops.items()):
        return "it has a training loop of its own"
    return None
