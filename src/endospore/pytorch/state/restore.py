"""From a tree and a source into live modules, optimizers and tensors."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from endospore.checkpoint.load_report import LoadReport
from endospore.checkpoint.selection import Selection
from endospore.checkpoint.state_capture import unsupported
from endospore.checkpoint.state_restore import ABSENT, Restore, kind_of
from endospore.formats.native.codec import encode_tree
from endospore.pytorch import devices
from endospore.pytorch.state import composite, dtensor, hooks, optimizers, subclasses
from endospore.pytorch.state.libraries import plain_module, plain_optimizer
from endospore.pytorch.state.modules import ModuleStates, key_prefix
from endospore.pytorch.state.tensors import (
    FROM_TORCH,
    TorchValues,
    as_array,
    as_tensor,
    identity,
    is_in_host_memory,
    obstacle,
    torch_dtype,
)
from endospore.tensors import tree
from endospore.tensors.dtypes import Array, DType
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, TensorRef, require_cover, whole_tensor


class TorchRestore(Restore):
    values = TorchValues()

    def plan(self, state: Any) -> None:
        self._modules = ModuleStates(state)
        self._written: list[torch.Tensor] = []
        self._absent: dict[str, torch.Tensor] = {}
        super().plan(state)
        # Other programs store tied weights under one of their names, which fills them all.
        written = set(map(id, self._written))
        tied = {name for name, live in self._absent.items() if id(live) in written}
        self.missing = [name for name in self.missing if name not in tied]

    def apply(self) -> LoadReport:
        # Devices are written to from other threads, and so on other streams: wait before and after.
        for device in {tensor.device for tensor in self._written if not tensor.is_cpu}:
            devices.synchronize(device)
            self.steps.insert(0, ("", partial(devices.synchronize, device)))
        # Autograd cannot see what is written through an array, and would trust its saved tensors.
        torch.autograd.graph.increment_version(self._written)
        return super().apply()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) or super().is_tensor(value)

    def visit(self, live: Any, saved: Any, name: str) -> Any:
        if isinstance(live, torch.Tensor):
            self._tensor(live, saved, name)
        elif isinstance(live, nn.Module):
            self._module(plain_module(live), saved, name)
        elif isinstance(live, Optimizer) and (packed := optimizers.recognised(saved)):
            self.used[name] += 1
            self._optimizer(plain_optimizer(live), packed, name)
        elif (
            isinstance(live, Optimizer)
            and type(plain_optimizer(live)).load_state_dict is Optimizer.load_state_dict
        ):
            if self.found(saved, name):
                self.mismatched[name] = "an optimizer here, but not the whole state of one in the checkpoint"
        else:
            return super().visit(live, saved, name)
        return live

    def build(self, saved: Any, template: Any, name: str) -> Any:
        if not subclasses.is_stored(saved):
            return super().build(saved, template, name)
        if (kind := subclasses.class_of(saved)) is None:
            return self._unknown_class(saved["tensor_subclass"], template, name)
        place = torch.empty(0, device=template.device if isinstance(template, torch.Tensor) else "cpu")
        parts = {key: self._part(part, place, name) for key, part in saved["parts"].items()}
        context = self.build(saved["context"], None, tree.join(name, "context"))
        return kind.__tensor_unflatten__(parts, context, torch.Size(saved["size"]), saved["stride"])

    def _part(self, saved: Any, place: torch.Tensor, name: str) -> Any:
        """A subclass may copy the parts that it is made from, so they are read at once."""
        return (
            self.read_now(saved).to(place.device)
            if type(saved) is TensorRef
            else self.build(saved, place, name)
        )

    def new_tensor(self, saved: TensorRef | tree.ObjectNode, template: Any, name: str) -> Any:
        """It is placed as the template is."""
        if not isinstance(template, torch.Tensor):
            return super().new_tensor(saved, template, name)
        if isinstance(saved, tree.ObjectNode):
            return self.read_now(saved).to(template.device if saved.kind != "meta" else "meta")
        info = self.source.tensors[saved.name]
        if dtensor.is_dtensor(template):
            fresh = torch.empty_like(template.detach(), dtype=torch_dtype(info.dtype))
        else:
            require_cover(self.source, saved.name, info.region)
            fresh = torch.empty(info.shape, dtype=torch_dtype(info.dtype), device=template.device)
        self._tensor(fresh, saved, name)
        return fresh

    def _tensor(self, live: torch.Tensor, saved: Any, name: str, *, widen: bool = False) -> None:
        sharded = live if type(live) is not torch.Tensor and dtensor.is_dtensor(live) else None
        local = live if sharded is None else dtensor.local_tensor(sharded)
        problem = obstacle(local)
        if problem and saved is not ABSENT and composite.kind_of(live):
            self._composite(live, saved, name)
            return
        if subclasses.is_stored(saved) and subclasses.is_wrapper(live):
            self._wrapper(live, saved, name)
            return
        if type(saved) is not TensorRef:
            self.match(saved, name, None, (), None)
            self._absent[name] = live
            return
        if problem:
            raise unsupported(name, problem)
        dtype = FROM_TORCH[local.dtype]
        stored = self.match(saved, name, dtype, live.shape, identity(local), widen=widen)
        if stored is None:
            return
        self._written.append(live)
        direct = is_in_host_memory(local) and torch_dtype(stored.dtype) is local.dtype
        if direct and sharded is None:
            self.read_into(as_array(local), saved.name, stored.region)
            return
        held = whole_tensor(dtype, live.shape) if sharded is None else dtensor.layout(sharded, dtype, name)
        for region, place in zip(held.shards, held.local[1], strict=True):
            if direct:
                self.read_into(as_array(local)[place.index], saved.name, region)
            else:
                self.bounce(saved.name, region, partial(_deliver, local.detach()[place.index], stored.dtype))

    def _wrapper(self, live: torch.Tensor, saved: Any, name: str) -> None:
        self.used[name] += 1
        here = subclasses.take_apart(live)
        kinds = [
            (node["tensor_subclass"], tuple(node["size"]), sorted(node["parts"])) for node in (saved, here)
        ]
        if kinds[0] != kinds[1]:
            self.mismatched[name] = f"{kinds[0]!r:.200} in the checkpoint, {kinds[1]!r} here"
            return
        for key, part in here["parts"].items():
            self._tensor(part, saved["parts"][key], tree.join(name, f"parts.{key}"))

    def _composite(self, live: torch.Tensor, saved: Any, name: str) -> None:
        """A sparse, quantized or nested tensor is read at once, since its parts have to be checked."""
        self.used[name] += 1
        value = self.read_now(saved) if tree.is_composite_tensor(saved) else None
        there, here = kind_of(saved) if value is None else composite.describe(value), composite.describe(live)
        if value is None or there != here:
            self.mismatched[name] = f"{there} in the checkpoint, {here} here"
        else:
            self.steps.append((name, partial(composite.copy_into, live, value)))

    def _module(self, module: nn.Module, saved: Any, name: str) -> None:
        """Tensors are filled in place. `load_state_dict` follows, for extra state and for hooks."""
        current, clean = self._modules.of(module)
        state = copy.copy(current)
        names = {key: tree.join(name, clean(key)) for key in current}
        children = {key: self.child(saved, clean(key), names[key]) for key in current}
        odd = {key for key, child in children.items() if self._differs(current[key], child, names[key])}
        if odd or type(saved) not in tree.MAPPINGS or len(saved) != len(current):
            for key in self._ask_hooks(module, state, children, odd, name):
                del children[key]
        for key, child in children.items():
            if not key.endswith("_extra_state"):
                state[key] = self.visit(current[key], child, names[key])
            elif self.found(child, names[key]):
                state[key] = self.build(child, current[key], names[key])
        absent = {key for key, child in children.items() if child is ABSENT}
        self.steps.append((name, partial(hooks.finish, module, state, absent)))

    def _differs(self, live: Any, saved: Any, name: str) -> bool:
        """Whether only a load hook could make a saved node fit."""
        if saved is ABSENT:
            return self.is_wanted(name)
        if type(saved) is not TensorRef or not isinstance(live, torch.Tensor) or live.is_nested:
            return False
        return nn.parameter.is_lazy(live) or live.shape != self.source.tensors[saved.name].shape

    def _ask_hooks(
        self, module: nn.Module, state: dict[str, Any], children: dict[str, Any], odd: set[str], name: str
    ) -> list[str]:
        """Put into `state` what does not match but load hooks accept. Returns the keys that this settles."""
        owners = list(hooks.hooked(module))
        if not owners:
            return []
        clean = self._modules.of(module)[1]
        claimed = {clean(key) for key, child in children.items() if child is not ABSENT}
        paths = {
            clean(f"{prefix}x")[:-1]: prefix
            for prefix in (key_prefix(path) for path, _ in module.named_modules())
        }
        extra = {
            _own_key(key, paths): node
            for key, node in self.saved_under(name).items()
            if claimed.isdisjoint(tree.prefixes(key))
        }
        unsettled, settled = odd | extra.keys(), []
        for prefix, owner in owners:
            if not (mine := [key for key in unsettled if key.startswith(prefix)]):
                continue
            handed = {k: node for k in sorted(mine) if (node := extra.get(k, children.get(k))) is not ABSENT}
            offered = {k: v for k, v in state.items() if k.startswith(prefix) and k not in odd}
            if (outcome := self._try_load(owner, prefix, offered, handed, state)) is None:
                continue
            missing, unexpected = ({prefix + key for key in keys} for keys in outcome[:2])
            for key in mine:
                if key in handed and key not in unexpected:
                    self.used[tree.join(name, clean(key))] += 1
                    state[key] = self.build(handed[key], None, tree.join(name, clean(key)))
                elif key in children and key not in missing:
                    del state[key]
                else:
                    continue
                settled += [key] if key in children else []
            # Names that a hook has made, and that then fit nothing.
            self.unexpected += [tree.join(name, clean(key)) for key in sorted(unexpected - handed.keys())]
            self.missing += [tree.join(name, clean(key)) for key in sorted(missing - odd)]
            if not outcome.versioned and hasattr(state, "_metadata"):
                state._metadata = {k: v for k, v in state._metadata.items() if not f"{k}.".startswith(prefix)}
        return settled

    def _try_load(
        self, owner: nn.Module, prefix: str, offered: dict[str, Any], handed: dict[str, Any], state: Any
    ) -> hooks.TrialLoad | None:
        if any(map(dtensor.is_dtensor, owner.parameters())):  # a hook makes whole tensors, not shards
            return None
        stand_ins = {k: hooks.on_meta(v) if isinstance(v, torch.Tensor) else v for k, v in offered.items()}
        for key, node in handed.items():
            info = self.source.tensors[node.name] if type(node) is TensorRef else None
            if info and info.shape:
                stand_ins[key] = torch.empty(info.shape, dtype=torch_dtype(info.dtype), device="meta")
            else:
                stand_ins[key] = self.read_now(node)
        versions = {
            f"{key}.".removeprefix(prefix)[:-1]: version
            for key, version in getattr(state, "_metadata", {}).items()
            if f"{key}.".startswith(prefix)
        }
        own = {key.removeprefix(prefix): value for key, value in stand_ins.items()}
        return hooks.try_load(owner, own, versions, outermost=not prefix)

    def _optimizer(self, optimizer: Optimizer, saved: Any, name: str) -> None:
        group_of = {key: group for group in saved["param_groups"] for key in group["params"]}
        parameters = optimizers.parameters(optimizer)
        keys = self._saved_keys(optimizer, list(group_of), name)
        if keys is None:
            return
        prefix = tree.join(name, "state")
        self.missing += [tree.join(prefix, key) for key in keys if key not in group_of]
        strangers = group_of.keys() - set(keys)
        self.unexpected += [tree.join(prefix, key) for key in saved["state"] if key in strangers]

        holder = optimizers.state_holder(optimizer)
        owned = set(optimizers.parameters(holder))
        state = self._loose_state(
            optimizer, {k: v for k, v in saved["state"].items() if k not in group_of}, prefix
        )
        groups, first = [], 0
        for position, live in enumerate(optimizer.param_groups):
            indices = range(first, first + len(live["params"]))
            first = indices.stop
            matches = [group_of[keys[i]] for i in indices if keys[i] in group_of]
            if not indices:
                matches = saved["param_groups"][position : position + 1]
            group = self._group(live, matches, tree.join(name, f"param_groups.{position}"))
            groups.append(group | {"params": list(indices)})
            for i in indices:
                parameter, key = parameters[i], keys[i]
                if parameter in owned and key in saved["state"]:
                    entry = saved["state"][key]
                    state[i] = self._entry(optimizer, parameter, group, entry, tree.join(prefix, key))
                elif key not in group_of and parameter in holder.state:
                    state[i] = holder.state[parameter]
        extra = {
            key: self.build(value, None, tree.join(name, key))
            for key, value in saved.items()
            if key not in ("state", "param_groups")
        }
        self.unexpected += [tree.join(name, key) for key in optimizers.ignored(optimizer, extra)]
        packed = {**extra, "state": state, "param_groups": groups}
        self.steps.append((name, partial(optimizers.install, optimizer, packed)))

    def _loose_state(self, optimizer: Optimizer, saved: dict[Any, Any], prefix: str) -> dict[Any, Any]:
        """State of no parameter in the groups. An optimizer may keep its own there, but no parameter's."""
        state = {}
        for key, value in saved.items():
            names = {
                name for p in optimizers.parameters(optimizer) for name in self._modules.name_of(p) or ()
            }
            if key not in optimizer.state and (str(key).isdecimal() or key in names):
                self.unexpected.append(tree.join(prefix, key))
            else:
                state[key] = self.build(value, None, tree.join(prefix, key))
        return state

    def _saved_keys(self, optimizer: Optimizer, saved: list[Any], name: str) -> list[Any] | None:
        """The key of each live parameter in the saved state: by name if both have names, else by position."""
        keys = optimizers.parameter_keys(optimizer, self._modules)
        if any(type(key) is str for key in keys) and any(type(key) is str for key in saved):
            names = [self._modules.name_of(parameter) for parameter in optimizers.parameters(optimizer)]
            short = [key if name is None else name[1] for key, name in zip(keys, names, strict=True)]
            # Other programs name a parameter as its own module does.
            return short if set(saved).isdisjoint(keys) and len(set(short)) == len(short) else keys
        if len(keys) == len(saved):
            return saved
        self.mismatched[name] = (
            f"{len(saved)} parameters in the checkpoint, {len(keys)} here "
            "(to match them by name, save and load the model along with its optimizer)"
        )
        return None

    def _group(self, live: dict[str, Any], matches: list[Any], name: str) -> dict[str, Any]:
        """The settings for a live group, from the saved groups that its parameters were in."""
        distinct = {id(group): _settings(group) for group in matches}
        if not distinct:
            return _settings(live)
        settings = next(iter(distinct.values()))
        if len({encode_tree(other) for other in distinct.values()}) > 1:
            self.mismatched[name] = "its parameters were saved in groups with different settings"
        return _settings(live) | dict(self.build(settings, live, name))

    def _entry(
        self, optimizer: Optimizer, parameter: torch.Tensor, group: dict[str, Any], saved: Any, name: str
    ) -> Any:
        """One parameter's state. Tensors that the optimizer has already are filled in place."""
        holder = optimizers.state_holder(optimizer)
        current = holder.state.get(parameter, {})
        if type(saved) not in tree.MAPPINGS:
            return self.build(saved, None, name)
        if nn.parameter.is_lazy(parameter):  # its state shows the shape that it will have
            shapes = [self.source.tensors[ref.name].shape for ref in tree.tensor_refs(saved).values()]
            shape = max(shapes, key=math.prod, default=())
            parameter = torch.empty(shape, dtype=parameter.dtype, device=parameter.device)
        follow, alien = (
            optimizers.follows_parameter(optimizer),
            optimizers.others_state(type(holder).__module__, type(holder).__name__),
        )
        entry = {}
        for key, value in saved.items():
            child_name, live = tree.join(name, key), current.get(key)
            if key in alien and key not in current:
                self.unexpected.append(child_name)
                continue
            if type(value) is not TensorRef or value.kind == "array":
                template = (
                    parameter if tree.is_composite_tensor(value) or subclasses.is_stored(value) else live
                )
                entry[key] = self.build(value, template, child_name)
                continue
            info = self.source.tensors[value.name]
            if follow and not _broadcasts(info.shape, parameter.shape):
                self.mismatched[child_name] = (
                    f"shape {info.shape} for a parameter of {tuple(parameter.shape)}"
                )
                continue
            if not isinstance(live, torch.Tensor) or live.shape != info.shape or composite.kind_of(live):
                live = optimizers.empty_state(parameter, group, key, info, value.kind, follow=follow)
            self._tensor(live, value, child_name, widen=True)
            entry[key] = live
        return entry


def _own_key(name: str, paths: Mapping[str, str]) -> str:
    """The key that a wrapped module would have for a name. `paths` has that of each of its modules."""
    prefix = next((f"{p}." for p in tree.prefixes(name) if f"{p}." in paths), "")
    return paths.get(prefix, "") + name.removeprefix(prefix)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return not shape or (len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True)))


def _deliver(target: torch.Tensor, dtype: DType, region: Region, part: Array) -> None:
    with devices.turn(target.device), torch.inference_mode(target.is_inference()), torch.no_grad():
        target[region.index].copy_(as_tensor(part, dtype))


def restore(
    state: Any, contents: Contents, selection: Selection | None = None, *, strict: bool = True
) -> LoadReport:
    """Fill a live state from any tree and source, as `load_into` does. No collective is involved."""
    return TorchRestore(contents, selection, strict=strict).run(state)
