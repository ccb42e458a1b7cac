"""Evaluation and prediction across all ranks, without changing the training's modes or random state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from endospore.errors import UsageError
from endospore.pytorch.data.batches import map_tensors, tensors_in, to_device
from endospore.pytorch.state import generators
from endospore.train.context import Callbacks, RunContext
from endospore.train.data_parallel import DataParallelRanks
from endospore.train.objective import Objective

if TYPE_CHECKING:
    from endospore.train.metrics.metric_set import MetricSet

_CPU = torch.device("cpu")


@contextlib.contextmanager
def evaluating(model: nn.Module, loader: object = None) -> Iterator[None]:
    """Run a block in evaluation mode without gradients, then restore the modules' modes and the RNG state."""
    own = generators.find(getattr(loader, "generator", None))
    modes, drawn = [(module, module.training) for module in model.modules()], generators.capture(own)
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode
            if callable(reshard := getattr(module, "reshard", None)):  # FSDP2 leaves the root gathered.
                reshard()
        generators.restore(drawn, own)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Evaluates and predicts with one model. `forward` is that model after DDP wrapping and compilation."""

    model: nn.Module
    forward: Callable[..., Any]
    objective: Objective
    metrics: MetricSet | None
    ranks: DataParallelRanks
    device: torch.device

    def evaluate(self, loader: Iterable[Any], run: RunContext, callbacks: Callbacks) -> None:
        """Run one evaluation with its callbacks, and store the results in `run.eval_results`.

        Every rank calls this. If a fault interrupts it, the batches and their step hooks run again, and the
        begin hooks do not.
        """
        mode, outputs, run.mode = run.mode, run.net_outputs, "eval"
        callbacks.fire("on_eval_begin")
        callbacks.fire("on_eval_epoch_begin")
        run.eval_results = run.call(lambda: self._measure(loader, run, callbacks, stoppable=mode == "eval"))
        run.eval_step = run.cur_step_num
        callbacks.fire("on_eval_epoch_end")
        callbacks.fire("on_eval_end")
        run.mode, run.net_outputs, run.eval_dataset_element = mode, outputs, None

    def _measure(
        self, loader: Iterable[Any], run: RunContext, callbacks: Callbacks, *, stoppable: bool
    ) -> dict[str, Any]:
        total, count = torch.zeros((), device=self.device), 0
        total = total if self.device.type == "mps" else total.double()
        if self.metrics:
            self.metrics.begin(self.device)
        with evaluating(self.model, loader):
            for place, batch in self.ranks.evaluation_share(loader):
                batch = to_device(batch, self.device)
                callbacks.fire("on_eval_step_begin")
                run.eval_dataset_element = batch
                measure = self.objective.for_metrics if self.metrics else self.objective
                outcome = run.net_outputs = measure(self.forward, batch)
                samples = 0 if place is None else samples_in(batch)
                if samples:
                    total, count = total + outcome.loss.reshape(()).to(total.dtype) * samples, count + samples
                if self.metrics:
                    self.metrics.add(outcome, samples)
                callbacks.fire("on_eval_step_end")
                if stoppable and run.stop_requested:
                    break
        loss, everyones = self.ranks.sum([total.item(), count])
        if not everyones:
            raise UsageError("the loader gave no batch to evaluate. An iterator runs out; pass a DataLoader.")
        return {"eval_loss": loss / everyones, **(self.metrics.results() if self.metrics else {})}

    def predict_batch(self, columns: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
        with evaluating(self.model):
            return self.forward(*to_device(columns, self.device), **to_device(named, self.device))

    def predict(self, loader: Iterable[Any]) -> Any:
        mine = {}
        with evaluating(self.model, loader):
            for place, batch in self.ranks.evaluation_share(loader):
                output = self.objective.predict(self.forward, to_device(batch, self.device))
                if place is not None:
                    mine[place] = to_device(dict(output) if isinstance(output, Mapping) else output, _CPU)
        outputs = {place: output for share in self.ranks.gather(mine) for place, output in share.items()}
        if not outputs:
            raise UsageError("the loader gave no batch to predict from.")
        return _joined([outputs[place] for place in sorted(outputs)])


def samples_in(batch: Any) -> int:
    """The batch size: the length of the first tensor that has a dimension, or else 1."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def _joined(outputs: list[Any]) -> Any:
    """Concatenate the batches' outputs, keeping their structure. Tensors of unequal shapes become a list."""
    if isinstance(outputs[0], list | tuple) and not all(torch.is_tensor(item) for item in outputs[0]):
        ragged = isinstance(outputs[0], list) or len({len(output) for output in outputs}) > 1
        if ragged:  # An item for each sample, as a detector gives.
            return [item for output in outputs for item in output]
    columns = zip(*map(tensors_in, outputs), strict=True)

    def join(_: torch.Tensor) -> Any:
        parts = [torch.atleast_1d(part) for part in next(columns)]
        return torch.cat(parts) if len({part.shape[1:] for part in parts}) == 1 else parts

    return map_tensors(join, outputs[0])
