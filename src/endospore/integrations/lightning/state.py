"""What a Lightning trainer holds between two steps, as objects that a job can protect."""

from __future__ import annotations

import builtins
import copy
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from endospore.integrations.lightning.library import part
from endospore.pytorch.comm.group import group_named
from endospore.variables.encoding import Decoder, Encoder, loads

_LIMITS = "max_epochs", "min_epochs", "max_steps"
_FLAGS = (
    *("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint", "_restart_stage"),
    *("_batches_that_stepped", "_skip_next_val", "_has_run", *_LIMITS),
)
_RELOADS = "_last_train_dl_reload_epoch", "_last_val_dl_reload_epoch"
_CONNECTOR = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_first_loop_iter",
    "_current_fx",
)
_RESULT = "cumulated_batch_size", "_forward_cache", "_computed", "_update_count", "has_reset"


class DataProgress(msgspec.Struct):
    """Where the fit is in its data.

    Attributes:
        start: The cursor of a pass that has begun, until its first batch is taken.
        is_early: That pass began before Lightning told the samplers their epoch.
        taken: The batches of this pass that Lightning has counted.
        ends_epoch, ends_fit: The script has raised `StopIteration`.
    """

    start: bytes = b""
    is_early: bool = False
    taken: int = 0
    ends_epoch: bool = False
    ends_fit: bool = False


class Loops:
    """The counters and flags of the fit's loops, under the names that a checkpoint gives them.

    Attributes:
        was_loaded: Set by each load, for whoever has to act on one.
    """

    def __init__(self, trainer: Any) -> None:
        self.place, self.was_loaded, self._trainer = DataProgress(), False, trainer
        self._loops = dict(_inner_loops(trainer.fit_loop, "", part(trainer, "loops.loop:_Loop")))
        self._limits = {  # As the script set them.
            prefix: {name: value for name, value in vars(loop).items() if name in _LIMITS}
            for prefix, loop in self._loops.items()
        }
        progress = part(trainer, "loops.progress:_BaseProgress")
        self._counters = {
            prefix + name: value
            for prefix, loop in self._loops.items()
            for name, value in vars(loop).items()
            if isinstance(value, progress)
        }

    def all(self) -> list[Any]:
        return [*self._loops.values(), *self._counters.values()]

    def state_dict(self) -> dict[str, Any]:
        flags = {}
        for prefix, loop in self._loops.items():
            own = vars(loop)
            flags[prefix] = {name: own[name] for name in _FLAGS if name in own}
            flags[prefix].update({name: max(own[name], -1) for name in _RELOADS if name in own})
        state = {
            "counters": self._counters,
            "flags": flags,
            "limits": self._limits,
            "seen": dict(self._trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader),
            "place": msgspec.structs.astuple(self.place),
            "resumed_from": (path := self._trainer.ckpt_path) and str(path),
        }
        return {"encoded": msgspec.msgpack.encode(state)}  # A record packs bytes far faster than a tree.

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = msgspec.msgpack.decode(saved["encoded"])
        for name, counter in self._counters.items():
            counter.load_state_dict(state["counters"][name])
        for prefix, loop in self._loops.items():
            own, limits = state["flags"][prefix], self._limits[prefix]
            if state.get("limits", self._limits)[prefix] != limits:  # This start asks for another length.
                own |= limits
            vars(loop).update(own, **{name: -float("inf") for name in _RELOADS if own.get(name) == -1})
        seen = self._trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader
        seen.clear()
        seen.update(state["seen"])
        self._trainer._checkpoint_connector._ckpt_path = state["resumed_from"]
        self.place, self.was_loaded = DataProgress(*state["place"]), True


def _inner_loops(loop: Any, prefix: str, kind: type) -> Iterator[tuple[str, Any]]:
    yield prefix, loop
    for name, value in vars(loop).items():
        if isinstance(value, kind):
            yield from _inner_loops(value, f"{prefix}{name}.", kind)


class LoggedValues:
    """What `self.log` has gathered in this epoch, and the metrics that callbacks and loggers last got."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._encoder = trainer, Encoder()
        self._results = part(trainer, "trainer.connectors.logger_connector.result")
        special = ("reduce_fx", "_sync")
        self._fields = [f.name for f in dataclasses.fields(self._results._Metadata) if f.name not in special]

    def state_dict(self) -> dict[str, Any]:
        connector, results = vars(self._trainer._logger_connector), self._trainer.fit_loop.epoch_loop._results
        values = [connector[name] for name in _CONNECTOR], {k: self._taken(v) for k, v in results.items()}
        return {"encoded": self._encoder.encode(values), "ranks": self._trainer.world_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        latest, gathered = Decoder().decode(loads(state["encoded"]))
        if state.get("ranks", self._trainer.world_size) != self._trainer.world_size:
            gathered = {}  # It is rank 0's alone, and says how to reduce over those ranks.
        vars(self._trainer._logger_connector).update(zip(_CONNECTOR, latest, strict=True))
        epoch_loop = self._trainer.fit_loop.epoch_loop
        for results in (epoch_loop._results, epoch_loop.val_loop._results):  # A validation leaves nothing.
            results.clear()
            results.batch = results.batch_size = results.dataloader_idx = None
        epoch_loop._results.update({key: self._made(*taken) for key, taken in gathered.items()})

    def _taken(self, result: Any) -> list[Any]:
        meta, own = result.meta, vars(result)
        sync, reduce = meta.sync, meta.reduce_fx
        return [
            [getattr(meta, name) for name in self._fields],
            [reduce.__name__, reduce in (min, max, sum)],
            [sync.should, sync.rank_zero_only, sync.op, sync.group and sync.group.group_name],
            result.value if result.is_tensor else None,
            {name: own[name] for name in _RESULT if name in own},
        ]

    def _made(self, fields: list[Any], reduce: list[Any], sync: list[Any], value: Any, rest: Any) -> Any:
        trainer, results = self._trainer, self._results
        function = vars(builtins if reduce[1] else torch)[reduce[0]]
        meta = results._Metadata(**dict(zip(self._fields, fields, strict=True)), reduce_fx=function)
        group = sync[3] and group_named(sync[3])
        meta.sync = results._Sync(trainer.strategy.reduce, *sync[:3], group)
        result = results._ResultMetric(meta, is_tensor := value is not None)
        value = value if is_tensor else dict(trainer.lightning_module.named_modules())[meta.metric_attribute]
        vars(result).update(rest, value=value)
        return result


class SavedState:
    """Records an object's `state_dict` for export only. Recovery restores it through its attributes."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._owner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class ReloadedState(SavedState):
    """Records a callback's `state_dict` and also loads it, as it may hold more than its attributes show."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["state"]:
            self._owner.load_state_dict(copy.deepcopy(state["state"]))


class TimerState(ReloadedState):
    """Records a `Timer`. It adds loaded time to the time since its start, so a load resets that start."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._owner._start_time["train"] = time.monotonic()
