"""Callbacks that change the learning rate, or end the run."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from endospore.errors import UsageError
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.train.callbacks.monitors import say
from endospore.train.checks import require_choice, require_count, require_number
from endospore.train.context import Callback, RunContext

Mode: TypeAlias = Literal["auto", "min", "max"]

#: The loss of an epoch's last step, and its mean.
_OF_TRAINING = ("loss", "epoch_loss")
_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|distance|(?<![a-z])(mae|mape|r?mse|err|[cw]er)(?![a-z])"
)


def _change_rates(run: RunContext, change: Callable[[float], float]) -> None:
    if run.optimizer is None:
        raise UsageError("there is no optimizer whose learning rate could be changed.")
    for group in run.optimizer.param_groups:
        rate = float(change(float(group["lr"])))
        require_number("the new learning rate", rate, least=0)
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate


class LearningRateScheduler(Callback):
    """After each step, sets each parameter group's rate to `learning_rate_function(rate, step)`."""

    def __init__(self, learning_rate_function: Callable[[float, int], float]) -> None:
        if not callable(learning_rate_function):
            raise UsageError(f"expected a function of the rate and the step, not {learning_rate_function!r}.")
        self._function = learning_rate_function

    def on_train_step_end(self, run: RunContext) -> None:
        _change_rates(run, lambda rate: self._function(rate, run.cur_step_num))


class _MetricMonitor(Callback):
    """Base of the callbacks that track the best value of `monitor`, and call `_judge` with each new one.

    "loss" and "epoch_loss" are read at the end of each epoch, and any other name after each validation.
    """

    def __init__(self, monitor: str, mode: Mode, min_delta: float, patience: int, verbose: bool) -> None:
        require_choice("mode", mode, ("auto", "min", "max"))
        require_number("min_delta", min_delta)
        require_count("patience", patience, least=0)
        lower = mode == "min" or (mode == "auto" and _LOWER_IS_BETTER.search(monitor.lower()))
        self.monitor, self.patience, self.verbose = monitor, patience, verbose
        self._sign, self._min_delta = 1 if lower else -1, abs(min_delta)
        self.best, self.wait = self._sign * math.inf, 0

    def on_train_begin(self, run: RunContext) -> None:
        self.best, self.wait = self._sign * math.inf, 0

    def on_eval_end(self, run: RunContext) -> None:
        if self.monitor in _OF_TRAINING or run.train_dataset is None:
            return
        value = run.eval_results.get(self.monitor)
        if isinstance(value, int | float):
            self._judge(run, value)
        else:
            numbers = [name for name, value in run.eval_results.items() if isinstance(value, int | float)]
            self._complain(f"the numbers to choose from are {[*_OF_TRAINING, *numbers]}")

    def on_train_epoch_end(self, run: RunContext) -> None:
        if self.monitor in _OF_TRAINING:
            if run.step_in_epoch:  # Every batch may have been skipped.
                self._judge(run, run[self.monitor])
        elif run.valid_dataset is None:
            self._complain("there is no valid_loader. Pass one, or monitor 'loss'")

    def _complain(self, reason: str) -> None:
        warnings.warn(f"{type(self).__name__} cannot monitor {self.monitor!r}: {reason}.", stacklevel=1)

    def _beats(self, value: float, other: float) -> bool:
        return self._sign * value < self._sign * other - self._min_delta

    def _judge(self, run: RunContext, value: float) -> None:
        raise NotImplementedError


