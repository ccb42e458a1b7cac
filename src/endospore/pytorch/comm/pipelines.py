"""What `torch.distributed.pipelining` needs in order to carry on beside a fresh peer."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from endospore.errors import UsageError
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.patching import patch
from endospore.pytorch.state import generators, training

_HANDSHAKE = "_initialize_pp_stages"
_HANDSHAKE_TAKES = "self", "stages", "args", "kwargs", "target", "fwd_initialized", "bwd_initialized"
_IN_FLIGHT = (
    "_internal_losses",
    "backward_counter",
    "fwd_recv_ops",
    "bwd_recv_ops",
    "unshard_ops",
    "unsharded_stages",
)


@contextlib.contextmanager
def restartable_pipelines(board: CommManager) -> Iterator[None]:
    """Have pipeline stages exchange their shapes again after each fault, as a replacement does.

    So all of them do that again in each generation, and its trial run must leave no trace.
    """
    from torch.distributed.pipelining.schedules import _PipelineSchedule

    last_met: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()

    def handshake(
        original: Any,
        schedule: Any,
        stages: list[Any],
        args: Any,
        kwargs: Any,
        target: Any,
        *done: bool,
        **rest: Any,
    ) -> Any:
        if last_met.get(schedule) != (now := (board.generation, board.muted)):
            done = False, False
            schedule._p2p_initialized = False
            for name in _IN_FLIGHT:
                getattr(schedule, name, []).clear()
        last_met[schedule] = now
        with contextlib.nullcontext() if done == (True, schedule._has_backward) else _without_trace(stages):
            return original(schedule, stages, args, kwargs, target, *done, **rest)

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(patch(_PipelineSchedule, _HANDSHAKE, handshake, takes=_HANDSHAKE_TAKES))
        except UsageError as error:  # It stops only a script that makes a schedule.
            stack.enter_context(patch(_PipelineSchedule, "__init__", functools.partial(_refuse, error)))
        yield


def _refuse(error: UsageError, *_: Any, **__: Any) -> None:
    raise error


@contextlib.contextmanager
def _without_trace(stages: list[Any]) -> Iterator[None]:
    """The trial run feeds the stages uninitialised memory, which would reach batch norm's statistics."""
    places = [place for stage in stages for place in training.buffer_places(stage.submod)]
    originals = [holder[key] for holder, key in places]
    drawn = generators.capture()
    try:
        for (holder, key), buffer in zip(places, originals, strict=True):
            holder[key] = buffer.clone() if isinstance(buffer, torch.Tensor) else buffer
        yield
    finally:
        for (holder, key), buffer in zip(places, originals, strict=True):
            holder[key] = buffer
        generators.restore(drawn)
