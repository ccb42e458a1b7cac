"""Making a model compute the right answers from weights that stay scrambled."""

from __future__ import annotations

import functools
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from endospore.api.loading import load_into
from endospore.checkpoint.load_report import LoadReport
from endospore.deploy.secret_file import Scramble, read_secret
from endospore.errors import MismatchError, UsageError, WrongKeyError
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.storage.location import PathLike

Secret = str | os.PathLike[str]


def load_obfuscated(model: nn.Module, path: PathLike, secret: Secret, **options: Any) -> LoadReport:
    """`endospore.load_into(model, path, **options)`, and then `attach_secret`."""
    scrambles = read_secret(secret)
    _require_plain(model)
    report = load_into(model, path, **options)
    attach(model, scrambles, origin=secret)
    return report


def attach_secret(model: nn.Module, secret: Secret, *, check: bool = True) -> None:
    """Hook a model that holds obfuscated weights, so that its forward passes give the original's results.

    Its parameters and its `state_dict` stay scrambled. A `WrongKeyError` says that the secret was made for
    other weights; pass `check=False` for weights that have been trained since.

        model = AutoModelForCausalLM.from_pretrained("gpt2-shipped")
        attach_secret(model, "gpt2.secret")
    """
    attach(model, read_secret(secret), origin=secret, check=check)


