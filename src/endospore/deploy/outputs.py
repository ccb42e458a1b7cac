"""Running weights that MindSpore obfuscated. Its metadata undoes the scrambling on some layers' outputs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from endospore.deploy.choosing import OutputSteps
from endospore.errors import UsageError, WrongKeyError


class OutputHooks:
    """Forward hooks that undo MindSpore's obfuscation. Call `use` with the metadata before the model runs."""

    def __init__(self, model: nn.Module, steps: OutputSteps) -> None:
        self._steps, self._values = steps, dict[str, torch.Tensor]()
        for name in steps:
            model.get_submodule(name).register_forward_hook(partial(self._undo, name))

    def use(self, metadata: Mapping[str, Any]) -> None:
        self._values = operands(metadata, self._steps)

    def _undo(self, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> torch.Tensor:
        if not isinstance(output, torch.Tensor):
            raise UsageError(f"{name!r} gives a {type(output).__name__}, and only a tensor can be restored")
        result = output
        for operation, key in self._steps[name]:
            value = self._values[key] = self._values[key].to(output.device)
            try:
                result = getattr(torch, operation)(result, value.to(output.dtype))
            except RuntimeError as error:
                raise WrongKeyError(f"{key!r} does not fit the output of {name!r}: {error}") from error
        return result


def operands(metadata: Mapping[str, Any], steps: OutputSteps) -> dict[str, torch.Tensor]:
    """The values that the steps need, from arrays, tensors or lists."""
    keys = sorted({key for layer in steps.values() for _, key in layer})
    if absent := [key for key in keys if key not in metadata]:
        raise WrongKeyError(f"the metadata has no {absent[0]!r}; it has {list(metadata)!r:.200}")
    return {key: _exact(key, metadata[key]) for key in keys}


def _exact(key: str, given: Any) -> torch.Tensor:
    """Convert metadata to a tensor, restoring inverses of integers that MindSpore rounded to float16."""
    try:
        value = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
    except (TypeError, ValueError) as error:
        raise WrongKeyError(f"the metadata {key!r} is not an array of numbers") from error
    with np.errstate(all="ignore"):
        inverse = 1 / np.round(1 / value)
        value = inverse if np.array_equal(inverse.astype(np.float16), value) else value
    return torch.tensor(value, dtype=torch.float32)
