"""`find_plan`: the fastest tensor-parallel plan that fits in memory, by a cost model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import nn

from endospore.errors import UsageError
from endospore.parallel.dataflow import Dataflow, Layer
from endospore.parallel.plan import Plan, Style, cut_dimension

#: How many choices a front keeps. Beyond it they are thinned evenly, so the search is no longer exact.
_FRONT = 200


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The machine, and the training run on it. The defaults are round figures for GPUs in one node."""

    flops_per_s: float = 1e14
    #: What a rank can send, and what starting a collective takes.
    bytes_per_s: float = 2e11
    latency_s: float = 1e-5
    #: How many tensors of its size each trained weight brings: itself, its gradient and Adam's two.
    copies: float = 4

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (0 < value < math.inf or (field.name == "latency_s" and value == 0)):
                raise UsageError(f"{field.name} must be a positive number, not {value!r}")


class _PartialPlan(NamedTuple):
    memory: float
    time: float
    #: Pairs of a name and a style, nested as the choices were joined.
    styles: Any = ()

    def join(self, other: _PartialPlan) -> _PartialPlan:
        return _PartialPlan(self.memory + other.memory, self.time + other.time, [self.styles, other.styles])


def find_plan(
    model: nn.Module,
    *inputs: Any,
    ranks: int,
    kwargs: Mapping[str, Any] | None = None,
    memory_bytes: float = math.inf,
    costs: Costs | None = None,
    cut_all: bool = False,
    align: int = 1,
) -> Plan:
    """Choose a style for each `Linear` and `Embedding`, for `ranks` tensor-parallel ranks.

    The model runs once on the inputs, which should be one rank's batch. It may be on the meta device, and
    no process group is needed. `memory_bytes` limits each rank's weights, gradients, optimizer state and
    activations. `cut_all` leaves no layer whole that can be cut, and parts are multiples of `align` wide.

        plan = find_plan(model, batch, ranks=2, memory_bytes=40e9)
        print(plan.explain())
    """
    if not all(type(number) is int and number > 0 for number in (ranks, align)):
        raise UsageError(f"ranks and align must be whole numbers of at least 1; got {ranks!r} and {align!r}")
    search = _Search(Dataflow(model, inputs, kwargs or {}), ranks, costs or Costs(), cut_all, align)
    base = search.flow.activation_bytes + search.state_bytes(model)
    front = search.front()
    fitting = [choice for choice in front if base + choice.memory <= memory_bytes]
    if not fitting:
        raise UsageError(
            f"no plan for {ranks} ranks fits in {memory_bytes:,.0f} bytes: the smallest needs "
            f"{base + front[0].memory:,.0f}. Use more ranks, a smaller batch, or optimizer shards."
        )
    best, styles = fitting[-1], dict[str, Style]()
    pending = [best.styles]
    while pending:
        item = pending.pop()
        pending += item if isinstance(item, list) else ()
        styles.update([item] if item and isinstance(item, tuple) else ())
    styles = {name: styles[name] for name in search.flow.layers}
    reasons = {name: search.reason(name, styles) for name in styles}
    return Plan(
        styles, ranks=ranks, reasons=reasons, step_s=best.time, memory_bytes=round(base + best.memory)
    )