def attach(
    model: nn.Module, scrambles: Mapping[str, Scramble], *, origin: object, check: bool = True
) -> None:
    _require_plain(model)
    tensors = {
        **dict(model.named_buffers(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    found = _locate(tensors, scrambles, origin, check)
    by_layer: defaultdict[nn.Module, dict[str, Scramble]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if id(tensor) in found:
            path, _, key = name.rpartition(".")
            by_layer[model.get_submodule(path)][key] = found[id(tensor)]
    for module in model.modules():
        # Only the modules above a scrambled layer can read its weights as they run.
        if module in by_layer or any(child in by_layer for child in module.modules()):
            shortcut = _shortcut(module, by_layer.get(module, {}))
            if module in by_layer:
                vars(module)["_scrambles"] = (
                    {k: _Unscramble(one) for k, one in by_layer[module].items()},
                    shortcut,
                )
                module.__class__ = _revealing(
                    cast(Any, type(module)), tuple(by_layer[module]), shortcut is not None
                )
            if shortcut is None and type(module).forward is not nn.Module.forward:
                module.register_forward_pre_hook(_enter, prepend=True)
                module.register_forward_hook(_leave, always_call=True)


def _require_plain(model: nn.Module) -> None:
    if any("_scrambles" in vars(module) for module in model.modules()):
        raise UsageError("a secret is attached to this model already. Build the model again to use another.")
    if any(is_dtensor(tensor) or tensor.is_meta for tensor in model.parameters()):
        raise UsageError("a secret needs a model whose weights are whole, and not on the meta device")


def _locate(
    tensors: Mapping[str, torch.Tensor], scrambles: Mapping[str, Scramble], origin: object, check: bool
) -> dict[int, Scramble]:
    """Match the scrambles to the model's tensors, by `id`. Their names may differ by a prefix."""
    fitting = False
    for old, new in _prefix_changes(tensors, scrambles):
        named = {new + name.removeprefix(old): one for name, one in scrambles.items() if name.startswith(old)}
        if all(name in tensors and tensors[name].shape == one.shape for name, one in named.items()):
            fitting = True
            if not check or all(_begins_with(tensors[name], one.sample) for name, one in named.items()):
                return {id(tensors[name]): one for name, one in named.items()}
    if fitting:
        raise WrongKeyError("this secret was not made for the weights that the model holds", path=origin)
    absent = [
        name for name, one in scrambles.items() if name not in tensors or tensors[name].shape != one.shape
    ]
    message = f"the secret does not fit this model, which lacks {', '.join(map(repr, absent)):.300}"
    raise MismatchError(message, path=origin, missing=absent)


def _prefix_changes(tensors: Mapping[str, Any], scrambles: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "", ""
    first = next(iter(scrambles))
    yield from (("", name.removesuffix(first)) for name in tensors if name.endswith(f".{first}"))
    # Dropping a prefix leaves out the secret's other tensors, such as those of an average kept beside.
    tops = {name.partition(".")[0] for name in tensors}
    for name in dict.fromkeys(name.partition(".")[0] for name in scrambles):
        if all(other.partition(".")[0] not in tops for other in scrambles):
            yield f"{name}.", ""


def _begins_with(tensor: torch.Tensor, sample: tuple[float, ...]) -> bool:
    """Whether a tensor's first values are `sample`, within a tolerance that allows for a change of dtype."""
    values = tensor.detach().reshape(-1)[: len(sample)].cpu().double().numpy()
    return len(values) == len(sample) and bool(np.allclose(values, sample, rtol=0.02, atol=1e-7))


class _ForwardDepth(threading.local):
    depth = 0


_running = _ForwardDepth()


def _enter(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _running.depth += 1


def _leave(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _running.depth = max(0, _running.depth - 1)


@functools.cache
def _revealing(base: Any, keys: tuple[str, ...], has_shortcut: bool) -> type[nn.Module]:
    """A subclass of `base` whose attributes `keys` give unscrambled copies during a forward pass."""

    def reveal(key: str) -> property:
        def get(self: Any) -> torch.Tensor:
            stored = _stored(self, key)
            running = torch.compiler.is_compiling() or _running.depth
            return self._scrambles[0][key](stored) if running else stored  # type: ignore[no-any-return]

        return property(get)

    def forward(self: Any, input: torch.Tensor) -> Any:
        return self._scrambles[1](self, input)

    members: dict[str, Any] = {key: reveal(key) for key in keys} | {"__module__": base.__module__}
    return type(base.__name__, (base,), members | ({"forward": forward} if has_shortcut else {}))


def _stored(module: nn.Module, key: str) -> Any:
    return nn.Module.__getattr__(module, key)


class _Constants:
    """Caches arrays as tensors for each device and dtype that the weights are moved to."""

    def __init__(self, *arrays: Any) -> None:
        with torch.inference_mode(False):
            self._given = [None if array is None else torch.tensor(array, device="cpu") for array in arrays]
        self._made: dict[object, list[Any]] = {}

    def like(self, tensor: torch.Tensor) -> list[Any]:
        key = tensor.device, tensor.dtype
        if torch.compiler.is_compiling():
            return self._converted(*key)
        if key not in self._made:
            with torch.inference_mode(False):
                self._made[key] = self._converted(*key)
        return self._made[key]

    def _converted(self, device: torch.device, dtype: torch.dtype) -> list[Any]:
        return [
            t if t is None else t.to(device, dtype if t.is_floating_point() else t.dtype) for t in self._given
        ]


class _Unscramble:
    """Makes an unscrambled copy of a stored tensor."""

    def __init__(self, scramble: Scramble) -> None:
        self._axes = list(scramble.orders)
        self._constants = _Constants(1 / scramble.factors, *map(np.argsort, scramble.orders.values()))

    def __call__(self, stored: torch.Tensor) -> torch.Tensor:
        inverse, *orders = self._constants.like(stored)
        clear: torch.Tensor = stored * inverse
        for axis, order in zip(self._axes, orders, strict=True):
            clear = clear.index_select(axis, order)
        return clear


def _shortcut(
    layer: nn.Module, scrambles: Mapping[str, Scramble]
) -> _ScrambledLinear | _ScrambledEmbedding | None:
    """A replacement `forward` that uses the scrambled weight directly, or None if the layer has none."""
    kind, weight = type(layer), scrambles.get("weight")
    if weight is None or len(weight.axes) > 1 or "forward" in vars(layer):
        return None
    # GPT-2's `Conv1D` is a linear layer whose weight is transposed.
    transposed = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if kind.forward is nn.Linear.forward or transposed:
        return _ScrambledLinear(weight, scrambles.get("bias"), out_axis=int(transposed))
    if kind.forward is nn.Embedding.forward and weight.axes <= {0} and layer.max_norm is None:
        return _ScrambledEmbedding(weight, cast(nn.Embedding, layer).padding_idx)
    return None


class _ScrambledEmbedding:
    """Finds an embedding's rows where they are stored, and undoes the scaling of just those."""

    def __init__(self, weight: Scramble, padding: int | None) -> None:
        rows = weight.shape[0]
        places = np.argsort(weight.orders.get(0, np.arange(rows)))
        self._padding = None if padding is None else int(places[padding])
        self._constants = _Constants(np.broadcast_to(1 / weight.factors, (rows, 1)), places[:, None])

    def __call__(self, layer: Any, given: torch.Tensor) -> torch.Tensor:
        weight = _stored(layer, "weight")
        inverse, places = self._constants.like(weight)
        rows = functional.embedding(given, places).squeeze(-1)
        options = {"scale_grad_by_freq": layer.scale_grad_by_freq, "sparse": layer.sparse}
        found = functional.embedding(rows, weight, self._padding, **options)
        return found * functional.embedding(rows, inverse)


class _ScrambledLinear:
    """Runs a matrix product on the scrambled weight itself, and undoes the scrambling on the activations."""

    def __init__(self, weight: Scramble, bias: Scramble | None, *, out_axis: int) -> None:
        (axis,) = weight.axes or {out_axis}
        self._transposed, self._on_output = out_axis == 1, axis == out_axis
        order, factors = weight.orders.get(axis), weight.factors.reshape(-1)
        self._undo_bias = _Unscramble(bias) if bias else None
        self._bias_matches = (
            self._on_output
            and bias is not None
            and (
                np.array_equal(bias.factors, factors)
                and np.array_equal(bias.orders.get(0, ()), weight.orders.get(axis, ()))
            )
        )
        back = None if order is None else np.argsort(order)
        self._constants = _Constants(1 / factors, order, back)

    def __call__(self, layer: nn.Module, given: torch.Tensor) -> torch.Tensor:
        weight, bias = _stored(layer, "weight"), _stored(layer, "bias")
        weight = weight.t() if self._transposed else weight
        if self._undo_bias and not self._bias_matches:
            bias = self._undo_bias(bias)
        if not self._on_output:
            inverse, order, _ = self._constants.like(given)
            return functional.linear(
                given * inverse if order is None else _taken(given, order).mul_(inverse), weight, bias
            )
        if bias is not None and not self._bias_matches:
            inverse, order, _ = self._constants.like(bias)
            bias = (bias if order is None else bias[order]) / inverse
        result = functional.linear(given, weight, bias)
        inverse, _, back = self._constants.like(result)
        return result.mul_(inverse) if back is None else _taken(result.mul_(inverse), back)


def _taken(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return values.gather(-1, order.expand(values.shape))