class ReduceLROnPlateau(_MetricMonitor):
    """Multiplies the learning rates by `factor` once `monitor` has not improved for `patience` checks.

    It is checked after each validation, or each epoch for a training loss. An improvement is more than
    `min_delta`. After a reduction, the `cooldown`th check is the first to count.
    """

    saved = ("best", "wait", "_cooling")

    def __init__(
        self,
        monitor: str = "eval_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        mode: Mode = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta, patience, verbose)
        require_number("factor", factor, above=0)
        if factor >= 1:
            raise UsageError(f"factor must be below 1, not {factor!r}.")
        require_count("cooldown", cooldown, least=0)
        require_number("min_lr", min_lr, least=0)
        self._factor, self._cooldown, self._min_lr = factor, cooldown, min_lr
        self._cooling = 0

    def on_train_begin(self, run: RunContext) -> None:
        super().on_train_begin(run)
        self._cooling = 0

    def _judge(self, run: RunContext, value: float) -> None:
        self._cooling = max(0, self._cooling - 1)
        if self._beats(value, self.best):
            self.best, self.wait = value, 0
        elif not self._cooling:
            self.wait += 1
            if self.wait >= self.patience:
                self.wait, self._cooling = 0, self._cooldown
                _change_rates(run, lambda rate: max(rate * self._factor, min(rate, self._min_lr)))
                if self.verbose and run.optimizer:
                    rates = ", ".join(f"{float(group['lr']):.4g}" for group in run.optimizer.param_groups)
                    say(run, f"Epoch {run.cur_epoch_num}: the learning rate is now {rates}")


class EarlyStopping(_MetricMonitor):
    """Ends the run once `monitor` has not improved for `patience` checks in a row, and at least one.

    An improvement beats the best so far, and `baseline`, by more than `min_delta`. With
    `restore_best_weights`, the model has its best weights when `fit` returns, however the run ended. They
    take a second copy on the device, which is in the checkpoint as "best_weights".

    Attributes:
        best, best_epoch: The best value, and when it was seen.
        stopped_epoch: The epoch in which the run was ended, or 0.
    """

    saved = ("best", "wait", "best_epoch", "stopped_epoch")
    best: float
    best_epoch: int = 0
    stopped_epoch: int = 0

    def __init__(
        self,
        monitor: str = "eval_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: bool = False,
        mode: Mode = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(monitor, mode, min_delta, patience, verbose)
        require_number("baseline", baseline)
        self._baseline, self._restores = baseline, restore_best_weights
        self._copy: _BestWeights | None = None

    def on_train_begin(self, run: RunContext) -> None:
        super().on_train_begin(run)
        self.best_epoch = self.stopped_epoch = 0
        if self._restores:
            self._copy = run.protect("best_weights", lambda: _BestWeights(run.network))

    def on_train_end(self, run: RunContext) -> None:
        if self._copy and self.best_epoch:
            self._copy.put_back(run.network)
        if self.verbose and self.stopped_epoch:
            best = f"The best {self.monitor} was {self.best:.6g}, in epoch {self.best_epoch}."
            say(run, f"Stopped early in epoch {self.stopped_epoch}. {best}")

    def _judge(self, run: RunContext, value: float) -> None:
        self.wait += 1
        if self._beats(value, self.best):
            self.best, self.best_epoch = value, run.cur_epoch_num
            if self._copy:
                self._copy.take(run.network)
            if self._baseline is None or self._beats(value, self._baseline):
                self.wait = 0
        if self.wait >= max(1, self.patience):
            self.stopped_epoch = run.cur_epoch_num
            run.request_stop()


class _BestWeights(nn.Module):
    """A copy of a model's parameters and buffers. It is a module, so that a job can protect it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for name, tensor in _tensors(model).items():
            *parents, leaf = name.split(".")
            home: nn.Module = self
            for part in parents:
                if not hasattr(home, part):
                    home.add_module(part, nn.Module())
                home = getattr(home, part)
            if isinstance(tensor, nn.Parameter) or is_dtensor(tensor):
                home.register_parameter(leaf, nn.Parameter(tensor.detach().clone(), requires_grad=False))
            else:
                home.register_buffer(leaf, tensor.detach().clone())

    def take(self, model: nn.Module) -> None:
        _copy(_tensors(model), _tensors(self))

    def put_back(self, model: nn.Module) -> None:
        _copy(_tensors(self), _tensors(model))


def _tensors(model: nn.Module) -> dict[str, Any]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _copy(source: dict[str, Any], target: dict[str, Any]) -> None:
    with torch.no_grad():
        for name in source.keys() & target.keys():
            if source[name].shape == target[name].shape:  # A cache that has grown is no weight.
                target[name].copy_(source[name])
