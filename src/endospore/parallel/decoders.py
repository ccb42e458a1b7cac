"""Pipeline stages of a Hugging Face model, whose forward pass branches too much to be traced.

Each stage runs that forward pass itself, on a copy of the model in which other stages' layers are stand-ins.
So masks and rotary positions are worked out on every stage, and only the hidden state and the inputs travel.
A stand-in's own outputs are NaN: a model that needs them is refused, and could not go wrong in silence.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from endospore.errors import UsageError
from endospore.parallel.inputs import Signature
from endospore.parallel.layers import parameter_bytes, repeated
from endospore.pytorch.data.batches import tensors_in
from endospore.tensors.tree import join, prefixes

#: An attribute of a module that has only part of what the model has under its name.
PARTIAL = "_is_partial"


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module of the same class with the same members, which can be replaced without changing the first."""
    twin = copy.copy(module)
    vars(twin).update(
        {key: value.copy() for key, value in vars(module).items() if type(value) in (dict, set)}
    )
    return twin


@dataclass
class _StageState:
    """What the stand-ins of one stage share while it runs."""

    #: The hidden state that the stage has received, and once its own blocks have run, the one to send.
    hidden: Any = None
    done: bool = False
    #: Whether the model's blocks return a tuple that begins with the hidden state.
    tupled: bool = False


class _StandIn(nn.Module):
    """In the place of another stage's layer, with that layer's plain attributes."""

    def __init__(self, layer: nn.Module, flow: _StageState) -> None:
        super().__init__()
        plain = {k: v for k, v in vars(layer).items() if isinstance(v, str | int | float) and k[0] != "_"}
        vars(self).update(plain, **{PARTIAL: True})
        self._flow = flow


class _OuterLayer(_StandIn):
    """Replaces another stage's embedding, norm or head. It returns NaNs of the right shape."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        hidden: torch.Tensor = self._flow.hidden
        given = next(iter(tensors_in((args, kwargs))), hidden)
        like = given if given.ndim == 3 and given.is_floating_point() else hidden
        width = vars(self).get("out_features") or vars(self).get("embedding_dim") or like.shape[-1]
        if self._flow.done and "out_features" in vars(self):
            width = 1  # Nobody will read these logits, so keep them small.
        return hidden.new_full((), math.nan).expand(*like.shape[:-1], width)


class _EarlierBlock(_StandIn):
    """Replaces a block of an earlier stage. It returns the hidden state that this stage received."""

    def forward(self, *_: Any, **__: Any) -> Any:
        hidden = self._flow.hidden
        return (hidden, hidden.new_full((), math.nan)) if self._flow.tupled else hidden


class _LaterBlock(_EarlierBlock):
    """Replaces a block of a later stage. The first to run keeps its input as this stage's output."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._flow.done:
            self._flow.hidden, self._flow.done = _hidden_among(args, kwargs), True
        return super().forward()


def _hidden_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


class DecoderStage(nn.Module):
    """One stage. It takes and returns the hidden state followed by the model's inputs.

    The first stage takes only the inputs. The last returns the model's one output as a tensor, which
    `as_output` wraps as the model would.
    """

    def __init__(self, model: nn.Module, flow: _StageState, first: bool, output: _OutputForm) -> None:
        super().__init__()
        # The two share their members, so this has the model's names and sees what replaces its layers.
        vars(self).update({key: vars(model)[key] for key in ("_modules", "_parameters", "_buffers")})
        vars(self)["_model"] = model
        self._flow, self._first, self._output = flow, first, output
        self.signature = Signature(1)

    def forward(self, *given: torch.Tensor) -> Any:
        model, inputs = vars(self)["_model"], given if self._first else given[1:]
        args, kwargs = self.signature.arguments(inputs)
        if kwargs.get("labels") is not None:
            raise UsageError("in a pipeline, give the labels as `target`, and work out the loss in `loss_fn`")
        model.training, self._flow.hidden = self.training, None if self._first else given[0]
        try:
            output = type(model).forward(model, *args, **kwargs)
            if self._flow.done:
                return self._flow.hidden.contiguous(), *(tensor.clone() for tensor in inputs)
        finally:
            self._flow.hidden, self._flow.done = None, False
        return output if self._output.field is None else output[self._output.field]

    def as_output(self, tensor: torch.Tensor) -> Any:
        kind, field = self._output.kind, self._output.field
        return tensor if field is None else kind(**{field: tensor})


@dataclass(frozen=True)
class _OutputForm:
    kind: type
    #: The one key that it has, unless it is a tensor.
    field: str | None


