"""Loss scaling, which keeps small float16 gradients from vanishing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.optim import Optimizer

from endospore.errors import EndosporeError, UsageError
from endospore.pytorch.state import gradients, optimizers
from endospore.train.checks import require_count, require_number
from endospore.train.thor import Thor

_MOST_OVERFLOWS = 1000
_LARGEST_SCALE = 2.0**126  # Its inverse is still a normal float32.


class LossScaleError(EndosporeError, RuntimeError):
    """The gradients overflow whatever the scale."""


class LossScaleManager(ABC):
    """Scales the loss, and decides whether an update is made. Protect it along with the optimizer.

    A step is `manager.scale(loss).backward()` and then `manager.step(optimizer)`.
    """

    _overflow: bool | None = None

    @abstractmethod
    def get_loss_scale(self) -> float: ...

    @abstractmethod
    def update_loss_scale(self, overflow: bool) -> None:
        """Adjust the scale after a backward pass, given whether its gradients overflowed."""

    def get_drop_overflow_update(self) -> bool:
        return True

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._overflow = None
        return loss.float() * self.get_loss_scale()

    def unscale(self, optimizer: Optimizer) -> bool:
        """Divide the gradients by the scale, as clipping needs, and then adjust the scale.

        Returns whether to update. With sharded gradients, every rank must call this.
        """
        if self._overflow is None:
            scale = self.get_loss_scale()
            self._overflow = gradients.unscale(optimizers.parameters(optimizer), scale)
            if isinstance(optimizer, Thor):
                optimizer.unscale(scale)
            self.update_loss_scale(self._overflow)
            self._optimizer = id(optimizer)
        elif self._optimizer != id(optimizer):
            raise UsageError("a loss scale manager serves one optimizer for each backward pass.")
        return not (self._overflow and self.get_drop_overflow_update())

    def step(self, optimizer: Optimizer) -> bool:
        """`unscale` if that is still to do, then update unless it overflowed. Returns whether it updated."""
        if updates := self.unscale(optimizer):
            optimizer.step()
        return updates

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class FixedLossScaleManager(LossScaleManager):
    """A constant loss scale. With `drop_overflow_update=False`, a job treats an overflow as a bad step."""

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        require_number("loss_scale", loss_scale, least=1)
        self._scale, self._drops = float(loss_scale), drop_overflow_update

    def get_loss_scale(self) -> float:
        return self._scale

    def update_loss_scale(self, overflow: bool) -> None:
        """The scale stays."""

    def get_drop_overflow_update(self) -> bool:
        return self._drops


class DynamicLossScaleManager(LossScaleManager):
    """A loss scale that adapts to overflows.

    An overflow skips the update and divides the scale by `scale_factor`, down to 1. Each `scale_window` steps
    without one multiply it.

    Raises:
        LossScaleError: After more than 1000 overflows in a row.
    """

    def __init__(
        self, init_loss_scale: float = 2.0**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        require_number("init_loss_scale", init_loss_scale, least=1)
        require_number("scale_factor", scale_factor, above=1)
        require_count("scale_window", scale_window, least=1)
        self.loss_scale = float(init_loss_scale)
        self.clean_steps = self.overflows = 0
        self._factor, self._window = scale_factor, scale_window

    def get_loss_scale(self) -> float:
        return self.loss_scale

    def update_loss_scale(self, overflow: bool) -> None:
        self.clean_steps, self.overflows = (0, self.overflows + 1) if overflow else (self.clean_steps + 1, 0)
        if overflow:
            self.loss_scale = max(1.0, self.loss_scale / self._factor)
        elif self.clean_steps % self._window == 0:
            self.loss_scale = min(_LARGEST_SCALE, self.loss_scale * self._factor)
        if self.overflows > _MOST_OVERFLOWS:
            raise LossScaleError(
                f"the gradients overflowed in {self.overflows} steps in a row, lastly at a scale of "
                f"{self.loss_scale:g}. Use bfloat16, or keep the layers that overflow in float32."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale, "clean_steps": self.clean_steps, "overflows": self.overflows}
