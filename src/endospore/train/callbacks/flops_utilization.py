"""`FlopsUtilizationCollector`: how much of the hardware's arithmetic a run uses."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from endospore.diagnostics.dryrun.switch import is_dry_run
from endospore.pytorch.tracing.flops import FlopCount
from endospore.storage.locate import locate
from endospore.train.callbacks.monitors import say
from endospore.train.checks import require_count, require_number
from endospore.train.context import Callback, RunContext

#: The makers' figures for dense 16-bit products, in TFLOP/s. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_MEASURE_S = 0.05


class FlopsUtilizationCollector(Callback):
    """Prints MFU and HFU after every `data_size` steps, or after each epoch.

    The operations are counted once, in the run's first step, which is not compiled. Matrix products,
    convolutions and attention count, in both passes. HFU also counts what a backward pass computes again.

    Args:
        computility: One device's peak, in FLOP/s. By default the maker's figure for a known GPU, and else
            the best rate of a matrix product, measured here.
        full_flops: Print the operations of all ranks together, not of one.
        enable_ma_collector: Makes `metrics_file` by default `flops.prom` in the folder that the variable
            MA_LOG_DIR names, or else in the current one.
        metrics_file: Keep the figures in this file as well, in Prometheus's text format.

    Attributes:
        model_flops, hardware_flops: Of one step on this rank.
        mfu, hfu: The latest figures, as fractions.
    """

    saved = ("model_flops", "hardware_flops", "_dtype")
    computility: float | None
    model_flops: int = 0
    hardware_flops: int = 0
    mfu: float | None = None
    hfu: float | None = None

    def __init__(
        self,
        data_size: int | None = None,
        computility: float | None = None,
        full_flops: bool = True,
        enable_ma_collector: bool = False,
        *,
        metrics_file: str | Path | None = None,
    ) -> None:
        require_count("data_size", data_size, least=1)
        require_number("computility", computility, above=0)
        if enable_ma_collector and metrics_file is None:
            metrics_file = Path(os.environ.get("MA_LOG_DIR", "."), "flops.prom")
        self.computility = computility
        self._every, self._full, self._file = data_size, full_flops, metrics_file

    def on_train_begin(self, run: RunContext) -> None:
        self._dtype = ""
        self._since: float | None = None
        self._steps, self._elapsed_s = 0, 0.0

    def on_train_step_begin(self, run: RunContext) -> None:
        if not self._dtype:
            run.during_step(self._counting())

    def on_train_step_end(self, run: RunContext) -> None:
        now = time.perf_counter()
        if self._since is not None:
            self._steps, self._elapsed_s = self._steps + 1, self._elapsed_s + now - self._since
        if self._every and run.cur_step_num % self._every == 0:
            self._report(run)
        self._since = time.perf_counter()

    def on_eval_end(self, run: RunContext) -> None:
        self._since = time.perf_counter()

    def on_train_epoch_end(self, run: RunContext) -> None:
        if not self._every:
            self._report(run)
            self._since = time.perf_counter()

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), FlopCount() as count:
            yield
        self.model_flops, self.hardware_flops = count.model, count.hardware
        self._dtype = str(count.dtype).removeprefix("torch.")

    def _report(self, run: RunContext) -> None:
        if not self._steps or is_dry_run():  # Its times mean nothing.
            return
        step_s, self._steps, self._elapsed_s = self._elapsed_s / self._steps, 0, 0.0
        device = next(run.network.parameters()).device
        self.computility = self.computility or peak_flops(device, getattr(torch, self._dtype))
        self.mfu = self.model_flops / step_s / self.computility
        self.hfu = self.hardware_flops / step_s / self.computility
        share = run.world_size if self._full else 1
        say(
            run,
            f"Step {run.cur_step_num}: {share * self.model_flops / 1e9:.4g} GFLOP in {1000 * step_s:.3f} ms, "
            f"MFU {self.mfu:.1%}, HFU {self.hfu:.1%} of {share * self.computility / 1e12:.4g} TFLOP/s",
        )
        if self._file and run.rank == 0:
            figures = {
                "model_flops": share * self.model_flops,
                "hardware_flops": share * self.hardware_flops,
                "step_seconds": step_s,
                "mfu_ratio": self.mfu,
                "hfu_ratio": self.hfu,
            }
            lines = (f"# TYPE endospore_{k} gauge\nendospore_{k} {v}\n" for k, v in figures.items())
            locate(self._file).write_bytes("".join(lines).encode())


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The most that a device can do with a type, in FLOP/s."""
    if device.type == "cuda" and dtype.itemsize == 2:
        name = torch.cuda.get_device_name(device)
        for known, teraflops in _PEAKS.items():
            if known in name and "MIG" not in name:
                return teraflops * 1e12
    best, side = 0.0, 128
    while True:
        matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
        fastest_s = min(_time_product(matrix) for _ in range(4))
        best = max(best, 2 * side**3 / fastest_s)
        if 8 * fastest_s > _MEASURE_S or side >= 8192:
            return best
        side *= 2


def _time_product(matrix: torch.Tensor) -> float:
    began = time.perf_counter()
    (matrix @ matrix)[0, 0].item()
    return time.perf_counter() - began
