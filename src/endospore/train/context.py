"""`Callback`, and the `RunContext` that its hooks are given."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from endospore.errors import UsageError
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.recovery.job import Job
from endospore.train.data_parallel import DataParallelRanks
from endospore.train.scaling import LossScaleManager

T = TypeVar("T")

_MOMENTS = ("begin", "end", "epoch_begin", "epoch_end", "step_begin", "step_end")
HOOKS = tuple(f"on_{mode}_{moment}" for mode in ("train", "eval") for moment in _MOMENTS)

_made: weakref.WeakKeyDictionary[Job, dict[str, Any]] = weakref.WeakKeyDictionary()


class RunContext:
    """What a callback sees of a run. Callbacks may leave attributes of their own here for each other.

    Attributes:
        network, train_network, eval_network: The model, as the trainer was given it.
        train_dataset, valid_dataset: The loaders of a fit.
        cur_epoch_num, cur_step_num, step_in_epoch: Count from 1. Steps count on across epochs.
        epoch_num, batch_num, last_step: The last epoch, the steps in one and the last step, where known.
        loss, epoch_loss: The step's loss and the epoch's mean so far, the same on every rank.
        grad_norm: Before clipping, if there is any.
        updated: False after a step whose update a loss scaler skipped.
        eval_results: Of the latest validation: "eval_loss", and each metric by its name.
        eval_step: The step that the latest validation followed.
        net_outputs: This rank's loss as a tensor; in evaluation, the batch's loss, prediction and target.
        train_dataset_element, eval_dataset_element: This rank's batch.
        list_callback: The run's callbacks, the trainer's own among them.
        latest_ckpt_file: What a `ModelCheckpoint` last wrote from this process.
        dataset_sink_mode: Always False, since the hooks come at every step, with `prefetch` too.
    """

    network: nn.Module
    train_network: nn.Module
    eval_network: nn.Module
    optimizer: Optimizer | None
    loss_fn: Any
    loss_scale_manager: LossScaleManager | None
    job: Job | None
    rank: int
    world_size: int
    eval_results: dict[str, Any]
    mode: Literal["train", "eval"] = "eval"
    train_dataset: Any = None
    valid_dataset: Any = None
    epoch_num: int | None = None
    batch_num: int | None = None
    last_step: int | None = None
    cur_epoch_num: int = 0
    cur_step_num: int = 0
    step_in_epoch: int = 0
    eval_step: int = 0
    loss: float = 0.0
    epoch_loss: float = 0.0
    grad_norm: torch.Tensor | None = None
    updated: bool = True
    stop_requested: bool = False
    net_outputs: Any = None
    train_dataset_element: Any = None
    eval_dataset_element: Any = None
    list_callback: Sequence[Callback] = ()
    latest_ckpt_file: str | None = None
    dataset_sink_mode: bool = False

    def __init__(
        self,
        network: nn.Module,
        ranks: DataParallelRanks,
        job: Job | None,
        *,
        optimizer: Optimizer | None = None,
        loss_fn: Any = None,
        loss_scale_manager: LossScaleManager | None = None,
    ) -> None:
        self.network = self.train_network = self.eval_network = network
        self.optimizer, self.loss_fn, self.loss_scale_manager = optimizer, loss_fn, loss_scale_manager
        self.job, self.rank, self.world_size = job, ranks.rank, ranks.size
        self.eval_results = {}
        self._ranks = ranks
        self._step_scope: contextlib.ExitStack | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest validation's results, less its loss."""
        return {name: value for name, value in self.eval_results.items() if name != "eval_loss"}

    def request_stop(self) -> None:
        """End the run after this step, as if it were complete. Every rank must ask at the same step.

        For a reason that only one rank knows of, `job.request_stop()` saves and exits.
        """
        self.stop_requested = True

    def get_stop_requested(self) -> bool:
        return self.stop_requested

    def call(self, function: Callable[[], T]) -> T:
        """Run work that has collectives, as `Job.call` does. Every rank calls this."""
        return function() if self.job is None else self.job.call(function)

    def sum(self, value: float) -> float:
        """All-reduce a number. Every rank must call it, in `on_train_step_begin` or inside `call`."""
        return self._ranks.sum([value])[0]

    def gather(self, value: T) -> list[T]:
        """All-gather any value that a checkpoint could hold. Call it only where `sum` may be called."""
        return self._ranks.gather(value)

    def protect(self, name: str, make: Callable[[], T]) -> T:
        """From `on_train_begin`, have the job protect large state, such as an average of the weights.

        Returns what `make` gave, in this fit or in an earlier one of the same job.
        """
        if self.job is None:
            raise UsageError("`protect` belongs in `on_train_begin`.")
        made = _made.setdefault(self.job, {})
        if name not in made:
            made[name] = make()
            self.job.protect(**{name: made[name]})
        found: T = made[name]
        return found

    def during_step(self, context: AbstractContextManager[T]) -> T:
        """From `on_train_step_begin`, enter a context that lasts for the forward and backward passes."""
        if self._step_scope is None:
            raise UsageError("`during_step` belongs in `on_train_step_begin`.")
        return self._step_scope.enter_context(context)

    # MindSpore keeps the same names in a dict with attributes.

    @property
    def device_number(self) -> int:
        return self.world_size

    @property
    def parallel_mode(self) -> Literal["stand_alone", "data_parallel", "semi_auto_parallel"]:
        """MindSpore's name for the parallelism in use. "semi_auto_parallel" means sharded weights."""
        if self.world_size == 1:
            return "stand_alone"
        return "semi_auto_parallel" if any(map(is_dtensor, self.network.parameters())) else "data_parallel"

    def original_args(self) -> Self:
        return self

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def __getitem__(self, name: str) -> Any:
        if not hasattr(self, name):
            raise KeyError(name)
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)


