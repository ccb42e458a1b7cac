"""`resume_from_checkpoint`: going on in torch with a run that MindSpore saved."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from endospore.api import live
from endospore.api.loading import open_selected
from endospore.checkpoint import presets
from endospore.checkpoint.selection import Rename, Selection
from endospore.compat.conventions import cipher_options, value_errors
from endospore.compat.parameters import is_module, module_tensors, read_parameters
from endospore.errors import MismatchError, UnsupportedValueError, UsageError
from endospore.formats.flatten import Flat
from endospore.formats.mindspore.rank_folders import ACCUMULATORS, is_rank_local
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.tensors.assembly import Assembly, SameShards
from endospore.tensors.dtypes import DTYPES, Array
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Contents, TensorRef, whole_tensor
from endospore.tensors.tree import canonical, unique


@value_errors()
def resume_from_checkpoint(
    ckpt_file_name: PathLike,
    net: Any,
    optimizer: Any,
    *,
    rename: Rename | None = None,
    strict_load: bool = True,
    dec_key: bytes | None = None,
    strategy: PathLike | None = None,
) -> dict[str, Any]:
    """Load a train network's file, or a folder of ranks, into a torch module and its torch optimizer.

    Layers get torch's names for their parameters, and then `rename`. The optimizer gets its moments, its
    count of steps and any fixed learning rate and momentum; give it the other settings that the run had.
    Returns the file's numbers and strings, such as `epoch_num`. A mismatch changes nothing.

        extras = resume_from_checkpoint("CKP-3_100.ckpt", model, torch.optim.Adam(model.parameters()))
    """
    if not is_module(net) or not hasattr(optimizer, "param_groups"):
        raise UnsupportedValueError("expected a torch module, and a torch optimizer of its parameters")
    options = replace(cipher_options(dec_key, "AES-GCM", verify=True), strategy=strategy)
    with open_selected(locate(ckpt_file_name), options) as opened:
        found = _TrainState(Flat(opened, records=True).contents, net, rename)
        contents = found.contents(optimizer)
        live.restorer(contents, Selection(), strict=strict_load).run({"model": net, "optimizer": optimizer})
        return found.extras


class _TrainState:
    """A flat MindSpore checkpoint, sorted into weights, optimizer slots and `extras`, under torch's names."""

    def __init__(self, flat: Contents, net: Any, rename: Rename | None) -> None:
        self._flat, self._live, self._made = flat, module_tensors(net), dict[str, Array]()
        self._renames = Selection(rename=presets.TO_TORCH), Selection(rename=rename)
        weights, extras, slots = {}, {}, dict[str, dict[str, Any]]()
        for name, node in flat.tree.items():
            slot, _, rest = name.partition(".")
            if slot in presets.OPTIMIZER_SLOTS and rest in flat.tree and name not in self._live:
                slots.setdefault(slot, {})[rest] = node
            elif self._is_extra(name, node):
                extras[name] = node
            elif slot != ACCUMULATORS:
                weights[name] = node
        self._weights = self._renamed(weights)
        self._slots = {slot: self._renamed(entries) for slot, entries in slots.items()}
        self.extras = {
            name: value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
            for name, value in self._read(extras).items()
        }

    def contents(self, optimizer: Any) -> Contents:
        """The state as if torch had saved it, under "model" and "optimizer"."""
        weights = dict(self._weights)
        for name in self._live.keys() - weights.keys():
            if name.rpartition(".")[2] == "num_batches_tracked":
                weights[name] = self._new(np.array(self.extras.get("global_step", 0), np.int64))
        tree = {"model": weights, "optimizer": self._optimizer(optimizer)}
        made = {name: whole_tensor(DTYPES[a.dtype.name], a.shape) for name, a in self._made.items()}
        sources = (self._flat.source, MemorySource(made, self._made))
        tensors = {name: info for source in sources for name, info in source.tensors.items()}
        parts = {name: SameShards(source, name) for source in sources for name in source.tensors}
        return Contents(tree, Assembly(tensors, parts, origin=self._flat.source.origin))

    def _optimizer(self, optimizer: Any) -> dict[str, Any]:
        kinds = [kind.__name__ for kind in type(optimizer).__mro__]
        preset = presets.optimizer_preset(kinds, {*self._slots, *self.extras})
        if preset is None:
            held = f"the state {', '.join(sorted(self._slots))}" if self._slots else "no optimizer state"
            raise self._mismatch(f"it has {held}, which a torch {kinds[0]} cannot go on from")
        step = preset.step(self.extras)
        names = {id(tensor): name for name, tensor in reversed(self._live.items())}
        state, groups = {}, []
        for place, group in enumerate(optimizer.param_groups):
            if any(id(parameter) not in names for parameter in group["params"]):
                raise UsageError("the optimizer has a parameter that is not the network's")
            settings = {
                "lr": self.extras.get(f"learning_rate_group_{place}", self.extras.get("learning_rate")),
                "momentum": self.extras.get("momentum") if "momentum" in group else None,
            }
            settings = {key: value for key, value in settings.items() if isinstance(value, float)}
            groups.append({**settings, "params": [names[id(parameter)] for parameter in group["params"]]})
            for name in (names[id(parameter)] for parameter in group["params"] if parameter.requires_grad):
                state[name] = self._moments(name, preset, group | settings)
                if step is not None:
                    state[name]["step"] = self._new(np.array(step, np.float32))
        return {"state": state, "param_groups": groups}

    def _moments(self, name: str, preset: presets.OptimizerPreset, group: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for slot, key in preset.slots_for(group).items():
            if (ref := self._slots.get(slot, {}).get(name)) is None:
                raise self._mismatch(f"it has no {slot} for {name!r}, which the optimizer needs as {key}")
            if slot == preset.times_rate and group["lr"]:
                ref = self._new(np.asarray(self._read({name: ref})[name], np.float32) / float(group["lr"]))
            found[key] = TensorRef(ref.name)
        return found

    def _is_extra(self, name: str, node: Any) -> bool:
        """A string, a number, a schedule of rates or a generator's state, unless the network has it."""
        if type(node) is not TensorRef:
            return True
        plain = self._flat.source.tensors[node.name].shape in ((), (1,))
        plain |= name.startswith("learning_rate") or is_rank_local(name)
        return plain and "." not in name and self._live.keys().isdisjoint(self._renamed({name: node}))

    def _renamed(self, entries: dict[str, Any]) -> dict[str, Any]:
        for selection in self._renames:
            entries = selection.apply(entries)
        return entries

    def _read(self, entries: dict[str, Any]) -> dict[str, Any]:
        return read_parameters(canonical(replace(self._flat, tree=entries)))

    def _new(self, array: Array) -> TensorRef:
        name = unique(f"made-{len(self._made)}", self._flat.source.tensors)
        self._made[name] = np.asarray(array)
        return TensorRef(name)

    def _mismatch(self, message: str) -> MismatchError:
        return MismatchError(message, path=self._flat.source.origin)
