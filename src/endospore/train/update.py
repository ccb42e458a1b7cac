"""One optimizer update: accumulation, loss scaling and clipping."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from endospore.errors import UsageError
from endospore.pytorch.state import gradients, optimizers
from endospore.train.amp import Level, auto_mixed_precision, low_precision_of
from endospore.train.checks import require_number
from endospore.train.objective import Objective
from endospore.train.scaling import DynamicLossScaleManager, LossScaleManager


@dataclass(frozen=True)
class Gradients:
    """A step's mean loss, and its gradient norm if clipping is on. `usable` is false after an overflow."""

    loss: torch.Tensor
    norm: torch.Tensor | None = None
    usable: bool = True


@dataclass(frozen=True, kw_only=True)
class Update:
    """Computes one step's gradients. With no optimizer, the model's `forward` must update the weights."""

    objective: Objective
    optimizer: Optimizer | None
    scaler: LossScaleManager | None = None
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        require_number("clip_norm", self.clip_norm, above=0)
        if not isinstance(self.optimizer, Optimizer | None):
            raise UsageError(f"optimizer must be one torch.optim.Optimizer, not {self.optimizer!r:.80}.")
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise UsageError("LBFGS evaluates a batch many times in a step. Write its loop with `Job.steps`.")
        if not isinstance(self.scaler, LossScaleManager | None):
            raise UsageError(f"loss_scale_manager must be a LossScaleManager, not {self.scaler!r:.80}.")
        if self.optimizer is None and (self.scaler or self.clip_norm):
            raise UsageError("clipping and loss scaling need an optimizer.")

    def backward(self, model: Callable[..., Any], batches: Sequence[Any]) -> Gradients:
        """Leave the mean of the batches' gradients, unscaled and clipped, for the optimizer's step."""
        if self.optimizer:
            self.optimizer.zero_grad()
        losses = []
        for batch in batches[:-1]:
            with getattr(model, "no_sync", contextlib.nullcontext)():
                losses.append(self._pass(model, batch, len(batches)))
        loss = sum(losses, self._pass(model, batches[-1], len(batches)))
        if self.optimizer is None:
            return Gradients(loss)
        if self.scaler and not self.scaler.unscale(self.optimizer):
            return Gradients(loss, usable=False)
        if self.clip_norm is None:
            return Gradients(loss)
        return Gradients(loss, gradients.clip(optimizers.parameters(self.optimizer), self.clip_norm))

    def _pass(self, model: Callable[..., Any], batch: Any, count: int) -> torch.Tensor:
        loss = self.objective(model, batch).loss
        loss = loss if count == 1 else loss / count
        if self.optimizer:
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss


def default_scaler(network: nn.Module, given: LossScaleManager | None) -> LossScaleManager | None:
    """The given loss scale manager, or else a new dynamic one if the network computes in float16."""
    return given or (DynamicLossScaleManager() if low_precision_of(network) is torch.float16 else None)


class TrainStep(nn.Module):
    """Makes one whole update from the batch that it is called with, and returns the loss."""

    def __init__(self, network: nn.Module, update: Update) -> None:
        super().__init__()
        self.network, self.optimizer, self.loss_scale_manager = network, update.optimizer, update.scaler
        self._update = update

    def forward(self, *columns: Any, **named: Any) -> torch.Tensor:
        if columns and named:
            raise UsageError("give a batch's columns by position or by name, not both ways.")
        found = self._update.backward(self.network, [named or columns])
        if found.usable and self.optimizer:
            self.optimizer.step()
        return found.loss.detach()


def build_train_network(
    network: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
    level: Level = "O0",
    *,
    dtype: torch.dtype = torch.float16,
    loss_scale_manager: LossScaleManager | None = None,
    clip_norm: float | None = None,
) -> TrainStep:
    """Convert a network to a level of mixed precision, and return a module that trains it for one step."""
    auto_mixed_precision(network, level, dtype)
    scaler = default_scaler(network, loss_scale_manager)
    objective = Objective(loss_fn=loss_fn)
    return TrainStep(
        network, Update(objective=objective, optimizer=optimizer, scaler=scaler, clip_norm=clip_norm)
    )