class DecoderSplitter:
    """Builds the stages of a model that is a list of blocks, with some layers before and after it."""

    def __init__(self, model: nn.Module) -> None:
        self._model, lists = model, repeated(model)
        self._list = max(lists, key=lambda name: parameter_bytes(lists[name]), default="")
        if not self._list:
            raise self._refusal("it has no list of blocks")
        self.blocks = {join(self._list, key): block for key, block in lists[self._list].named_children()}
        self._path = set(prefixes(self._list)) | {""}
        self._outer = {
            name: child
            for home in sorted(self._path - {self._list})
            for key, child in model.get_submodule(home).named_children()
            if (name := join(home, key)) not in self._path and any(True for _ in child.parameters())
        }
        reasons = []
        for self._tupled in (False, True):
            try:
                self._before, self._output = self._probe()
                return
            except Exception as error:
                reasons.append(error)
        raise self._refusal(str(reasons[0]) or repr(reasons[0])) from reasons[0]

    def sizes(self) -> list[int]:
        """The bytes of each block, with the layers before the first and after the last counted to those."""
        sizes = list(map(parameter_bytes, self.blocks.values()))
        for name, layer in self._outer.items():
            sizes[0 if name in self._before else -1] += parameter_bytes(layer)
        return sizes

    def stage(self, start: int, stop: int) -> DecoderStage:
        """The stage that has these blocks. The first and the last also have the layers around them."""
        flow, replaced = _StageState(tupled=self._tupled), dict[str, nn.Module]()
        for at, (name, block) in enumerate(self.blocks.items()):
            if not start <= at < stop:
                replaced[name] = (_EarlierBlock if at < start else _LaterBlock)(block, flow)
        for name, layer in self._outer.items():
            if start > 0 if name in self._before else stop < len(self.blocks):
                replaced[name] = _OuterLayer(layer, flow)
        return DecoderStage(self._copy(replaced), flow, start == 0, self._output)

    def _copy(
        self,
        replaced: Mapping[str, nn.Module],
        other: Callable[[nn.Module], nn.Module] = lambda layer: layer,
        name: str = "",
    ) -> nn.Module:
        twin = shallow_copy(self._model.get_submodule(name))
        setattr(twin, PARTIAL, True)
        if is_pretrained(twin):  # A cache would have to hold every block's keys.
            config: Any = copy.copy(twin.config)
            config.use_cache = False
            twin.config = config
        for key, child in list(twin.named_children()):
            inner = join(name, key)
            if inner in self._path:
                twin.add_module(key, self._copy(replaced, other, inner))
            else:
                twin.add_module(key, replaced[inner] if inner in replaced else other(child))
        return twin

    def _probe(self) -> tuple[set[str], _OutputForm]:
        """Run a copy that has no weights on a few tokens, to see that only the hidden state links the blocks.

        Returns the names of the layers that come before the blocks, and the form of the output.
        """
        config: Any = next(module.config for module in self._model.modules() if is_pretrained(module))
        flow, called = (
            _StageState(torch.zeros(2, 3, config.hidden_size, device="cpu"), tupled=self._tupled),
            list[str](),
        )
        replaced: dict[str, nn.Module] = {n: _OuterLayer(layer, flow) for n, layer in self._outer.items()}
        replaced |= {name: _EarlierBlock(block, flow) for name, block in self.blocks.items()}
        names = {layer: name for name, layer in replaced.items()}

        def note(layer: nn.Module, args: Any, kwargs: Any) -> None:
            hidden, follows = _hidden_among(args, kwargs), bool(called) and called[-1] in self.blocks
            called.append(names[layer])
            others = [tensor for tensor in tensors_in((args, kwargs)) if tensor is not hidden]
            if called[-1] in self.blocks and (
                (follows and hidden is not flow.hidden) or any(tensor.isnan().any() for tensor in others)
            ):
                raise ValueError(f"{called[-1]} needs more than the output of the block before it")

        for layer in names:
            layer.register_forward_pre_hook(note, with_kwargs=True)
        model = self._copy(replaced, lambda layer: _with_zeros(copy.deepcopy(layer)))
        with torch.no_grad(), torch.device("cpu"):
            output = type(model).forward(model.eval(), torch.ones(2, 3, dtype=torch.long))
        first = called.index(next(iter(self.blocks)))
        if called[first : first + len(self.blocks)] != list(self.blocks):
            raise ValueError(f"it does not run the blocks of {self._list} one straight after the other")
        if not {*called[:first]}.isdisjoint(called[first:]):
            raise ValueError("it calls one layer both before its blocks and after them")
        if isinstance(output, torch.Tensor):
            return {*called[:first]}, _OutputForm(torch.Tensor, None)
        if not isinstance(output, Mapping) or len(output) != 1:
            found = list(output) if isinstance(output, Mapping) else type(output).__name__
            raise ValueError(f"it returns {found}, and only one tensor can leave the last stage")
        return {*called[:first]}, _OutputForm(type(output), next(iter(output)))

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"{type(self._model).__name__} cannot be cut into stages: {reason}. A Hugging Face model must "
            "take tokens, and pass one hidden state through one list of blocks."
        )


def _with_zeros(layer: nn.Module) -> nn.Module:
    """Move a layer without parameters to the CPU, with its buffers set to zero."""
    for buffer in layer.to_empty(device="cpu").buffers():
        buffer.zero_()
    return layer
