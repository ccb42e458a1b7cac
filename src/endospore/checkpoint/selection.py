"""`select` and `rename`: choosing part of a tree, and giving its nodes other names."""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from endospore.checkpoint.presets import preset
from endospore.errors import UsageError
from endospore.tensors import tree
from endospore.tensors.tensor_source import Contents, TensorRef
from endospore.tensors.tree import Path

Select: TypeAlias = "str | Iterable[str] | Callable[[str], bool]"
Rename: TypeAlias = "Mapping[str, str] | Callable[[str], str] | str"


def _replace_prefix(name: str, table: Mapping[str, str]) -> str:
    for prefix in tree.prefixes(name):
        if prefix in table:
            return ".".join(filter(None, (table[prefix], name[len(prefix) :].removeprefix("."))))
    return name


def matcher(select: str | Iterable[str]) -> Callable[[str], bool]:
    """A function that says whether a name is one of `select`, or under one. Glob patterns are allowed."""
    given = list(select) if isinstance(select, Iterable) and not isinstance(select, str) else [select]
    if not all(isinstance(pattern, str) for pattern in given):
        raise UsageError("select must be a name or pattern, several of them, or a function")
    names = {pattern.removesuffix(".") for pattern in given}
    patterns = [name for name in names if not set("*?[").isdisjoint(name)]
    if not patterns:
        return lambda name: not names.isdisjoint(tree.prefixes(name))
    # A name must have each literal part of a pattern. Looking for the rarest rules most out at little cost.
    literals = {p: re.split(r"[*?]|\[.*\]", p, flags=re.DOTALL) for p in patterns}
    counts = Counter(part for parts in literals.values() for part in parts)
    tests = [
        (
            min(parts, key=lambda part: (not part, counts[part], -len(part))),
            re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(f'{pattern}.*')}").match,
        )
        for pattern, parts in literals.items()
    ]
    return lambda name: (
        not names.isdisjoint(tree.prefixes(name))
        or any(match(name) for literal, match in tests if literal in name)
    )


class Selection:
    """The `select` and `rename` arguments of a call. `select` applies first, to the old names."""

    def __init__(self, select: Select | None = None, rename: Rename | None = None) -> None:
        self._select = select if select is None or callable(select) else matcher(select)
        self._inverse: dict[str, str] | None = {}
        self._rename: Callable[[str], str] | None = None
        if isinstance(rename, Mapping) and all(type(n) is str for pair in rename.items() for n in pair):
            table = {old.removesuffix("."): new.removesuffix(".") for old, new in rename.items()}
            self._rename = lambda name: _replace_prefix(name, table)
            self._inverse = {new: old for old, new in table.items()}
        elif callable(rename):
            self._rename, self._inverse = rename, None
        elif isinstance(rename, str):
            self._rename, self._inverse = preset(rename), None
        elif rename is not None:
            raise UsageError("rename must be a function, or a mapping from old names to new ones")

    def wants(self, name: str) -> bool:
        """Whether `select` includes the node that has this name after renaming. True if that is unknown."""
        if self._select is None or self._inverse is None:
            return True
        return self._select(_replace_prefix(name, self._inverse))

    def left_out(self, root: Any) -> set[str]:
        """The new names of the nodes of a tree that `select` drops entirely."""
        if self._select is None:
            return set()
        kept: set[str] = set()
        dropped: set[str] = set()
        for path, _ in tree.leaves(root):
            name = tree.name_of(path)
            (kept if self._select(name) else dropped).update(tree.prefixes(self._new_name(name)))
        return dropped - kept

    def of(self, contents: Contents) -> Contents:
        """Select and rename a checkpoint. The result has just the tensors left, and owns the source."""
        if self._select is None and self._rename is None:
            return contents
        return tree.canonical(dataclasses.replace(contents, tree=self.apply(contents.tree)))

    def apply(self, root: Any, *, allow_empty: bool = False) -> Any:
        """Select and rename a tree alone. Its `TensorRef`s keep the source's names.

        Raises `UsageError` if `select` matches nothing, unless `allow_empty` is set.
        """
        if self._select is not None:
            kept = [(path, leaf) for path, leaf in tree.leaves(root) if self._select(tree.name_of(path))]
            if not kept and not allow_empty:
                names = ", ".join(repr(key) for key, _ in list(tree.children(root) or ())[:8])
                raise UsageError(f"select matches nothing. The names at the top include {names}.")
            root = _rebuild(kept, root, {})
        if self._rename is not None and tree.children(root) is not None:
            moved_branches: dict[Path, Any] = {}
            root = _rebuild(list(self._moves(root, moved_branches)), root, moved_branches)
        return root

    def _new_name(self, name: str) -> str:
        new = name if self._rename is None else self._rename(name)
        if not isinstance(new, str):
            raise UsageError(f"rename must give a name, but gave {new!r} for {name!r}")
        return new

    def _moves(self, root: Any, moved_branches: dict[Path, Any]) -> Iterator[tuple[Path, Any]]:
        """Yield each leaf with its new path. Fill `moved_branches` with the lists and objects that move."""
        tensors = tree.tensor_refs(root)
        owners: dict[str, str] = {}
        for path, node in tree.units(root, lambda n: tree.is_optimizer(n) or tree.is_composite_tensor(n)):
            old = tree.name_of(path)
            new = self._new_name(old)
            if owners.setdefault(new, old) != old:
                raise UsageError(f"rename gives both {owners[new]!r} and {old!r} the name {new!r}")
            new_path = _moved(path, new)
            if new_path != path:
                moved_branches.update(_typed_branches(root, path, new_path))
            yield new_path, self._follow(node, tensors) if tree.is_optimizer(node) else node

    def _follow(self, optimizer: Any, tensors: Mapping[str, TensorRef]) -> Any:
        """Rename the keys of an optimizer's state dict as the parameters that they name are renamed."""

        def key(old: Any) -> Any:
            name = next((name for name in (f"model.{old}", old) if name in tensors), None)
            return old if name is None or type(old) is int else tree.parameter_key(self._new_name(name))

        groups = [{**group, "params": list(map(key, group["params"]))} for group in optimizer["param_groups"]]
        return {
            **optimizer,
            "state": {key(k): v for k, v in optimizer["state"].items()},
            "param_groups": groups,
        }


