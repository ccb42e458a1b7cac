"""Which objects of a fit have their attributes recorded and restored, as a script's variables are."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from endospore.integrations.lightning.library import part
from endospore.variables.encoding import Encoder
from endospore.variables.frames import is_own_class
from endospore.variables.values import walk, with_parts

#: Attributes that other state covers, or that belong to this process.
_OF_MODULES = (*vars(nn.Module()), "forward", "_param_requires_grad_state", "_metric_attributes", "_device")
_OF_METRICS = "update", "compute", "_update_signature", "_defaults", "_reductions", "_persistent"
_OF_ANY = "_trainer", "trainer", "_current_fx_name", "_hparams_initial", "_fs", "log", "log_dict"
_OF_THE_TRAINER = "profiler", "callbacks", "_loggers"
_MOST_VISITS = 20_000


def followed(trainer: Any) -> dict[str, Any]:
    """The trainer, module, datamodule, callbacks, metrics and the script's own submodules.

    Each is under a name that is the same in every worker.
    """
    module, apart = (
        trainer.lightning_module,
        tuple(part(trainer, f"callbacks:{n}") for n in ("ProgressBar", "Timer")),
    )
    found = {"trainer": trainer, "module": module}
    if trainer.datamodule is not None:
        found["datamodule"] = trainer.datamodule
    found |= {
        f"{type(c).__name__}_{i}": c for i, c in enumerate(trainer.callbacks) if not isinstance(c, apart)
    }
    _ = module.hparams, getattr(trainer.datamodule, "hparams", None)  # Each is made when it is first read.
    attributes = [(name, vars(owner)) for name, owner in found.items() if owner is not trainer]
    reached = walk(attributes, {id(trainer), id(module._modules), id(module._parameters)})
    holders = {"module": module} | {path: value for path, value in reached if isinstance(value, nn.Module)}
    seen = set(map(id, found.values()))
    for path, holder in holders.items():
        for name, inner in nn.Module.named_modules(holder):
            is_wanted = isinstance(inner, Metric | MetricCollection) or any(
                map(is_own_class, type(inner).__mro__)
            )
            if is_wanted and id(inner) not in seen:
                seen.add(id(inner))
                found[re.sub(r"\W", "_", f"{path}__{name}")] = inner
    return found


def left_alone(objects: dict[str, Any]) -> Iterator[str]:
    """The dotted paths of the attributes of `followed` objects that must not be recorded."""
    for name, value in objects.items():
        names: tuple[str, ...] = _OF_THE_TRAINER if name == "trainer" else _OF_ANY
        names += _OF_MODULES * isinstance(value, nn.Module) + _OF_METRICS * isinstance(value, Metric)
        yield from (f"{name}.{attribute}" for attribute in names)


@contextlib.contextmanager
def noting_changes(trainer: Any, changed: set[str]) -> Iterator[None]:
    """Add to `changed` the path of each followed attribute that the block changes."""
    before = _fingerprints(trainer)
    yield
    changed.update(path for path, value in _fingerprints(trainer).items() if before.get(path) != value)


def _fingerprints(trainer: Any) -> dict[str, object]:
    objects = followed(trainer)
    ignored, found = set(left_alone(objects)), dict[str, object]()
    encoder = Encoder({*map(id, with_parts([trainer.lightning_module])), *map(id, objects.values())})
    for name, owner in objects.items():
        for key, value in vars(owner).items() if owner is not trainer else ():
            if (path := f"{name}.{key}") not in ignored:
                with contextlib.suppress(Exception):  # It holds data, or what cannot be recorded.
                    found[path] = encoder.encode(value, brief=True, most_visits=_MOST_VISITS)
    return found
