"""The part of a record that says which bulk state there is, such as gradients and added groups."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
import torch
from torch.optim import Optimizer

from endospore.pytorch.state import optimizers
from endospore.pytorch.state.old_gradients import OldGradients


class Structure(msgspec.Struct, omit_defaults=True):
    """What bulk state has to be given room for before it is loaded."""

    #: By optimizer: the groups added in the loop, each a list of an object's name and a parameter's index.
    groups: dict[str, list[list[tuple[str, int]]]] = {}
    #: By optimizer whose next update will use them: the parameters that have gradients.
    gradients: dict[str, list[int]] = {}
    #: The same, for one whose gradients are zeroed in place.
    zeroed: dict[str, list[int]] = {}
    #: The optimizers that add to gradients across an update, and those whose gradients are taken for spent.
    added_to: list[str] = []
    spent: list[str] = []
    #: For each optimizer that an object's `state_dict` steps: whether it has truly never stepped.
    unstepped: list[bool] = []
    #: Whether each DDP wrapper's next forward broadcasts buffers.
    ddp: list[bool] = []
    #: The objects that are bulk state only because of their size.
    large: list[str] = []
    #: Whether DTensor has made its tracker of random numbers, and so has broadcast rank 0's generator.
    rng_tracker: bool = False

    def note_gradients(
        self, name: str, optimizer: Optimizer, old: OldGradients, *, has_updated: bool
    ) -> None:
        """Enter an optimizer's gradients as they are at a boundary."""
        if optimizer in old.added_to:
            self.added_to.append(name)
        if not has_updated or name in self.added_to:
            if gathered := _with_gradients(optimizer):
                self.gradients[name] = gathered
        elif optimizer in old.zeroed:
            self.zeroed[name] = _with_gradients(optimizer, sparse=False)
        elif any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            self.spent.append(name)

    def gradients_to_restore(
        self, by_name: Mapping[str, Optimizer], old: OldGradients
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pair parameters with zeros, or with room for a load. `old` learns what the record's writer knew."""
        pairs = []
        for name, optimizer in by_name.items():
            parameters = optimizers.parameters(optimizer)
            for parameter in (parameters[index] for index in self.gradients.get(name, ())):
                pairs.append(
                    (parameter, torch.empty_like(parameter) if parameter.grad is None else parameter.grad)
                )
            zeroed = (parameters[index] for index in self.zeroed.get(name, ()) if index < len(parameters))
            pairs += [(parameter, torch.zeros_like(parameter)) for parameter in zeroed]
        for known, names in (
            (old.added_to, self.added_to),
            (old.zeroed, self.zeroed),
            (old.dropped, self.spent),
        ):
            known.update(by_name[name] for name in names if name in by_name)
        return pairs


def _with_gradients(optimizer: Optimizer, *, sparse: bool = True) -> list[int]:
    gradients = enumerate(parameter.grad for parameter in optimizers.parameters(optimizer))
    return [index for index, one in gradients if one is not None and (sparse or not one.is_sparse)]
