"""Exporting the model's graph for `ModelCheckpoint`, traced on the inputs of a real training step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from endospore import deploy
from endospore.errors import UsageError
from endospore.pytorch.data.batches import map_tensors
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.pytorch.state.modules import unwrapped
from endospore.storage.location import Location
from endospore.train.context import RunContext


class GraphWriter:
    """Exports the model from rank 0: after the first step, so that tracing fails early, and at the end."""

    def __init__(self, run: RunContext, key: bytes | None) -> None:
        if any(map(is_dtensor, run.network.parameters())):
            raise UsageError(
                "a sharded model has no graph to write. Load its checkpoint into a whole model, and give "
                "that to `deploy.export`."
            )
        self._model, self._key = unwrapped(run.network), key
        self._inputs: Any = None
        self._written = False

    def watch(self, run: RunContext) -> None:
        """From `on_train_step_begin`, keep the arguments of the first call of the model."""

        def keep(_: object, args: Any, kwargs: Any) -> None:
            self._inputs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))

        if run.rank == 0 and self._inputs is None:
            run.during_step(self._model.register_forward_pre_hook(keep, with_kwargs=True))

    def write(self, path: Location, *, again: bool = False) -> None:
        if self._inputs is not None and (again or not self._written):
            args, kwargs = self._inputs
            with _without_cache(self._model):
                deploy.export(self._model, args, str(path), kwargs=kwargs, dynamic_shapes=True, key=self._key)
            self._written = True


@contextlib.contextmanager
def _without_cache(model: nn.Module) -> Iterator[None]:
    """Turn a Hugging Face model's `use_cache` off for the block, since an export cannot return a KV cache."""
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    configs = [config for config in configs if getattr(config, "use_cache", False) is True]
    try:
        for config in configs:
            config.use_cache = False
        yield
    finally:
        for config in configs:
            config.use_cache = True
