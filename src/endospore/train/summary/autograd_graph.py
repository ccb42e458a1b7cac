"""A model's graph, read from autograd's record of a real forward pass. Nothing is traced or run again."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from endospore.pytorch.state.modules import name_cleaner


def autograd_graph(output: torch.Tensor, network: nn.Module | None) -> dict[str, tuple[str, list[str]]]:
    """The graph behind `output`: each node's operator and input nodes, by a name such as `block/0/Addmm`."""
    weights = {}
    if network is not None:
        clean = name_cleaner(network)
        weights = {id(p): clean(name).replace(".", "/") for name, p in network.named_parameters()}
    names: dict[Any, str] = {}
    #: The module of the one weight that a node is computed from, if that is all it is computed from.
    homes: dict[Any, str] = {}
    nodes, taken = {}, Counter[str]()
    for node in _inputs_first(output.grad_fn):
        sources = _sources(node)
        if hasattr(node, "variable"):
            operator, name = "Parameter", weights.get(id(node.variable), "Parameter")
            homes[node] = name.rpartition("/")[0]
        else:
            operator = re.sub(r"Backward\d*$|\W", "", node.name().rpartition("::")[2])
            home = next((homes[source] for source in sources if source in homes), "")
            name = f"{home}/{operator}".removeprefix("/")
            if len(node.next_functions) == 1 and sources and sources[0] in homes:
                homes[node] = home
        taken[name] += 1
        names[node] = name if taken[name] == 1 else f"{name}_{taken[name]}"
        nodes[names[node]] = operator, [names[source] for source in sources]
    return nodes


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _inputs_first(root: Any) -> list[Any]:
    """The nodes in topological order. Iterative, since a deep model would exceed the recursion limit."""
    order, seen = [], set()
    stack = [] if root is None else [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(_sources(node)))]
    return order
