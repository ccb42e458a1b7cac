"""Layers that record a value from inside a forward pass, as MindSpore's summary operators do."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn

from endospore.pytorch.state.training import local
from endospore.train.summary.record import Plugin, listening


class _SummaryLayer(nn.Module):
    _plugin: ClassVar[Plugin]

    def forward(self, name: str, value: Any) -> None:
        """Give a copy to each open `SummaryRecord`, for its next `record`. With none open, do nothing.

        Of a sharded tensor, this rank's part is taken. A compiled graph breaks here, and an export omits it.
        """
        if not torch.compiler.is_exporting():
            _offer(self._plugin, name, value)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _offer(plugin: Plugin, name: str, value: Any) -> None:
    for record in listening():
        record.add_value(plugin, name, local(value) if isinstance(value, torch.Tensor) else value)


class ScalarSummary(_SummaryLayer):
    """Called as `summary(name, number)` in a module's `forward`."""

    _plugin = "scalar"


class ImageSummary(_SummaryLayer):
    """Called as `summary(name, images)` in a module's `forward`."""

    _plugin = "image"


class TensorSummary(_SummaryLayer):
    """Called as `summary(name, tensor)` in a module's `forward`. The tensor is stored whole."""

    _plugin = "tensor"


class HistogramSummary(_SummaryLayer):
    """Called as `summary(name, tensor)` in a module's `forward`."""

    _plugin = "histogram"
