"""THOR: momentum SGD whose gradients are preconditioned by Kronecker factors of the curvature."""

from __future__ import annotations

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.optim import Optimizer

from endospore.errors import UsageError
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.train.checks import require_count, require_number

_INVERSION_ATTEMPTS = 8


@dataclass
class _Moments:
    """A layer's second moments, summed over one step's backward passes. A 1-D tensor is a diagonal."""

    inputs: torch.Tensor
    gradients: torch.Tensor
    #: The rows summed over, and the terms that the loss is a mean of.
    counts: torch.Tensor
    scale: float = 1.0


class Thor(Optimizer):
    """A second-order optimizer for the `Linear`, `Conv2d` and `Embedding` layers of a network.

    Each layer's gradient `W` becomes `(G + √damping·I)⁻¹ W (A + √damping·I)⁻¹`, where `A` is the second
    moment of its inputs and `G` that of its outputs' gradients. Hooks gather both in every `frequency`th
    step. The loss must be a mean over the batch. Other parameters get plain momentum SGD.

    Args:
        params: Parameters or groups of them; by default all of the network's. A group may set
            `lr`, `damping`, `momentum` and `weight_decay`, and schedulers work as usual.
        max_kl: Shortens a step whose squared length, as the factors measure it, is more than this. That
            keeps the run stable while they grow stale.
        max_factor: A factor with more rows than this is kept as its diagonal.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        damping: float = 0.03,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        frequency: int = 100,
        params: Iterable[Any] | None = None,
        max_kl: float | None = 0.01,
        max_factor: int = 8192,
    ) -> None:
        if not isinstance(network, nn.Module):
            raise UsageError("THOR watches layers, so it takes the network and not its parameters.")
        for name, value in (("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)):
            require_number(name, value, least=0)
        require_number("damping", damping, above=0)
        require_count("frequency", frequency, least=1)
        require_number("max_kl", max_kl, above=0)
        require_count("max_factor", max_factor, least=1)
        defaults = {"lr": lr, "damping": damping, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(network.parameters() if params is None else params, defaults)
        self._frequency, self._max_kl, self._max_factor = frequency, max_kl, max_factor
        self._moments: dict[nn.Module, _Moments] = {}
        self._layers = _layers_of(network, {p for group in self.param_groups for p in group["params"]})
        watch = _Watch(self)
        for layer in self._layers:
            weakref.finalize(self, layer.register_forward_hook(watch, with_kwargs=True).remove)

    def unscale(self, scale: float) -> None:
        """Say that this step's loss was multiplied by `scale`. Loss scalers need no such call."""
        for moments in self._moments.values():
            moments.scale = scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._moments.clear()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        group_of = {p: group for group in self.param_groups for p in group["params"] if p.grad is not None}
        gradients = {p: p.grad.to_dense() for p in group_of}
        directions = dict(gradients)
        if self._moments and (scaler := _calling_scaler()):
            self.unscale(scaler.get_scale())
        for layer in self._layers:
            if (group := group_of.get(layer.weight)) is not None:
                self._precondition(layer, group["damping"], directions)
        self._moments.clear()
        changed = [p for p in directions if directions[p] is not gradients[p]]
        if self._max_kl and changed:
            length = sum(
                group_of[p]["lr"] ** 2 * float((directions[p] * gradients[p]).sum()) for p in changed
            )
            for parameter in changed if length > self._max_kl else ():
                directions[parameter] *= math.sqrt(self._max_kl / length)
        for parameter, direction in directions.items():
            group, state = group_of[parameter], self.state[parameter]
            if group["weight_decay"]:
                direction = direction.add(parameter, alpha=group["weight_decay"])
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            parameter.sub_(
                state["momentum_buffer"].mul_(group["momentum"]).add_(direction), alpha=group["lr"]
            )
        return loss

    def _precondition(self, layer: Any, damping: float, directions: dict[Any, torch.Tensor]) -> None:
        state = self.state[layer.weight]
        state["updates"] = state.get("updates", 0) + 1
        if moments := self._moments.get(layer):
            rows, terms = moments.counts.tolist()
            # A term's own gradient is `terms` times that of the mean.
            state["input_inverse"] = _inverse(moments.inputs / rows, damping)
            state["gradient_inverse"] = _inverse(moments.gradients * (terms / moments.scale**2), damping)
        if "input_inverse" not in state:  # Its owner uses the weight without calling the layer.
            return
        weight, bias = layer.weight, getattr(layer, "bias", None)
        matrix = directions[weight].T if isinstance(layer, nn.Embedding) else directions[weight].flatten(1)
        if bias is not None:
            column = directions[bias] if bias in directions else torch.zeros_like(bias)
            matrix = torch.cat([matrix, column[:, None]], 1)
        left, right = state["gradient_inverse"], state["input_inverse"]
        matrix = matrix.to(left.dtype)
        matrix = left @ matrix if left.ndim == 2 else left[:, None] * matrix
        matrix = (matrix @ right if right.ndim == 2 else matrix * right).to(weight.dtype)
        if bias is not None:
            matrix, column = matrix[:, :-1], matrix[:, -1]
            if bias in directions:
                directions[bias] = column
        directions[weight] = matrix.T if isinstance(layer, nn.Embedding) else matrix.reshape(weight.shape)

    def _watch(self, layer: Any, inputs: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        if not (output.requires_grad and layer.weight.requires_grad):
            return output
        if is_dtensor(layer.weight) or layer.weight is not self._layers[layer]:
            raise UsageError("THOR needs whole weights, so it works with DDP but not with sharding.")
        if self.state.get(layer.weight, {}).get("updates", 0) % self._frequency:
            return output
        if layer.weight.grad is None or not layer.weight.grad.to_dense().any():
            self._moments.pop(layer, None)  # They are of a step that was skipped or discarded.
        output.register_hook(partial(self._gather, layer, inputs.detach()))
        return output.clone()  # The output may be a view, whose hooks an in-place activation would drop.

    @torch.no_grad()
    def _gather(self, layer: Any, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)
        with torch.autocast(gradient.device.type, enabled=False):
            if isinstance(layer, nn.Conv2d):
                terms, gradient = gradient.shape[:-3].numel(), gradient.movedim(-3, -1)
            else:
                terms = gradient.shape[:-1].numel()
            gradient = gradient.reshape(-1, gradient.shape[-1]).to(dtype)
            if isinstance(layer, nn.Embedding):
                second = torch.bincount(inputs.flatten(), minlength=layer.num_embeddings).to(dtype)
            else:
                second = self._second_moment(_input_rows(layer, inputs.to(dtype)))
            counts = torch.tensor([len(gradient), terms], dtype=torch.float64, device=gradient.device)
            found = [second, self._second_moment(gradient), counts]
        # Averaged here and not in `step`, where a job would need snapshots to undo a collective.
        for tensor in found if dist.is_initialized() and dist.get_world_size() > 1 else ():
            dist.all_reduce(tensor)
            tensor /= dist.get_world_size()
        if earlier := self._moments.get(layer):
            found = [
                a + b for a, b in zip(found, (earlier.inputs, earlier.gradients, earlier.counts), strict=True)
            ]
        self._moments[layer] = _Moments(found[0], found[1], found[2])

    def _second_moment(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.T @ rows if rows.shape[1] <= self._max_factor else rows.square().sum(0)


class _Watch:
    """A forward hook that neither keeps its optimizer alive, nor takes it into a copy of the network."""

    def __init__(self, optimizer: Thor | None = None) -> None:
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Watch, ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        optimizer = None if self._optimizer is None else self._optimizer()
        if optimizer is None or torch.compiler.is_exporting():
            return output
        return optimizer._watch(layer, (*args, *kwargs.values())[0], output)


def _calling_scaler() -> torch.amp.GradScaler | None:
    """The `GradScaler` whose `step` is on the stack. It unscales gradients, but tells no optimizer of it."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.amp.GradScaler.step.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _layers_of(network: nn.Module, optimized: set[torch.Tensor]) -> dict[nn.Module, torch.Tensor]:
    """The layers to precondition, with their weights. Tied weights and grouped convolutions are left out."""
    owners = Counter[torch.Tensor](
        p for module in network.modules() for p in module.parameters(recurse=False)
    )
    return {
        layer: layer.weight
        for layer in network.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding)
        and getattr(layer, "groups", 1) == 1
        and layer.weight in optimized
        and owners[layer.weight] == 1
    }


def _input_rows(layer: nn.Linear | nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """A layer's input as a matrix: a row for each output position, and a column of ones for the bias."""
    if isinstance(layer, nn.Conv2d):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = functional.pad(inputs, _padding(layer), mode)
        inputs = functional.unfold(padded, layer.kernel_size, layer.dilation, stride=layer.stride).mT
    rows = inputs.reshape(-1, inputs.shape[-1])
    return rows if layer.bias is None else functional.pad(rows, (0, 1), value=1.0)


def _padding(layer: nn.Conv2d) -> list[int]:
    if layer.padding == "same":
        totals = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
    else:
        totals = [0, 0] if layer.padding == "valid" else [2 * int(side) for side in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _inverse(factor: torch.Tensor, damping: float) -> torch.Tensor:
    """The inverse of a damped factor. If Cholesky fails, the damping is raised tenfold and it is retried."""
    shift = math.sqrt(damping)
    if factor.ndim == 1:
        return 1 / (factor + shift)
    identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    for attempt in range(_INVERSION_ATTEMPTS):
        lower, failed = torch.linalg.cholesky_ex(factor + shift * 10**attempt * identity)
        if not failed:
            return torch.cholesky_inverse(lower).contiguous()
    return identity  # It is not finite, so the layer goes by its plain gradient until the next refresh.