class Callback:
    """Hooks into a run, on every rank. It is entered as a context manager for as long as the run lasts.

    `on_train_begin` comes before a checkpoint is loaded, so reset state there. `on_train_step_begin` is
    inside the step, and comes again if that is discarded. `on_train_step_end` follows committed steps only.

    Attributes:
        saved: The attributes that are part of the checkpoint, and are put back when steps are undone.
    """

    saved: ClassVar[tuple[str, ...]] = ()

    def on_train_begin(self, run: RunContext, /) -> None: ...
    def on_train_epoch_begin(self, run: RunContext, /) -> None: ...
    def on_train_step_begin(self, run: RunContext, /) -> None: ...
    def on_train_step_end(self, run: RunContext, /) -> None: ...
    def on_train_epoch_end(self, run: RunContext, /) -> None: ...
    def on_train_end(self, run: RunContext, /) -> None: ...
    def on_eval_begin(self, run: RunContext, /) -> None: ...
    def on_eval_epoch_begin(self, run: RunContext, /) -> None: ...
    def on_eval_step_begin(self, run: RunContext, /) -> None: ...
    def on_eval_step_end(self, run: RunContext, /) -> None: ...
    def on_eval_epoch_end(self, run: RunContext, /) -> None: ...
    def on_eval_end(self, run: RunContext, /) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Small state, which is recorded at every step. Anything large goes to `RunContext.protect`."""
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None: ...


class LambdaCallback(Callback):
    """Any of the twelve hooks as functions: `LambdaCallback(on_train_epoch_end=lambda run: ...)`."""

    def __init__(self, **hooks: Callable[[RunContext], object] | None) -> None:
        for name, function in hooks.items():
            if name not in HOOKS or not (function is None or callable(function)):
                raise UsageError(f"{name}={function!r:.80} is not a function for one of {', '.join(HOOKS)}.")
        vars(self).update({name: function for name, function in hooks.items() if function})


def listed(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    found = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for callback in found:
        if not isinstance(callback, Callback):
            raise UsageError(f"a callback is an instance of endospore.train.Callback, not {callback!r:.80}.")
        for moment in _MOMENTS:
            if callable(getattr(callback, moment, None)):
                raise UsageError(
                    f"{type(callback).__name__}.{moment} is one of MindSpore's old hooks, and would never be "
                    f"called. Name it on_train_{moment} or on_eval_{moment}."
                )
    return found


class Callbacks:
    """Fires a run's callbacks in order. States are saved by class name, so a resume may add one."""

    def __init__(self, callbacks: list[Callback], run: RunContext) -> None:
        self._callbacks, self._run, run.list_callback = callbacks, run, callbacks
        self._hooks = {
            name: [getattr(callback, name) for callback in callbacks if _overrides(callback, name)]
            for name in HOOKS
        }
        self._stateful: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if callback.saved or _overrides(callback, "state_dict"):
                seen[name := type(callback).__name__] += 1
                self._stateful[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback

    def entered(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(callback)
            return stack.pop_all()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Fire `on_train_step_begin`. Contexts passed to `during_step` stay entered until the block ends."""
        with contextlib.ExitStack() as self._run._step_scope:
            self._run._step_scope.callback(setattr, self._run, "_step_scope", None)
            self.fire("on_train_step_begin")
            yield

    def fire(self, hook: str) -> None:
        for function in self._hooks[hook]:
            function(self._run)

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._stateful.keys() & state.keys():
            self._stateful[name].load_state_dict(state[name])


def _overrides(callback: Callback, name: str) -> bool:
    return name in vars(callback) or getattr(type(callback), name) is not getattr(Callback, name)
