"""Cutting a model's forward pass into stages, whose layers keep the names that they had in the whole."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import fx, nn

from endospore.errors import UsageError
from endospore.parallel.decoders import DecoderSplitter, DecoderStage, is_pretrained, shallow_copy
from endospore.parallel.initial import named_tensors
from endospore.parallel.inputs import Signature
from endospore.parallel.layers import parameter_bytes, repeated
from endospore.tensors.tree import prefixes

_FACTS = {"shape", "size", "dim", "ndim", "numel", "device", "dtype"}
_CONSTANTS = (bool, int, float, str, type(None))


def split(model: nn.Module, count: int, cuts: Sequence[str] | None = None) -> list[nn.Module]:
    """Cut a model into `count` pipeline stages, which share its layers.

    Each stage takes the tuple of tensors that the one before it returns. The first takes the model's required
    inputs, unless an `InputBinder` changes that.
    """
    try:
        stages = _decoder(model, count, cuts) if is_pretrained(model) else _traced(model, count, cuts)
    except _UntraceableError:
        if not any(map(is_pretrained, model.modules())):
            raise
        stages = _decoder(model, count, cuts)  # It is a wrapper, such as an adapter's.
    _keep_state(model, stages)
    for stage in stages:
        stage.training = model.training
    return stages


class InputBinder:
    """Retraces pipeline stages for other model inputs, such as keywords. It holds none of the weights."""

    def __init__(self, model: nn.Module, stages: Sequence[nn.Module], cuts: Sequence[str] | None) -> None:
        """Call this with all the stages, before they are sharded."""
        self._forwards: dict[Signature, list[fx.GraphModule] | None] = {_required(model): None}
        #: For each later stage, its first layer, and how often the stages before it call that.
        self._starts: list[tuple[str, int]] = []
        if isinstance(stages[0], fx.GraphModule):
            self._model, self._inner = _weightless(model, {}), _inner(model, cuts)
            called: list[str] = []
            for stage in stages:
                own = [str(node.target) for node in _calls(cast(fx.GraphModule, stage).graph)]
                self._starts += [(own[0], called.count(own[0]))] if called else []
                called += own

    def bind(self, stages: Mapping[int, nn.Module], signature: Signature) -> None:
        """Make these stages, keyed by their index, take their inputs as `signature` describes from now on."""
        if odd := [name for name, value in signature.constants if not isinstance(value, _CONSTANTS)]:
            raise UsageError(f"in a pipeline, {odd[0]!r} must be a tensor, a number, a string or None")
        for at, stage in stages.items():
            if isinstance(stage, DecoderStage):
                stage.signature = signature
                continue
            if signature not in self._forwards:
                self._forwards[signature] = self._trace(signature)
            vars(stage).pop("forward", None)
            if twins := self._forwards[signature]:
                stage.forward = _forward_on(stage, twins[at])

    def _trace(self, signature: Signature) -> list[fx.GraphModule]:
        root, graph = _trace(self._model, self._inner, signature)
        calls = _calls(graph)
        starts = [[node for node in calls if node.target == name][n : n + 1] for name, n in self._starts]
        if not all(starts):
            raise UsageError(f"with the inputs {signature}, the model skips a stage's first layer")
        return _cut(root, graph, [node for (node,) in starts])


def _forward_on(stage: nn.Module, twin: fx.GraphModule) -> Callable[..., Any]:
    """A `forward` for `stage` that runs the graph of `twin`, traced without weights, on its own layers."""
    held = {name for name, _ in named_tensors(stage, every_name=True)}
    held |= {
        name for name, layer in stage.named_modules(remove_duplicate=False) if type(layer) is not nn.Module
    }
    for node in twin.graph.nodes:
        if node.op == "get_attr" and node.target.startswith("_tensor_constant"):
            name = f"_constant_{id(twin)}{node.target}"  # Each trace counts its constants from 0.
            device = next((tensor.device for _, tensor in named_tensors(stage)), None)
            vars(stage)[name], node.target = getattr(twin, node.target).to(device), name
            twin.recompile()
        elif node.op in ("get_attr", "call_module") and node.target not in {*held, *vars(stage)}:
            raise UsageError(
                f"the model uses {node.target!r} only with these inputs, so it is on no stage that could. "
                "Make them required arguments of `forward`."
            )
    return partial(type(twin).forward, stage)


def _weightless(module: nn.Module, made: dict[int, Any]) -> nn.Module:
    """A copy on the meta device, which is enough to trace."""
    if id(module) not in made:
        twin = made[id(module)] = shallow_copy(module)
        for key, child in module.named_children():
            twin.add_module(key, _weightless(child, made))
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            empty = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
            setattr(twin, key, made.setdefault(id(tensor), empty))
    return cast(nn.Module, made[id(module)])


def _decoder(model: nn.Module, count: int, cuts: Sequence[str] | None) -> list[nn.Module]:
    decoder = DecoderSplitter(model)
    places = _balanced(decoder.sizes(), count) if cuts is None else _named(list(decoder.blocks), cuts)
    return [decoder.stage(*bounds) for bounds in itertools.pairwise([0, *places, len(decoder.blocks)])]


def _traced(model: nn.Module, count: int, cuts: Sequence[str] | None) -> list[nn.Module]:
    root, graph = _trace(model, _inner(model, cuts), _required(model))
    calls = _calls(graph)
    if cuts is not None:
        return [*_cut(root, graph, [calls[at] for at in _named([str(node.target) for node in calls], cuts)])]
    sizes = {node: n for node in calls if (n := parameter_bytes(root.get_submodule(str(node.target))))}
    return [*_cut(root, graph, [list(sizes)[at] for at in _balanced(list(sizes.values()), count)])]


def _inner(model: nn.Module, cuts: Sequence[str] | None) -> set[str]:
    """The modules whose own forward passes are traced."""
    if cuts:
        return {name for cut in cuts for name in list(prefixes(cut))[1:]}
    return {name for container in repeated(model) for name in prefixes(container)}


def _required(model: nn.Module) -> Signature:
    arguments = inspect.signature(model.forward).parameters.values()
    return Signature(sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments) or 1)


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_module"]


def _cut(root: nn.Module, graph: fx.Graph, starts: list[fx.Node]) -> list[fx.GraphModule]:
    sections: list[list[fx.Node]] = [[]]
    for node in graph.nodes:
        if node in starts:
            sections.append([])
        sections[-1].append(node)
    return [fx.GraphModule(root, part, "Stage") for part in _graphs(sections)]


class _UntraceableError(UsageError):
    """The code between a model's layers cannot be traced."""


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, inner: Collection[str]) -> None:
        super().__init__()
        self._inner = inner

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name not in self._inner


