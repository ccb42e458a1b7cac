"""Counting memory, FLOPs and communication during a dry run, and ending it after enough steps."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from endospore.diagnostics.dryrun.dryrun_report import MEMORY_KINDS, DryRunReport, Traffic
from endospore.diagnostics.order.recorder import describe
from endospore.diagnostics.order.trace import Operation
from endospore.diagnostics.sources import library_calls
from endospore.pytorch.comm.collectives import Issued
from endospore.pytorch.state import optimizers, training
from endospore.pytorch.tracing.fake_tensors import storage_of
from endospore.pytorch.tracing.fake_world import count_flops

# A job and a trainer look at losses and gradients, and DDP at other ranks' sizes, only to check or log them.
_UNCONCERNED = re.compile(r"endospore/(recovery|train)/|torch/nn/parallel/distributed")


class DryRunFinished(BaseException):
    """Ends the script after enough steps. It is no `Exception`, so the script will not catch it."""


@dataclass
class _StepUsage:
    flops: int = 0
    calls: Counter[tuple[str, int]] = field(default_factory=Counter)
    sent: Counter[tuple[str, int]] = field(default_factory=Counter)


class UsageTracker:
    """Collects a dry run's figures. A step ends with each update by the first optimizer that stepped.

    Attributes:
        operations: Every collective, as a record has it.
    """

    def __init__(self, steps: int) -> None:
        self.operations: list[Operation] = []
        self._wanted, self._steps = steps, 0
        self._memory = MemoryTracker()
        self._setup_peak: int | None = None
        self._first_optimizer: Optimizer | None = None
        self._work = self._last_step = _StepUsage()
        self._reads: dict[str, None] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            nn.modules.module.register_module_forward_pre_hook(self._before_forward),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ):
            yield

    def report(self, *, rank: int, world_size: int, gpu: bool) -> DryRunReport:
        work = self._last_step
        return DryRunReport(
            rank=rank,
            world_size=world_size,
            steps=self._steps,
            gpu=gpu,
            peak_bytes=self._memory.peak,
            memory=self._memory.at_peak(),
            setup_peak_bytes=self._setup_peak or 0,
            flops=work.flops,
            traffic=tuple(
                Traffic(kind=kind, group_size=size, calls=calls, sent_bytes=work.sent[kind, size])
                for (kind, size), calls in work.calls.items()
            ),
            reads=tuple(self._reads),
        )

    # What the tensors tell.

    def resized(self, storage: int, nbytes: int) -> None:
        self._memory.resize(storage, nbytes, "other" if self._setup_peak is None else "temporaries")

    def ran(self, operator: Any, args: Any, kwargs: Any, result: Any, inputs: Sequence[Tensor]) -> None:
        if inputs and not inputs[0].is_meta:
            self._work.flops += count_flops(operator, args, kwargs, result)
        self._label((tensor for tensor in inputs if isinstance(tensor, nn.Parameter)), "parameters")
        # The backward pass and the update run without autograd, and a recomputed forward pass with it.
        if torch.is_grad_enabled() and self._setup_peak is not None and inputs:
            given = set(map(storage_of, inputs))
            results = result if isinstance(result, tuple | list) else [result]
            self._label(
                (one for one in results if _is_dense(one) and storage_of(one) not in given), "activations"
            )

    def issued(self, issued: Issued) -> None:
        self.operations.append(operation := describe(issued))
        size, payload = len(issued.members), sum(tensor.nbytes for tensor in issued.inputs)
        shares = {
            "all_reduce": 2 * (size - 1) / size,
            "all_gather": size - 1,
            **dict.fromkeys(("reduce_scatter", "all_to_all", "scatter"), (size - 1) / size),
            "recv": 0,
        }
        self._work.calls[operation.kind, size] += 1
        self._work.sent[operation.kind, size] += round(payload * shares.get(operation.kind, size > 1))
        for tensor in (*issued.inputs, *issued.outputs):
            self._memory.label(storage_of(tensor), "communication", unless="activations")

    def read(self) -> None:
        place, calls = library_calls()
        if place not in self._reads and not any(_UNCONCERNED.search(code.co_filename) for code in calls):
            self._reads[place] = None
            file, _, line = place.rpartition(":")
            message = "this reads a value that a dry run makes up. If it matters, use `diagnostics.mock`."
            warnings.warn_explicit(message, UserWarning, file, int(line or 0))

    # What the hooks tell.

    def _before_forward(self, module: nn.Module, _: object) -> None:
        if self._setup_peak is None:
            self._setup_peak = self._memory.restart_peak()
            self._work = self._last_step = _StepUsage()
        self._label(module.parameters(recurse=False), "parameters")
        self._label(module.buffers(recurse=False), "buffers")

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        parameters = list(optimizers.parameters(optimizer))
        self._label(parameters, "parameters")
        self._label((parameter.grad for parameter in parameters), "gradients")

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self._label((value for state in optimizer.state.values() for value in state.values()), "optimizer")
        self._first_optimizer = self._first_optimizer or optimizer
        if optimizer is self._first_optimizer:
            self._steps, self._last_step, self._work = self._steps + 1, self._work, _StepUsage()
            if self._steps >= self._wanted:
                raise DryRunFinished

    def _label(self, tensors: Iterable[Any], kind: str) -> None:
        for tensor in filter(_is_dense, tensors):
            self._memory.label(storage_of(training.local(tensor)), kind)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


@dataclass(slots=True)
class _Allocation:
    kind: str
    nbytes: int = 0


class MemoryTracker:
    """Tracks the peak of tensor memory. A storage's use often shows only later, so labels apply backwards."""

    def __init__(self) -> None:
        self.peak = self._held = self._entries_at_peak = 0
        self._blocks: dict[int, _Allocation] = {}
        self._entries: list[tuple[_Allocation, int]] = []

    def resize(self, storage: int, nbytes: int, kind: str) -> None:
        """Record a storage's new size, or with -1 that it was freed. `kind` labels it if it is new."""
        block = (
            self._blocks.pop(storage) if nbytes < 0 else self._blocks.setdefault(storage, _Allocation(kind))
        )
        change, block.nbytes = max(0, nbytes) - block.nbytes, nbytes
        self._entries.append((block, change))
        self._held += change
        if self._held >= self.peak:
            self.peak, self._entries_at_peak = self._held, len(self._entries)

    def label(self, storage: int, kind: str, *, unless: str = "") -> None:
        """Relabel a storage, unless it is of kind `unless`, or of one that is earlier in `MEMORY_KINDS`."""
        if (block := self._blocks.get(storage)) and block.kind != unless:
            block.kind = min(block.kind, kind, key=MEMORY_KINDS.index)

    def restart_peak(self) -> int:
        """Return the peak so far, and measure a new one from here."""
        peak, self.peak, self._entries_at_peak = self.peak, self._held, len(self._entries)
        return peak

    def at_peak(self) -> dict[str, int]:
        held = dict.fromkeys(MEMORY_KINDS, 0)
        for block, change in self._entries[: self._entries_at_peak]:
            held[block.kind] += change
        return held