class _Search:
    """Searches for the Pareto front of memory and time. Memory is relative to the unsharded model's.

    A layer can take `row` if all its sources can take `column`. Each source has then no other reader, so
    these pairings form a forest, and the best trade-offs of memory and time are built from its leaves up.
    """

    def __init__(self, flow: Dataflow, ranks: int, costs: Costs, cut_all: bool, align: int) -> None:
        self.flow, self._ranks, self._costs, self._cut_all, self._align = flow, ranks, costs, cut_all, align
        self._feeders = {name: sorted(flow.layers[name].sources) for name in flow.layers if self._pairs(name)}

    def state_bytes(self, module: nn.Module) -> float:
        weights = sum(p.nbytes * (self._costs.copies if p.requires_grad else 1) for p in module.parameters())
        return weights + sum(buffer.nbytes for buffer in module.buffers())

    def front(self) -> list[_PartialPlan]:
        """The plans that no other beats on both memory and time, from the least memory to the least time."""
        fed = {source for sources in self._feeders.values() for source in sources}
        # For each layer, the choices for it and all that feeds it: as it likes, or with it as a column.
        free: dict[str, list[_PartialPlan]] = {}
        column: dict[str, list[_PartialPlan]] = {}
        for name in self.flow.order:
            sources = self._feeders.get(name, [])
            below = _product([free[source] for source in sources])
            column[name] = _product([below, [self._cost(name, "column")]])
            free[name] = _product([below, [self._cost(name, style) for style in self._lone_styles(name)]])
            if sources:
                paired = _product([*(column[source] for source in sources), [self._cost(name, "row")]])
                free[name] = _pruned(free[name] + paired)
        return _product([choices for name, choices in free.items() if name not in fed])

    def reason(self, name: str, styles: Mapping[str, Style]) -> str:
        style, layer = styles[name], self.flow.layers[name]
        if style == "whole":
            others = [self._cost(name, s) for s in self._lone_styles(name) if s != "whole"]
            if not others:
                return self._obstacle(name) or f"its features do not divide into {self._ranks} aligned parts"
            extra = min(choice.time for choice in others) - self._cost(name, "whole").time
            return f"cutting it would add {extra * 1e6:,.0f} us of communication, net of the compute saved"
        reader = next(iter(layer.readers)) if style == "column" else name
        group = (
            [*self._feeders[reader], reader]
            if styles[reader] == "row" and reader in self._feeders
            else [name]
        )
        time = sum(self._cost(n, styles[n]).time - self._cost(n, "whole").time for n in group)
        memory = -sum(self._cost(n, styles[n]).memory for n in group)
        effect = f"{abs(time) * 1e6:,.0f} us {'more' if time > 0 else 'less'}, {memory / 1e6:,.2f} MB less"
        if style == "column":
            return f"its output stays cut on the way to {reader}"
        if len(group) > 1:
            return f"takes the cut output of {', '.join(group[:-1])}, and sums once; together {effect}"
        return f"cut by itself: {effect}"

    def _obstacle(self, name: str) -> str | None:
        layer = self.flow.layers[name]
        if layer.exposed or not layer.calls:
            return "its weights are tied, or read by other code" if layer.exposed else "it was never called"
        return "max_norm needs it whole" if getattr(layer.module, "max_norm", None) is not None else None

    def _can(self, name: str, style: Style) -> bool:
        module = self.flow.layers[name].module
        length = module.weight.shape[cut_dimension(module, style) or 0]
        return self._ranks > 1 and not self._obstacle(name) and length % (self._ranks * self._align) == 0

    def _lone_styles(self, name: str) -> list[Style]:
        """The styles that take and give whole tensors."""
        row: Style = "row" if isinstance(self.flow.layers[name].module, nn.Embedding) else "row_scatter"
        styles: list[Style] = [style for style in ("column_gather", row) if self._can(name, style)]
        return styles if styles and self._cut_all else ["whole", *styles]

    def _pairs(self, name: str) -> bool:
        layers, layer = self.flow.layers, self.flow.layers[name]
        return (
            isinstance(layer.module, nn.Linear)
            and bool(layer.sources)
            and self._can(name, "row")
            and all(layers[n].calls == 1 for n in (name, *layer.sources))
            and all(layers[n].readers == {name} and self._can(n, "column") for n in layer.sources)
            and self.flow.stays_apart(name, self._ranks)
        )

    def _cost(self, name: str, style: Style) -> _PartialPlan:
        """Estimate a layer's forward and backward pass in a style, with ring collectives."""
        layer, costs, ranks = self.flow.layers[name], self._costs, self._ranks
        taken, given = _traffic(layer)
        compute = 6 * layer.vectors * layer.module.weight.numel() / costs.flops_per_s * bool(taken)
        if style == "whole":
            return _PartialPlan(0, compute, (name, style))
        sent = {
            "column": [2 * taken],
            "row": [2 * given],
            "column_gather": [2 * taken, given],
            "row_scatter": [2 * given, taken],
        }[style]
        spared = 1 - 1 / ranks
        talk = sum(layer.calls * costs.latency_s + n * spared / costs.bytes_per_s for n in sent if n)
        weights = self.state_bytes(layer.module)
        if style.startswith("row") and isinstance(layer.module, nn.Linear) and layer.module.bias is not None:
            weights *= layer.module.in_features / (layer.module.in_features + 1)
        memory = (weights + given * (style == "column")) * spared
        return _PartialPlan(-memory, compute / ranks + talk, (name, style))


def _traffic(layer: Layer) -> tuple[int, int]:
    """The bytes of a layer's input that have a gradient, and the bytes of its output."""
    module, each = layer.module, layer.vectors * layer.itemsize
    if isinstance(module, nn.Embedding):
        return 0, each * module.embedding_dim
    return each * module.in_features, each * module.out_features


def _product(fronts: Sequence[list[_PartialPlan]]) -> list[_PartialPlan]:
    joined = [_PartialPlan(0, 0)]
    for front in fronts:
        joined = _pruned([one.join(other) for one in joined for other in front])
    return joined


def _pruned(choices: list[_PartialPlan]) -> list[_PartialPlan]:
    """The Pareto front of these candidates, by rising memory, thinned to at most `_FRONT`."""
    front: list[_PartialPlan] = []
    for choice in sorted(choices, key=lambda choice: choice[:2]):
        if not front or choice.time < front[-1].time * (1 - 1e-9):
            front.append(choice)
    if len(front) <= _FRONT:
        return front
    return [front[index * (len(front) - 1) // (_FRONT - 1)] for index in range(_FRONT)]
