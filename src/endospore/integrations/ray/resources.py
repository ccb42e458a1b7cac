"""What each actor asks Ray for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from endospore.errors import UsageError


@dataclass(frozen=True)
class Needs:
    """`per_node` has Ray's names, such as `CPU` and `GPU`."""

    least_nodes: int
    most_nodes: int
    workers: int
    per_node: Mapping[str, float]

    def describe_shortage(self, placed: int, nodes: Sequence[Mapping[str, float]]) -> str:
        each = ", ".join(f"{amount:g} {name}" for name, amount in self.per_node.items() if amount)
        fitting = sum(all(node.get(name, 0) >= n for name, n in self.per_node.items()) for node in nodes)
        return (
            f"Ray has placed {placed} of {self.least_nodes} actors, each of which needs a node with {each} "
            f"free. Of the cluster's {len(nodes)} nodes, {fitting} have that much in all"
        )


def node_range(nnodes: int | str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", str(nnodes).strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise UsageError(f"--nnodes takes a number above 0, or MIN:MAX, not {nnodes!r}.")
    return int(match[1]), int(match[2] or match[1])


def plan(
    nnodes: tuple[int, int],
    nproc_per_node: int | str,
    given: Mapping[str, float],
    nodes: Sequence[Mapping[str, float]],
) -> Needs:
    """Complete what is `given` for each node, from the resources of the cluster's `nodes`."""

    def on_enough_nodes(name: str) -> int:
        amounts = sorted((int(node[name]) for node in nodes if node.get(name, 0) >= 1), reverse=True)
        return int(given.get(name, min(amounts[: nnodes[0]], default=0)))

    text, gpus = str(nproc_per_node), on_enough_nodes("GPU")
    if text.isdecimal() and int(text) > 0:
        workers = int(text)
    elif text not in ("gpu", "cpu", "auto"):
        raise UsageError(f"--nproc-per-node takes a number above 0, gpu, cpu or auto, not {text!r}.")
    else:
        name = "GPU" if text == "gpu" or (text == "auto" and gpus) else "CPU"
        gpus = gpus if name == "GPU" else 0
        if not (workers := on_enough_nodes(name)):
            raise UsageError(
                f"--nproc-per-node is {text}, but no node of the Ray cluster has a {name}. "
                f"If it adds nodes on demand, give --{name.lower()}s-per-node."
            )
    return Needs(*nnodes, workers, {"CPU": workers, "GPU": workers if gpus else 0, **given})
