"""Merges the state trees of the ranks that save together into the checkpoint's one tree.

A *writer* is a process that writes one shard file. Sets of writers are bit masks, with bit n for writer n.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import msgspec

from endospore.errors import UsageError
from endospore.formats.native.codec import encode_tree
from endospore.tensors import tree
from endospore.tensors.tensor_source import TensorInfo, TensorRef

ADVICE = "Give state that differs between ranks a key of its own."

#: The names that writers have for one tensor, each after a mask with a bit for each of those writers.
Holders: TypeAlias = tuple[tuple[int, str], ...]
#: What the writers have at one place, each node after their mask. The lowest rank's comes first.
_Nodes: TypeAlias = list[tuple[int, Any]]


class WriterRole(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Says whose state a writer has: that of `ranks`, in a group of `world_size`."""

    ranks: tuple[int, ...]
    world_size: int
    #: Set by a `Job`, which knows which ranks are replicas and stores each rank's volatile tensors itself.
    #: Volatile tensors are then never compared, and nor is anything between writers with equal keys.
    replica_key: str | None = None
    #: The keys that lead to a dict with one tensor for each rank, the same path for all writers. Those are
    #: neither merged nor compared, so the save's plan can be reused even if their shapes change.
    by_rank: tuple[str, ...] = ()


class DifferingValue(NamedTuple):
    """A plain value that some writers have in place of the lowest rank's."""

    name: str
    #: From the root down, the position of each node among its parent's items.
    path: list[int]
    writers: list[int]
    encoded: bytes


@dataclass(frozen=True)
class Merged:
    """The result of `merge`."""

    tree: Any
    #: By each tensor's name in the checkpoint.
    holders: dict[str, Holders]
    #: The highest nodes that not every rank has.
    partial: list[str]
    differing: list[DifferingValue]


def merge(trees: Sequence[Any], ranks: Sequence[int]) -> Merged:
    """Merge the trees of writers, which are in the order of their `ranks`.

    Dicts are united. Where ranks disagree on a plain value, the tree gets the lowest rank's, and the others
    are listed in `differing`. A branch that is the same object in several trees is walked once.
    """
    merger = _Merger(ranks)
    root = merger.merge([(1 << writer, node) for writer, node in enumerate(trees)], "", merger.everyone)
    return Merged(root, merger.holders, merger.partial, merger.differing)


def require_complete(name: str, info: TensorInfo) -> None:
    """Raise `UsageError` unless the shards of a tensor that is being saved cover all of it."""
    if not info.is_whole and (gaps := info.cover(info.region)[1]):
        raise UsageError(
            f"none of the ranks that are saving holds the elements {gaps[0]} of {name!r}. "
            "A sharded tensor has to be saved by all of its ranks together."
        )


