"""`SummaryRecord`: values for TensorBoard, encoded and written off the training thread."""

from __future__ import annotations

import json
import logging
import operator
import time
import urllib.parse
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import nn

from endospore.errors import StorageError, UsageError
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.recovery.rpc.environment import Environment
from endospore.train.checks import require_choice, require_count
from endospore.train.summary.autograd_graph import autograd_graph

Plugin: TypeAlias = Literal[
    "scalar",
    "image",
    "tensor",
    "histogram",
    "text",
    "graph",
    "train_lineage",
    "eval_lineage",
    "custom_lineage_data",
]

_LINEAGES = ("train_lineage", "eval_lineage", "custom_lineage_data")
_PLUGINS = ("scalar", "image", "tensor", "histogram", "text", "graph", *_LINEAGES)
_MOST_WAITING = 64
_TIMEOUT_S = 600.0

_log = logging.getLogger("endospore")
_open: weakref.WeakSet[SummaryRecord] = weakref.WeakSet()


def listening() -> list[SummaryRecord]:
    """The open records of this process that accept values from `ScalarSummary` and its like."""
    return [record for record in _open if record.listens]


class SummaryRecord:
    """Writes a new file of events in `log_dir`, which `tensorboard --logdir` reads.

        with SummaryRecord("runs/digits/summary") as summary:
            summary.add_value("scalar", "loss", loss)
            summary.record(step)

    Args:
        network: Names the weights in a graph.
        max_file_size: In bytes. What would pass it is dropped, with a warning.
        raise_exception: Raise a failure to write from the next call, and do not just log it.
        export_options: `{"tensor_format": "npy"}` also writes each tensor to `log_dir/tensor/`.
        num_process: The most workers that may write. One thread does, which is within any such limit.

    Attributes:
        listens: While it is open, whether it takes the values of `ScalarSummary` and its kin.
    """

    log_dir: Path
    listens: bool = True

    def __init__(
        self,
        log_dir: str | Path,
        file_prefix: str = "events",
        file_suffix: str = "",
        *,
        network: nn.Module | None = None,
        max_file_size: int | None = None,
        raise_exception: bool = False,
        export_options: Mapping[str, str | None] | None = None,
        num_process: int = 1,
    ) -> None:
        from endospore.train.summary import events

        require_count("num_process", num_process, least=1)
        require_count("max_file_size", max_file_size, least=0)
        if "://" in str(log_dir) or "/" in file_prefix + file_suffix:
            raise UsageError("summaries go to a local folder, under a prefix and a suffix with no slash.")
        if export_options not in (None, {}, {"tensor_format": None}, {"tensor_format": "npy"}):
            raise UsageError(
                f'export_options can only be {{"tensor_format": "npy"}}, not {export_options!r}.'
            )
        self.log_dir = Path(log_dir).absolute()
        self._events, self._network = events, network
        self._most_bytes, self._raises = max_file_size, raise_exception
        self._exports = bool(export_options and export_options["tensor_format"])
        self._file = events.EventFile(self.log_dir, file_prefix, file_suffix, Environment.read().rank)
        self._thread = ThreadPoolExecutor(1, "endospore-summary")
        self._writing: deque[Future[None]] = deque()
        self._values: dict[tuple[str, str], Any] = {}
        self._mode = "train"
        self._closed = self._full = False
        _open.add(self)

    @property
    def full_file_name(self) -> str:
        return str(self._file.path)

    def set_mode(self, mode: Literal["train", "eval"]) -> None:
        """In "eval", the names of later values begin with `eval/`."""
        require_choice("mode", mode, ("train", "eval"))
        self._mode = mode

    def add_value(self, plugin: Plugin, name: str, value: Any) -> None:
        """Copy a value for the next `record`. This does not wait for the device.

        An image is (H, W), (C, H, W) or (N, C, H, W). A graph is that of a tensor with gradients, such as
        the loss. A lineage is a dict of facts. All ranks of a sharded tensor must add it together.
        """
        require_choice("plugin", plugin, _PLUGINS)
        if not isinstance(name, str) or not name:
            raise UsageError(f"a value's name must be a string, not {name!r:.80}.")
        name = f"eval/{name}" if self._mode == "eval" else name
        if plugin == "graph":
            value = autograd_graph(value, self._network) if isinstance(value, torch.Tensor) else None
            if not value:
                warnings.warn(
                    "there is no graph: pass a loss that was computed with gradients.", stacklevel=2
                )
                return
        elif plugin in _LINEAGES:
            facts = value if isinstance(value, Mapping) else {name: value}
            value = json.loads(json.dumps(dict(facts), default=_plain))
        else:
            value = str(value) if plugin == "text" else _copied(plugin, name, value)
        self._values[plugin, name] = value

    def record(
        self,
        step: int,
        plugin_filter: Callable[[str], bool] | None = None,
        *,
        train_network: nn.Module | None = None,
    ) -> bool:
        """Have the added values written under `step`. Returns False if the record is closed or full.

        `train_network` takes the place of `network` from here on. It may also come second, as in MindSpore.
        """
        step = _step(step)
        if isinstance(plugin_filter, nn.Module):
            train_network, plugin_filter = plugin_filter, None
        self._network = self._network if train_network is None else train_network
        values, self._values = self._values, {}
        wanted = {
            key: value for key, value in values.items() if plugin_filter is None or plugin_filter(key[0])
        }
        if self._closed or self._full:
            return False
        now = time.time()
        self._submit(lambda: self._encode(wanted, step, now))
        return True

    def purge(self, step: int) -> None:
        """Have TensorBoard forget this step and all later ones in the folder, as they will be run again."""
        step = _step(step)
        if not self._closed:
            self._submit(lambda: [self._events.restart(step)])

    def flush(self) -> None:
        """Wait until all that was recorded is in the file."""
        self._collect(0)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            _open.discard(self)
            try:
                self.flush()
            finally:
                self._thread.submit(self._file.close)
                self._thread.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, make: Callable[[], list[Any]]) -> None:
        self._writing.append(self._thread.submit(self._write, make))
        self._collect(_MOST_WAITING)

    def _collect(self, leave: int) -> None:
        while self._writing and (len(self._writing) > leave or self._writing[0].done()):
            try:
                self._writing.popleft().result(_TIMEOUT_S)
            except OSError as error:
                self._fail(StorageError(f"cannot write a summary: {error!r}", path=self.log_dir))
            except StorageError as error:
                self._fail(error)

    def _fail(self, error: StorageError) -> None:
        if self._raises:
            raise error
        _log.error("endospore: %s", error)

    # On the writing thread.

    def _write(self, make: Callable[[], list[Any]]) -> None:
        data = b"" if self._full else self._events.encoded(make())
        if self._most_bytes is not None and data and self._file.size + len(data) > self._most_bytes:
            self._full = True
            _log.warning("endospore: %s has reached max_file_size, and takes no more.", self._file.path)
        else:
            self._file.write(data)

    def _encode(self, values: Mapping[tuple[str, str], Any], step: int, time_s: float) -> list[Any]:
        events, graphs, found, facts = self._events, [], [], dict[str, Any]()
        for (plugin, name), value in values.items():
            value = value.cpu().numpy() if isinstance(value, torch.Tensor) else value
            if plugin == "graph":
                graphs.append(events.graph(value))
            elif plugin in _LINEAGES:
                facts.update({} if plugin == "eval_lineage" else value)
                found += events.text(name, json.dumps(value, indent=2))
            else:
                found += getattr(events, plugin)(name, value.item() if plugin == "scalar" else value)
            if plugin == "tensor" and self._exports:
                (folder := self.log_dir / "tensor").mkdir(exist_ok=True)
                np.save(folder / f"{urllib.parse.quote(name, safe='')}_{step}.npy", value)
        found += events.hyperparameters(facts) if facts else []
        return [*graphs, events.summary(found, step, time_s)] if found else graphs


def _step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= operator.index(step) < 1 << 63:
        raise UsageError(f"step must be a whole number from 0 up, not {step!r:.80}.")
    return operator.index(step)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _copied(plugin: str, name: str, value: Any) -> torch.Tensor:
    try:
        tensor = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name!r} must be a number, an array or a tensor, not {value!r:.80}.") from error
    tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor.to_dense()
    if plugin == "image" and tensor.ndim in (2, 3):
        tensor = tensor[(None,) * (4 - tensor.ndim)]
    fits = {
        "scalar": tensor.numel() == 1,
        "image": tensor.ndim == 4 and tensor.shape[1] in (1, 3, 4) and tensor.numel() > 0,
    }
    if tensor.is_complex() or not fits.get(plugin, True):
        raise UsageError(f"{name!r} is {tensor.dtype} of shape {tuple(tensor.shape)}, which is no {plugin}.")
    tensor = tensor.to(
        torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype, copy=True
    )
    if tensor.is_cuda and torch.cuda.current_stream(tensor.device) != torch.cuda.default_stream(
        tensor.device
    ):
        return tensor.cpu()  # The writing thread would not wait for this stream.
    return tensor
