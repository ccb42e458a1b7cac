"""The weights of a pickled or scripted module, under the names that its `state_dict` gives them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from endospore.formats.torch.pickles import PickleCall
from endospore.tensors.tree import MAX_DEPTH

#: Returns the text of a file in a TorchScript archive's `code/`, or nothing if there is none.
Code = Callable[[str], str]

_SCRIPT_PREFIX = "__torch__."
_DECLARATION = re.compile(r"class (\w+)\(Module\):\n  __parameters__ = (.*)\n(?:  __buffers__ = (.*))?")


def entries(node: Any) -> dict[str, Any]:
    """The items of a pickled dict that have text for keys. Anything else has none."""
    if not isinstance(node, PickleCall):
        return {}
    listed = node.args[0] if node.args and type(node.args[0]) is list else ()  # as Python 2 spells them
    return {key: value for key, value in (*listed, *node.pairs) if type(key) is str}


class Modules:
    """Finds the modules of one file. The code of a scripted one is only searched for its lists of names."""

    def __init__(self, code: Code | None = None) -> None:
        self._code = code
        self._declared: dict[str, dict[str, list[str]]] = {}

    def is_module(self, call: PickleCall) -> bool:
        if self._code and call.name.startswith(_SCRIPT_PREFIX):
            return self._script_names(call.name) is not None and isinstance(call.state, PickleCall)
        return entries(call.state).keys() >= {"_parameters", "_buffers", "_modules"}

    def weights(
        self, call: PickleCall, visit: Callable[[], None], prefix: str = ""
    ) -> Iterator[tuple[str, Any]]:
        """A module's parameters and buffers. A part that stores them in its own way is given whole.

        `visit` is called for each module, and may raise to end the walk.
        """
        if prefix.count(".") > MAX_DEPTH:
            raise ValueError(f"its modules are nested more than {MAX_DEPTH} deep, which is the limit")
        visit()
        own, children = self._parts(call)
        yield from ((prefix + key, value) for key, value in own.items() if value is not None)
        for key, child in children.items():
            if isinstance(child, PickleCall) and self.is_module(child):
                yield from self.weights(child, visit, f"{prefix}{key}.")
            elif child is not None:
                yield prefix + key, child

    def _parts(self, call: PickleCall) -> tuple[dict[str, Any], dict[str, Any]]:
        state = entries(call.state)
        if (names := self._script_names(call.name)) is not None:
            children = {
                k: v
                for k, v in state.items()
                if isinstance(v, PickleCall) and v.name.startswith(_SCRIPT_PREFIX)
            }
            children = {
                k: v
                for k, v in children.items()
                if self._script_names(v.name) is not None or k == "_packed_params"
            }
            return {name: state.get(name) for name in names}, children
        transient = state.get("_non_persistent_buffers_set")
        skipped = [*(transient.args[0] if transient.args else ()), *transient.items] if transient else []
        buffers = {key: value for key, value in entries(state["_buffers"]).items() if key not in skipped}
        packed = {key: state[key] for key in ("_packed_params",) if key in state}  # of a quantized layer
        return entries(state["_parameters"]) | buffers, entries(state["_modules"]) | packed

    def _script_names(self, class_name: str) -> list[str] | None:
        if self._code is None or not class_name.startswith(_SCRIPT_PREFIX):
            return None
        module, _, name = class_name.rpartition(".")
        if module not in self._declared:
            found = _DECLARATION.findall(self._code(f"code/{module.replace('.', '/')}.py"))
            self._declared[module] = {
                kind: re.findall(r'"([^"]*)"', own + buffers) for kind, own, buffers in found
            }
        return self._declared[module].get(name)