class _Merger:
    def __init__(self, ranks: Sequence[int]) -> None:
        self.holders: dict[str, Holders] = {}
        self.partial: list[str] = []
        self.differing: list[DifferingValue] = []
        self._path: list[int] = []
        self.everyone = (1 << len(ranks)) - 1
        self._ranks = ranks
        self._names: dict[Holders, str] = {}

    def merge(self, nodes: _Nodes, name: str, parents: int) -> Any:
        """Merge what the writers have at one place. `parents` is the mask of those that have its parent."""
        mask, first = nodes[0]
        if len(nodes) > 1:
            nodes = _without_repeats(nodes)
            mask = reduce(or_, [its for its, _ in nodes])
        if parents == self.everyone and mask != parents:
            self.partial.append(name)
        if len(nodes) == 1:
            return self._agreed(mask, first, name)
        if len({_sort(node) for _, node in nodes}) > 1:
            return self._of_different_kinds(nodes, name, mask)
        if type(first) is TensorRef:
            return self._tensor(nodes, name)
        if type(first) in tree.MAPPINGS:
            return tree.like(first, self._items(nodes, name, mask))
        if type(first) in tree.SEQUENCES and not all(_is_one_value(node) for _, node in nodes):
            columns = [
                [(its, node[index]) for its, node in nodes if index < len(node)]
                for index in range(max(len(node) for _, node in nodes))
            ]
            return tree.like(
                first, [self._child(i, c, tree.join(name, i), mask) for i, c in enumerate(columns)]
            )
        return self._plain(nodes, name)

    def _child(self, position: int, nodes: _Nodes, name: str, parents: int) -> Any:
        self._path.append(position)
        merged = self.merge(nodes, name, parents)
        self._path.pop()
        return merged

    def _plain(self, nodes: _Nodes, name: str) -> Any:
        """Return the lowest rank's value, and add each other value to `differing`."""
        masks: dict[bytes, int] = {}
        for mask, node in nodes:
            encoded = encode_tree(node)
            masks[encoded] = masks.get(encoded, 0) | mask
        for encoded, mask in list(masks.items())[1:]:
            writers = []
            while mask:
                writers.append((mask & -mask).bit_length() - 1)
                mask &= mask - 1
            self.differing.append(DifferingValue(name, list(self._path), writers, encoded))
        return nodes[0][1]

    def _agreed(self, mask: int, node: Any, name: str) -> Any:
        """Copy a branch that is the same on all who have it, giving its tensors their stored names."""
        kind, walk = type(node), self._agreed
        if kind is TensorRef:
            return self._stored(((mask, node.name),), name, node)
        if kind in tree.MAPPINGS:
            return tree.like(
                node, {key: walk(mask, item, tree.join(name, key)) for key, item in node.items()}
            )
        if kind in tree.SEQUENCES and not tree.is_flat(node):
            return tree.like(node, [walk(mask, item, tree.join(name, i)) for i, item in enumerate(node)])
        return node

    def _items(self, nodes: _Nodes, name: str, mask: int) -> dict[Any, Any]:
        if all(tree.is_optimizer(node) for _, node in nodes):
            nodes = _with_united_groups(nodes)
        branches: dict[Any, _Nodes] = {}
        for its, node in nodes:
            for key, child in node.items():
                branches.setdefault(key, []).append((its, child))
        return {
            key: self._child(at, branch, tree.join(name, key), mask)
            for at, (key, branch) in enumerate(branches.items())
        }

    def _of_different_kinds(self, nodes: _Nodes, name: str, mask: int) -> Any:
        """Merge nodes of different types. None gives way to any other, and tensors must not be lost."""
        present = [(its, node) for its, node in nodes if node is not None]
        if len(present) < len(nodes):
            return self.merge(present, name, mask)
        if any(_has_tensors(node) for _, node in nodes):
            other = next(its for its, node in nodes if _sort(node) != _sort(nodes[0][1]))
            raise UsageError(
                f"{name or 'the state'!r} is a different kind of value on rank {self._lowest(mask)} "
                f"and on rank {self._lowest(other)}. {ADVICE}"
            )
        return self._plain(nodes, name)

    def _lowest(self, mask: int) -> int:
        return self._ranks[(mask & -mask).bit_length() - 1]

    def _tensor(self, nodes: _Nodes, name: str) -> TensorRef:
        # Two places are tied only if they are tied on every rank that has either.
        masks: dict[str, int] = {}
        for its, ref in nodes:
            masks[ref.name] = masks[ref.name] | its if ref.name in masks else its
        return self._stored(tuple(zip(masks.values(), masks, strict=True)), name, nodes[0][1])

    def _stored(self, holders: Holders, name: str, first: TensorRef) -> TensorRef:
        """The reference for a tensor, named after the first place at which these writers have it."""
        if (stored := self._names.get(holders)) is None:
            stored = self._names[holders] = tree.unique(name, self.holders)
            self.holders[stored] = holders
        return first if first.name == stored else TensorRef(stored, first.kind)


def _without_repeats(nodes: _Nodes) -> _Nodes:
    """Join the entries that are the same object, uniting their masks."""
    found: dict[int, tuple[int, Any]] = {}
    for mask, node in nodes:
        seen = found.get(id(node))
        found[id(node)] = mask if seen is None else seen[0] | mask, node
    return list(found.values())


def _sort(node: Any) -> object:
    """The kind of a node, with all mappings as one kind and all sequences as another."""
    return dict if type(node) in tree.MAPPINGS else list if type(node) in tree.SEQUENCES else type(node)


def _has_tensors(node: Any) -> bool:
    return any(type(leaf) is TensorRef for _, leaf in tree.leaves(node))


def _is_one_value(items: Any) -> bool:
    """Whether a list is merged whole. One with tensors or None in it is merged item by item."""
    return not _has_tensors(items) and not any(item is None for item in items)


def _with_united_groups(nodes: _Nodes) -> _Nodes:
    """Give the optimizers of pipeline stages one common list of parameter groups, so that they merge.

    Groups at the same position and with equal settings become one group. The others stay separate.
    """
    if all(_members(node) == _members(nodes[0][1]) for _, node in nodes):
        return nodes
    if any(type(key) is int for _, node in nodes for keys in _members(node) for key in keys):
        raise UsageError("the ranks' optimizers have different parameters. Save each with its model.")
    slots: dict[object, tuple[int, dict[str, None]]] = {}
    placed: list[dict[int, Any]] = []
    for _, node in nodes:
        placed.append({})
        for position, group in enumerate(node["param_groups"]):
            settings = encode_tree({key: value for key, value in group.items() if key != "params"})
            # The value of a tensor is not known here, so only replicas share a group that has one.
            stage = tuple(map(tuple, _members(node))) if _has_tensors(group) else None
            slot, members = slots.setdefault((position, settings, stage), (len(slots), {}))
            members.update(dict.fromkeys(group["params"]))
            placed[-1][slot] = group
    united = [list(members) for _, members in slots.values()]
    lists = [
        [own[i] | {"params": keys} if i in own else None for i, keys in enumerate(united)] for own in placed
    ]
    return [
        (mask, {**node, "param_groups": groups}) for (mask, node), groups in zip(nodes, lists, strict=True)
    ]


def _members(optimizer: Any) -> list[list[Any]]:
    return [group["params"] for group in optimizer["param_groups"]]