def _moved(path: Path, name: str) -> Path:
    """The path of keys for a renamed node. It reuses the old keys at both ends, as far as they still fit."""
    if name == tree.name_of(path):
        return path
    head: list[Any] = []
    tail: list[Any] = []
    keys = list(path)
    while len(keys) > 1 and name.startswith(f"{keys[0]}."):
        name = name[len(f"{keys[0]}.") :]
        head.append(keys.pop(0))
    while keys and (name.endswith(f".{keys[-1]}") or name == str(keys[-1])) and len(keys) > 1:
        name = name.removesuffix(str(keys[-1])).removesuffix(".")
        tail.insert(0, keys.pop())
    return (*head, *([name] if name or not tail else []), *tail)


def _typed_branches(root: Any, old: Path, new: Path) -> Iterator[tuple[Path, Any]]:
    """The sequences and objects above a leaf that move along with it, each after its new path."""
    node = root
    for depth, key in enumerate(old):
        below = len(old) - depth
        is_typed = type(node) in tree.SEQUENCES or type(node) is tree.ObjectNode
        if is_typed and below < len(new) and new[-below:] == old[depth:]:
            yield new[:-below], node
        node = node[key]


class _NewBranch(dict[Any, Any]):
    """A container under construction, as opposed to a leaf that happens to be a dict."""


def _rebuild(placed: Iterable[tuple[Path, Any]], original: Any, moved_branches: Mapping[Path, Any]) -> Any:
    root = _NewBranch()
    for path, leaf in placed:
        if not path:
            return leaf
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, _NewBranch()) if type(branch) is _NewBranch else branch
        if type(branch) is not _NewBranch or path[-1] in branch:
            raise UsageError(f"rename makes {tree.name_of(path)!r} collide with another name")
        branch[path[-1]] = leaf
    return _finish(root, original, (), moved_branches)


def _finish(node: Any, original: Any, path: Path, moved_branches: Mapping[Path, Any]) -> Any:
    """Give branches their old types back. A list that lost items becomes a dict by index."""
    if type(node) is not _NewBranch:
        return node
    original = moved_branches.get(path, original)
    before = dict(tree.children(original) or ())
    items = {
        key: _finish(child, before.get(key), (*path, key), moved_branches) for key, child in node.items()
    }
    if type(original) in tree.SEQUENCES and items and list(items) == list(before):
        return tree.like(original, list(items.values()))
    if tree.is_composite_tensor(original) and items.keys() != original.keys():
        return items
    return tree.like(original, items) if type(original) in tree.MAPPINGS else items
