"""Tracing which linear layers feed which, and whether the code between them works on sharded features."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from endospore.parallel.initial import named_tensors
from endospore.tensors.tree import prefixes

_OUTSIDE = "the model's output"
_READS = (torch.Tensor.item, torch.Tensor.__bool__, torch.Tensor.__int__, torch.Tensor.__float__)


@dataclass
class Layer:
    """A `Linear` or an `Embedding`, with what one traced forward pass showed of its use."""

    module: nn.Linear | nn.Embedding
    calls: int = 0
    #: The number of vectors that it gave, over all calls, and the size of an element of them.
    vectors: int = 0
    itemsize: int = 4
    #: The layers whose outputs reach its input with no other such layer between, and the reverse.
    sources: set[str] = field(default_factory=set)
    readers: set[str] = field(default_factory=set)
    #: Whether other code reads its weights, which must then stay whole.
    exposed: bool = False


class Dataflow(TorchFunctionMode):
    """Runs one forward pass on construction, and records the connections between layers in `layers`.

    Attributes:
        activation_bytes: The size of all that the model's innermost modules returned.
    """

    def __init__(self, model: nn.Module, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self._model = model
        self.layers = {
            name: Layer(module)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | nn.Embedding)
            and type(module).forward in (nn.Linear.forward, nn.Embedding.forward)
        }
        self.activation_bytes = 0
        self._weights = {id(p): layer for layer in self.layers.values() for p in layer.module.parameters()}
        self._origins: dict[int, frozenset[str]] = {}
        self._calls: dict[str, Any] = {}
        self._inside = False
        self._proofs: dict[object, bool] = {}
        if any(parameter.is_meta for parameter in model.parameters()):
            inputs, kwargs = _on_tensors((tuple(inputs), dict(kwargs)), lambda tensor: tensor.to("meta"))
        with _quiet(model) as hooks:
            for name, module in model.named_modules():
                hooks.callback(
                    module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True).remove
                )
                hooks.callback(module.register_forward_hook(partial(self._leave, name)).remove)
            with self:
                output = model(*inputs, **kwargs)
        for name in self._sources(output):
            self.layers[name].readers.add(_OUTSIDE)
        users = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        for layer in self.layers.values():
            layer.exposed |= any(users[id(p)] > 1 for p in layer.module.parameters())

    @property
    def order(self) -> list[str]:
        """The layers in the order of their first calls, and then those that had none."""
        return list(dict.fromkeys(name for name in (*self._calls, *self.layers) if name in self.layers))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].is_meta:  # As when a model looks for a shortcut, such as an empty mask.
            return func(torch.zeros((), dtype=args[0].dtype, device="cpu"))
        result = func(*args, **kwargs or {})
        made = _tensors(args[0] if func is torch.Tensor.__setitem__ else result)
        if made and not self._inside:
            for tensor in _tensors((args, kwargs)):
                if id(tensor) in self._weights:
                    self._weights[id(tensor)].exposed = True
            sources = self._sources((args, kwargs))
            self._origins.update((id(tensor), sources) for tensor in made)
        return result

    def _sources(self, value: Any) -> frozenset[str]:
        return frozenset().union(*(self._origins.get(id(tensor), ()) for tensor in _tensors(value)))

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._inside = True
        self._calls.setdefault(name, _on_tensors((args, kwargs), lambda tensor: tensor.detach().to("meta")))
        self._inside = name in self.layers
        for source in self._sources((args, kwargs)) if self._inside else ():
            self.layers[name].sources.add(source)
            self.layers[source].readers.add(name)

    def _leave(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if not any(module.children()):
            self.activation_bytes += sum(t.numel() * t.element_size() for t in _tensors(output))
        if layer := self.layers.get(name):
            layer.calls, layer.itemsize = layer.calls + 1, output.element_size()
            layer.vectors += math.prod(output.shape[:-1])
            self._origins[id(output)] = frozenset([name])
        self._inside = False

    def stays_apart(self, reader: str, ranks: int) -> bool:
        """Whether each rank can compute its part of `reader`'s input from its part of the sources' outputs.

        This is tried out, not reasoned: an activation function passes, and so does attention whose number
        of heads follows from its input. A softmax or a norm over the features fails.
        """
        names = [*sorted(self.layers[reader].sources), reader]
        parent = next(
            p for p in list(prefixes(reader))[1:] if all(p in prefixes(n) for n in names) and p in self._calls
        )
        module = self._model.get_submodule(parent)
        shapes = str(_on_tensors(self._calls[parent], lambda tensor: tensor.shape))
        key = (repr(module), shapes, *(name.removeprefix(parent) for name in names))
        if key not in self._proofs:
            calls = (_few_rows(self._calls[parent]), self._calls[parent])
            self._proofs[key] = any(self._parts_agree(names, parent, call, ranks) for call in calls)
        return self._proofs[key]

    def _parts_agree(self, names: list[str], parent: str, call: Any, ranks: int) -> bool:
        try:
            whole = self._input_of(names, parent, call, 1, 0)
            return all(
                (part := self._input_of(names, parent, call, ranks, rank)).shape == wanted.shape
                and torch.allclose(part, wanted, rtol=1e-3, atol=1e-3)
                for rank, wanted in enumerate(whole.chunk(ranks, -1))
            )
        except Exception:  # as from a reshape to a fixed number of features
            return False

    def _input_of(self, names: list[str], parent: str, call: Any, ranks: int, rank: int) -> torch.Tensor:
        """Run the parent on random numbers, with stand-ins for its layers, until it reaches the last name."""
        generator = torch.Generator().manual_seed(0)

        def noise(like: torch.Tensor) -> torch.Tensor:
            if like.is_floating_point():
                return torch.randn(like.shape, generator=generator, device="cpu")
            return torch.full(like.shape, like.dtype is torch.bool, dtype=like.dtype, device="cpu")

        def stand_in(name: str, layer: nn.Linear | nn.Embedding, given: torch.Tensor) -> torch.Tensor:
            if name == names[-1]:
                raise _Reached(given)
            shape = (
                (*given.shape[:-1], layer.out_features)
                if isinstance(layer, nn.Linear)
                else (*given.shape, layer.embedding_dim)
            )
            output = noise(torch.empty(shape, device="meta"))
            return output.chunk(ranks, -1)[rank].contiguous() if name in names else output

        module = self._model.get_submodule(parent)
        others = {
            n: noise(t)
            for n, t in named_tensors(module)
            if id(t) not in self._weights or self._weights[id(t)].exposed
        }
        with _quiet(module) as undo:
            for name, layer in self.layers.items():
                vars(layer.module)["forward"] = partial(stand_in, name, layer.module)
                undo.callback(vars(layer.module).pop, "forward")
            try:
                torch.func.functional_call(module, others, *_on_tensors(call, noise))
            except _Reached as reached:
                found: torch.Tensor = reached.args[0]
                return found
        raise LookupError(f"{names[-1]} was not called")


class _Reached(Exception):
    """Ends a trial run, with the input of the layer in question."""


@contextlib.contextmanager
def _quiet(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Run a model in evaluation mode without gradients, then restore its modes and the CPU's RNG state."""
    with contextlib.ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield undo


def _few_rows(call: Any) -> Any:
    """The same arguments with a small batch, on which most modules can be tried much faster."""
    batch = next((len(tensor) for tensor in _tensors(call) if tensor.ndim > 1), None)
    return _on_tensors(
        call, lambda tensor: tensor[:3] if tensor.ndim > 1 and len(tensor) == batch else tensor
    )


def _on_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_aggregate(value, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _on_tensors(value, found.append)
    return found