def _trace(model: nn.Module, inner: Collection[str], signature: Signature) -> tuple[nn.Module, fx.Graph]:
    """The forward pass of the model and of the modules in `inner`, with other optional arguments left out."""

    def forward(self: nn.Module, inputs: Any) -> Any:
        args, kwargs = signature.arguments([inputs[index] for index in range(len(signature))])
        return type(model).forward(self, *args, **kwargs)

    traces, modes = [], {module: module.training for module in model.modules()}
    try:
        for mode in (True, False):
            root = copy.copy(model.train(mode))
            root.__class__ = type("Root", (type(model),), {"forward": forward})
            traces.append((root, _Tracer(inner).trace(root)))
    except Exception as error:
        raise _UntraceableError(
            f"the forward pass of {type(model).__name__} cannot be cut into stages: {error}. The code "
            "between its layers must not branch on tensors or their shapes; move such code into a layer."
        ) from error
    finally:
        for module, mode in modes.items():
            module.training = mode
    if str(traces[0][1]) != str(traces[1][1]):
        raise UsageError(
            f"the code between the layers of {type(model).__name__} depends on `training`, which a stage "
            "would fix for good. Move it into a layer, such as `nn.Dropout`."
        )
    root, graph = traces[0]
    (packed,) = graph.find_nodes(op="placeholder")
    for index, item in enumerate(list(packed.users)):
        with graph.inserting_before(packed):
            item.replace_all_uses_with(graph.placeholder(f"input_{index}"))
        graph.erase_node(item)
    graph.erase_node(packed)
    return root, graph


