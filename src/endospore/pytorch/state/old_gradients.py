"""Finding out what a step does with the gradients that the last update left in place.

Most scripts drop them, and then they are no state. Some zero them, so that a parameter which the next step
does not use is still updated. A few add to them, mostly by an oversight that a recovery has to repeat.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from endospore.pytorch.state import optimizers
from endospore.pytorch.state.dtensor import is_dtensor


class _OldGradient:
    """Follows one parameter's gradient through a step.

    Attributes:
        was_zero: As a backward pass last found it. None if none has, while it was in place.
        was_reached: A backward pass has come to the parameter.
    """

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._gradient = None if parameter.grad is None else weakref.ref(parameter.grad)
        self.was_zero: bool | None = None
        self.was_reached = False

    @property
    def in_place(self) -> torch.Tensor | None:
        """The gradient, unless the script has dropped it."""
        gradient = self._parameter.grad
        return gradient if self._gradient and gradient is self._gradient() else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_adding(self, _: torch.Tensor) -> None:
        self.was_reached = True
        if (old := self.in_place) is None or self.was_zero:
            return
        if not (old.is_cuda and torch.cuda.is_current_stream_capturing()):
            self.was_zero = _is_zero(old)


class OldGradients:
    """What the steps that were watched have shown.

    Attributes:
        added_to: The optimizers that have updated with a gradient which still held an earlier step's.
        zeroed: Those that have updated with one that was zeroed in place.
        dropped: Those whose gradients a restore has left out, until a step shows that they were spent.
    """

    def __init__(self) -> None:
        self.added_to: set[Optimizer] = set()
        self.zeroed: set[Optimizer] = set()
        self.dropped: set[Optimizer] = set()
        self._watched: dict[Optimizer, list[_OldGradient]] = {}
        self._hooks = contextlib.ExitStack()

    def watch(self, updated: Iterable[Optimizer]) -> None:
        """Follow the gradients of these optimizers' parameters, until `stop`."""
        for optimizer in set(updated) - self.added_to:
            trained = [parameter for parameter in optimizers.parameters(optimizer) if parameter.requires_grad]
            for parameter in trained if any(parameter.grad is not None for parameter in trained) else ():
                self._watched.setdefault(optimizer, []).append(old := _OldGradient(parameter))
                if not is_dtensor(parameter):  # FSDP2 adds to a shard's gradient with no hook.
                    self._hooks.enter_context(parameter.register_hook(old.before_adding))

    def before_update(self, optimizer: Optimizer) -> None:
        watched = self._watched.pop(optimizer, [])
        # Otherwise a CUDA graph has overwritten the gradients, or a closure is still to compute them.
        has_run_backward = any(old.was_reached for old in watched)
        for old in watched:
            if (gradient := old.in_place) is None or optimizer in self.added_to:
                continue
            if is_dtensor(gradient):
                self.added_to.add(optimizer)
            elif has_run_backward:
                was_zero = _is_zero(gradient) if old.was_zero is None else old.was_zero
                (self.zeroed if was_zero else self.added_to).add(optimizer)
        if watched and optimizer not in self.added_to:
            self.dropped.discard(optimizer)

    def take_loss(self) -> bool:
        """Whether gradients that were `dropped` have turned out to be state, since the last call."""
        lost = self.dropped & self.added_to
        self.dropped -= lost
        return bool(lost)

    def stop(self) -> None:
        self._watched = {}
        self._hooks.close()


def _is_zero(gradient: torch.Tensor) -> bool:
    return not (gradient._values() if gradient.is_sparse else gradient).any()
