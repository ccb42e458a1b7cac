"""The objects of Accelerate and Fabric: what they wrap, and the state that has no `state_dict`.

Neither library is imported for the question.
"""

from __future__ import annotations

import functools
import re
import shutil
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

_OPTIMIZERS = {"accelerate.AcceleratedOptimizer", "fabric._FabricOptimizer"}
_PASS_COUNTERS = {"accelerate.DataLoaderAdapter": "iteration", "fabric._FabricDataLoader": "_num_iter_calls"}


@functools.lru_cache(4096)
def _names(cls: type) -> frozenset[str]:
    """`library.Class` for those of a class's bases that are either library's."""
    found = set()
    for base in cls.__mro__:
        module = re.sub(r"^lightning[._]fabric\.", "fabric.", str(base.__module__))
        if module.startswith(("accelerate.", "fabric.")):
            found.add(f"{module.partition('.')[0]}.{base.__name__}")
    return frozenset(found)


def _is(value: object, *names: str) -> bool:
    cls: Any = type(value)
    return not _names(cls).isdisjoint(names)


def plain_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside a library's wrapper, which has the state and whose hooks run."""
    return plain_optimizer(optimizer.optimizer) if _is(optimizer, *_OPTIMIZERS) else optimizer  # type: ignore[attr-defined]


def plain_module(module: nn.Module) -> nn.Module:
    """The module that was given to `Fabric.setup`."""
    return module._original_module if _is(module, "fabric._FabricModule") else module  # type: ignore[return-value]


def pass_counter(loader: object) -> str | None:
    """The attribute in which a prepared loader counts its passes, which seed its shuffling."""
    return next((name for cls, name in _PASS_COUNTERS.items() if _is(loader, cls)), None)


def has_state(value: Any) -> bool:
    """Whether this is an object for which `with_state` returns a stand-in."""
    is_scaling = _is(value, "fabric.Fabric") and getattr(value.strategy.precision, "scaler", None) is not None
    return is_scaling or _is(value, "accelerate.Accelerator", *_PASS_COUNTERS)


def with_state(value: Any) -> Any:
    """An object with `state_dict` for an accelerator, a `Fabric` or a prepared loader, or else the value."""
    if _is(value, "accelerate.Accelerator"):
        if "_endospore_state" not in vars(value):
            value._endospore_state = _AcceleratorState(value)
        return value._endospore_state
    if _is(value, "fabric.Fabric"):
        return getattr(value.strategy.precision, "scaler", None) or {}
    return _Passes(value, name) if (name := pass_counter(value)) else value


class _Passes:
    def __init__(self, loader: object, name: str) -> None:
        self._loader, self._name = loader, name

    def state_dict(self) -> dict[str, int]:
        return {"passes": getattr(self._loader, self._name)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        setattr(self._loader, self._name, state["passes"])


class _AcceleratorState:
    """The place in an accumulation, the loss scaler, and the numbering of `save_state`'s folders."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._older_saves: list[int] = []  # From before the job, and so never removed.
        if accelerator.project_configuration.automatic_checkpoint_naming:
            self._older_saves = sorted(self._saves())
            accelerator.save_state = functools.partial(self._save_again, accelerator.save_state)

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        return {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "skipped": [optimizer._is_overflow for optimizer in accelerator._optimizers],
            "scaler": accelerator.scaler.state_dict() if accelerator.scaler else {},
            "saves": accelerator.project_configuration.iteration,
            "older_saves": self._older_saves,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        accelerator, scaler = self._accelerator, self._accelerator.scaler
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
        accelerator.project_configuration.iteration = state["saves"]
        self._older_saves = list(state["older_saves"])
        for optimizer, skipped in zip(accelerator._optimizers, state["skipped"], strict=False):
            optimizer._is_overflow, optimizer._accelerate_step_called = skipped, False
        if scaler and scaler.is_enabled():
            scaler._per_optimizer_states.clear()  # Of a step that was cut short.
            if state["scaler"]:
                scaler.load_state_dict(state["scaler"])

    def _saves(self) -> dict[int, Path]:
        folders = Path(self._accelerator.project_dir, "checkpoints").glob("checkpoint_*")
        return {int(number): path for path in folders if (number := path.name[11:]).isdecimal()}

    def _save_again(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        """`save_state` refuses a numbered folder that exists, as one does whose steps were undone."""
        accelerator = self._accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        accelerator.wait_for_everyone()  # Until then, a rank may be writing the last one.
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            for number, path in self._saves().items():
                if number >= accelerator.save_iteration and number not in self._older_saves:
                    shutil.rmtree(path)
        accelerator.wait_for_everyone()
        return save(*args, **kwargs)