def _named(names: list[str], cuts: Sequence[str]) -> list[int]:
    places = [next((at for at, name in enumerate(names) if cut in prefixes(name)), -1) for cut in cuts]
    if any(later <= earlier for earlier, later in itertools.pairwise([0, *places])):
        raise UsageError(f"the cuts {tuple(cuts)} must be later and later layers among {names[1:]!s:.500}")
    return places


def _balanced(sizes: list[int], count: int) -> list[int]:
    if len(sizes) < count:
        raise UsageError(f"{len(sizes)} layers with parameters cannot fill {count} stages. Name the cuts.")
    before, places = list(itertools.accumulate(sizes, initial=0)), [0]
    for stage in range(1, count):
        share = before[-1] * stage / count
        room = range(places[-1] + 1, len(sizes) - (count - stage) + 1)
        places.append(min(room, key=lambda at: abs(before[at] - share)))
    return places[1:]


def _graphs(sections: list[list[fx.Node]]) -> list[fx.Graph]:
    """A graph for each section of nodes. Only tensors pass between them; shapes are recomputed in each."""
    nodes = list(itertools.chain(*sections))
    facts: set[fx.Node] = set()
    for node in nodes:
        asked = node.args[1] if node.target is getattr else node.target if node.op == "call_method" else None
        arithmetic = getattr(node.target, "__module__", None) in ("_operator", "math")
        if asked in _FACTS or (arithmetic and facts.issuperset(node.all_input_nodes)):
            facts.add(node)

    def travellers(node: fx.Node) -> set[fx.Node]:
        if node in facts or node.op == "get_attr":
            return set().union(*map(travellers, node.all_input_nodes))
        return {node}

    graphs, passed = [], []  # type: list[fx.Graph], list[fx.Node]
    for section in reversed(sections):
        own = [node for node in section if node not in facts and node.op != "get_attr"]
        needed = set(passed).union(*(travellers(given) for node in own for given in node.all_input_nodes))
        taken = [node for node in nodes if node in needed.difference(own)]
        graphs.append(_graph(taken, own, passed))
        passed = taken
    return graphs[::-1]


def _graph(taken: list[fx.Node], own: list[fx.Node], passed: list[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    made = {node: graph.placeholder(f"given_{index}") for index, node in enumerate(taken)}

    def value(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = graph.node_copy(node, value)
        return made[node]

    for node in own:
        value(node)
    if own[-1].op != "output":
        graph.output(tuple(graph.call_method("contiguous", (value(node),)) for node in passed))
    return graph


def _keep_state(model: nn.Module, stages: list[nn.Module]) -> None:
    """Add to the stages any tensors that they lack, so that together they have the model's `state_dict`.

    Each stage that uses a tied weight also gets it under its first name, by which optimizer state is saved.
    """
    saved = model.state_dict().keys()
    held = {name for stage in stages for name in stage.state_dict()}
    first_names = dict(model.named_parameters())
    holdings = [{id(tensor) for _, tensor in named_tensors(stage)} for stage in stages]
    for name, tensor in named_tensors(model, every_name=True):
        users = [stage for stage, ids in zip(stages, holdings, strict=True) if id(tensor) in ids]
        if name in saved and (name not in held or (name in first_names and len(users) > 1)):
            for stage in users or stages[:1]:
                attach(stage, name, tensor)
    for stage in stages:
        order_like(stage, model)
        for name, buffer in list(stage.named_buffers(remove_duplicate=False)):
            if name not in saved:
                attach(stage, name, buffer, persistent=False)


def order_like(part: nn.Module, whole: nn.Module) -> None:
    children = dict(part.named_children())
    for name, original in whole.named_children():
        if (child := children.get(name)) is not None:
            delattr(part, name)
            part.add_module(name, child)
            if child is not original:
                order_like(child, original)


def attach(root: nn.Module, name: str, value: nn.Module | torch.Tensor, *, persistent: bool = True) -> None:
    """Put a layer or a tensor under a dotted name, making empty modules on the way to it."""
    *path, key = name.split(".")
    for part in path:
        if not hasattr(root, part):
            root.add_module(part, nn.Module())
        root = getattr(root, part)
    if isinstance(value, nn.Module | nn.Parameter):
        setattr(root, key, value)
    else:
        root.register_buffer(key, value, persistent=persistent)
