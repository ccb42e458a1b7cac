"""`SummaryCollector`: a run's summaries, with no code in the loop."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from endospore.api.saving import save
from endospore.errors import UsageError
from endospore.pytorch.data import loaders
from endospore.pytorch.data.batches import tensors_in
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.pytorch.state.modules import name_cleaner
from endospore.recovery.job import scratch_folder
from endospore.train.checks import require_choice, require_count
from endospore.train.context import Callback, RunContext
from endospore.train.summary.landscape import LandscapeSettings, weights_path
from endospore.train.summary.record import SummaryRecord

_SWITCHES = tuple(
    f"collect_{what}"
    for what in ("metric", "graph", "train_lineage", "eval_lineage", "input_data", "dataset_graph")
)
_MOST_TENSOR_STEPS = 20
_MOST_INPUTS = 16
_DEFAULT_HISTOGRAMS = 5


class SummaryCollector(Callback):
    """Has rank 0 record the first step and every `collect_freq`th, and each validation.

    When steps are run again, TensorBoard is told to forget their earlier values.

    Args:
        collect_specified_data: Switches: `collect_metric`, `collect_graph`, `collect_train_lineage`,
            `collect_eval_lineage`, `collect_input_data` and `collect_dataset_graph`. `histogram_regular` is a
            pattern for the parameters that get histograms, by default the first five. `collect_landscape`
            is a dict with `intervals`, lists of the steps after which the weights are kept for
            `SummaryLandscape`, and a `unit` of "step" or "epoch". Its `landscape_size`, `num_samples` and
            `create_landscape` are kept with the weights, for `gen_collected`.
        keep_default_action: Whether the switches that are not named are on.
        custom_lineage_data: Facts of your own about the run.
        collect_tensor_freq: Steps between records of the input. By default there are 20 at most.
        max_file_size, export_options, num_process: For the `SummaryRecord`.

    Attributes:
        record: On rank 0, while a run lasts. Values that a callback adds to it go out with the next record.
    """

    saved = ("_inputs_recorded",)

    def __init__(
        self,
        summary_dir: str | Path,
        collect_freq: int = 10,
        collect_specified_data: Mapping[str, Any] | None = None,
        keep_default_action: bool = True,
        custom_lineage_data: Mapping[str, Any] | None = None,
        collect_tensor_freq: int | None = None,
        *,
        max_file_size: int | None = None,
        export_options: Mapping[str, str | None] | None = None,
        num_process: int = 1,
    ) -> None:
        require_count("num_process", num_process, least=1)
        require_count("collect_freq", collect_freq, least=1)
        require_count("collect_tensor_freq", collect_tensor_freq, least=1)
        given = dict(collect_specified_data or {})
        for name in given:
            require_choice(
                "a key of collect_specified_data",
                name,
                (*_SWITCHES, "histogram_regular", "collect_landscape"),
            )
        self._on = {
            name.removeprefix("collect_") for name in _SWITCHES if given.get(name, keep_default_action)
        }
        self._pattern = _pattern(given.get("histogram_regular"))
        self._histograms = self._pattern is not None or (
            keep_default_action and "histogram_regular" not in given
        )
        self._unit, self._drawing = _landscape(given.get("collect_landscape") or {})
        self._folder, self._every, self._inputs_every = Path(summary_dir), collect_freq, collect_tensor_freq
        self._custom = dict(custom_lineage_data or {})
        self._most_bytes, self._exports = max_file_size, export_options
        self.record: SummaryRecord | None = None
        self._inputs_recorded = 0

    def on_train_begin(self, run: RunContext) -> None:
        if run.get("summary_collector"):
            raise UsageError("a run takes one SummaryCollector.")
        run["summary_collector"] = self
        self._first_step, self._inputs_recorded = run.cur_step_num + 1, 0
        self._next_step: int | None = None
        self._open(run)

    def on_train_step_begin(self, run: RunContext) -> None:
        if self.record:
            self.record.listens = self._is_due(run)

    def on_train_step_end(self, run: RunContext) -> None:
        step, record = run.cur_step_num, self.record
        if record:
            record.listens = False
        if record and step != self._next_step:
            record.purge(step)
        self._next_step = step + 1
        if self._unit == "step":
            self._keep_weights(run, step)
        due = self._is_due(run)
        weights = self._watched(run) if due and self._histograms else {}
        inputs = self._inputs_are_due(run)
        self._inputs_recorded += inputs
        if record and (due or inputs):
            if step == self._first_step:
                self._describe(run, record)
            if inputs:
                _add_inputs(run, record)
            if due and "metric" in self._on:
                _add_scalars(run, record)
            for name, weight in weights.items():
                record.add_value("histogram", name, weight)
            record.record(step)

    def on_train_epoch_end(self, run: RunContext) -> None:
        if self._unit == "epoch":
            self._keep_weights(run, run.cur_epoch_num)

    def on_eval_begin(self, run: RunContext) -> None:
        self._open(run)
        if self.record:
            self.record.listens = True
            self.record.set_mode("eval")

    def on_eval_end(self, run: RunContext) -> None:
        if self.record is None:
            return
        self.record.listens = False
        self.record.set_mode("train")
        results = {"loss": run.eval_results["eval_loss"], **run.metrics}
        numbers = {f"eval/{name}": value for name, value in results.items() if isinstance(value, int | float)}
        for name, value in numbers.items() if "metric" in self._on else ():
            self.record.add_value("scalar", name, value)
        if "eval_lineage" in self._on:
            self.record.add_value("eval_lineage", "lineage/eval", numbers)
        self.record.record(run.cur_step_num)

    def __exit__(self, *_: object) -> None:
        record, self.record = self.record, None
        if record:
            record.close()

    def _is_due(self, run: RunContext) -> bool:
        return run.cur_step_num == self._first_step or run.cur_step_num % self._every == 0

    def _open(self, run: RunContext) -> None:
        if run.rank == 0 and self.record is None:
            scratch = scratch_folder(run.job)  # TensorBoard would drop the real curves for a trial's.
            self.record = SummaryRecord(
                Path(scratch, "summary") if scratch else self._folder,
                network=run.network,
                max_file_size=self._most_bytes,
                export_options=self._exports,
            )

    def _keep_weights(self, run: RunContext, point: int) -> None:
        if any(point in points for points in self._drawing.intervals):
            run.call(lambda: save(run.network, weights_path(self._folder, point)))
            if run.rank == 0:
                self._drawing.keep(self._folder)

    def _watched(self, run: RunContext) -> dict[str, torch.Tensor]:
        clean = name_cleaner(run.network)
        named = ((clean(name), weight) for name, weight in run.network.named_parameters())
        if self._pattern is None:
            chosen = dict(itertools.islice(named, _DEFAULT_HISTOGRAMS))
        else:
            chosen = {name: weight for name, weight in named if self._pattern.search(name)}
        if not any(map(is_dtensor, chosen.values())):
            return dict(chosen)
        whole: dict[str, torch.Tensor] = {}

        def gather() -> None:  # What a call returns is recorded, and these are too large for that.
            whole.update({n: w.full_tensor().detach() if is_dtensor(w) else w for n, w in chosen.items()})

        run.call(gather)
        return whole

    def _inputs_are_due(self, run: RunContext) -> bool:
        if "input_data" not in self._on:
            return False
        if self._inputs_every is None and self._inputs_recorded >= _MOST_TENSOR_STEPS:
            return False
        spread = self._every * max(1, -(-(run.last_step or 0) // (_MOST_TENSOR_STEPS * self._every)))
        return run.cur_step_num == self._first_step or run.cur_step_num % (self._inputs_every or spread) == 0

    def _describe(self, run: RunContext, record: SummaryRecord) -> None:
        if "graph" in self._on:
            record.add_value("graph", "graph", run.net_outputs)
        if "dataset_graph" in self._on:
            record.add_value("text", "dataset", _pipeline(run.train_dataset))
        if "train_lineage" in self._on:
            record.add_value("train_lineage", "lineage/train", _lineage(run))
        if self._custom:
            record.add_value("custom_lineage_data", "lineage/custom", self._custom)


def _pattern(text: Any) -> re.Pattern[str] | None:
    try:
        return None if text is None else re.compile(text)
    except (re.error, TypeError) as error:
        raise UsageError(f"histogram_regular is not a pattern: {error}.") from error


def _landscape(options: Mapping[str, Any]) -> tuple[str, LandscapeSettings]:
    for name in options:
        keys = ("intervals", "unit", "landscape_size", "num_samples", "create_landscape")
        require_choice("a key of collect_landscape", name, keys)
    for name in (kinds := options.get("create_landscape", {})):
        require_choice("a key of create_landscape", name, ("train", "result"))
    if options and "intervals" not in options:
        raise UsageError("collect_landscape needs `intervals`, the points after which weights are kept.")
    require_choice("unit", unit := options.get("unit", "step"), ("step", "epoch"))
    intervals, sizes = options.get("intervals", ()), options.keys() & {"landscape_size", "num_samples"}
    with contextlib.suppress(TypeError):
        if all(len({*points}) >= 3 and all(type(p) is int and p > 0 for p in points) for points in intervals):
            return unit, LandscapeSettings(
                tuple(map(tuple, intervals)), **{k: options[k] for k in sizes}, **kinds
            )
    raise UsageError(f"intervals are lists of three or more {unit}s each, not {intervals!r:.80}.")


def _add_scalars(run: RunContext, record: SummaryRecord) -> None:
    record.add_value("scalar", "loss", run.loss)
    for index, group in enumerate(run.optimizer.param_groups if run.optimizer else ()):
        if group.get("lr") is not None:
            record.add_value("scalar", f"learning_rate/{index}" if index else "learning_rate", group["lr"])
    if run.grad_norm is not None:
        record.add_value("scalar", "grad_norm", run.grad_norm)
    if run.loss_scale_manager:
        record.add_value("scalar", "loss_scale", run.loss_scale_manager.get_loss_scale())


def _add_inputs(run: RunContext, record: SummaryRecord) -> None:
    inputs = next((t for t in tensors_in(run.train_dataset_element) if t.ndim and t.numel()), None)
    if inputs is not None and not inputs.is_complex() and inputs.layout is torch.strided:
        pictures = inputs.ndim == 4 and inputs.shape[1] in (1, 3)
        record.add_value("image" if pictures else "tensor", "input_data", inputs[:_MOST_INPUTS])


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _lineage(run: RunContext) -> dict[str, Any]:
    settings = run.optimizer.defaults if run.optimizer else {}
    facts = {
        "network": _name(
            run.network.module
            if isinstance(run.network, nn.parallel.DistributedDataParallel)
            else run.network
        ),
        "parameters": sum(parameter.numel() for parameter in run.network.parameters()),
        "loss_function": None if run.loss_fn is None else _name(run.loss_fn),
        "optimizer": run.optimizer and _name(run.optimizer),
        **{name: settings.get(name) for name in ("lr", "momentum", "weight_decay")},
        "batch_size": getattr(run.train_dataset, "batch_size", None),
        "epochs": run.epoch_num,
        "steps_per_epoch": run.batch_num,
        "world_size": run.world_size,
    }
    return {name: value for name, value in facts.items() if value is not None}


def _pipeline(loader: Any) -> str:
    """The loader and the datasets that it draws from, outermost first."""
    lines: list[str] = []
    while loader is not None and len(lines) < 16:
        length, transform = loaders.length(loader), getattr(loader, "transform", None)
        details = [f"{length} long"] * (length is not None) + [f"{transform!r:.2000}"] * (
            transform is not None
        )
        lines.append(f"{'  ' * len(lines)}{', '.join([_name(loader), *details])}")
        loader = getattr(loader, "dataset", None)
    return "\n".join(lines)
