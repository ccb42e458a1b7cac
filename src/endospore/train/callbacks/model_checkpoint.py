"""`ModelCheckpoint`: named files of the weights, for use elsewhere. A run resumes from its own folder."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from torch import nn

from endospore.api import live
from endospore.api.saving import PreparedSave
from endospore.checkpoint.commit import Destination
from endospore.checkpoint.pending import PendingSave
from endospore.checkpoint.save_group import TIMEOUT_S
from endospore.checkpoint.selection import Selection
from endospore.errors import EndosporeError, RecoveryError, UsageError
from endospore.formats import catalog
from endospore.formats.native.folder import remove_folder
from endospore.formats.options import Options
from endospore.pytorch.data.batches import map_tensors
from endospore.pytorch.state.modules import ModuleStates
from endospore.pytorch.state.training import local
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.train.checks import require_choice, require_count, require_number
from endospore.train.context import Callback, RunContext

if TYPE_CHECKING:
    from endospore.train.callbacks.graph_writer import GraphWriter

#: The start of the name of a file in a run's folder that notes the prefix which the run has claimed.
PREFIX_NOTE = ".prefix-"
#: A file's folder, and its name after the claimed prefix.
_File: TypeAlias = tuple[str, str]

_log = logging.getLogger("endospore")


@dataclass(frozen=True)
class CheckpointConfig:
    """When a `ModelCheckpoint` writes, what, and how much it keeps. The order is MindSpore's.

    Attributes:
        save_checkpoint_steps, save_checkpoint_seconds: How often. Steps win; with neither, every step.
        keep_checkpoint_max: How many of the newest stay. With neither rule for keeping, 5.
        keep_checkpoint_per_n_minutes: Keep the newest, and one for each such stretch of time.
        saved_network: A module, or any dict of state, in place of the trainer's model.
        append_info: "epoch_num", "step_num" and at most one dict, in which those two are offsets.
        exception_save: When the run raises, write `<name>_breakpoint`.
        integrated_save: Gather shards into one file. If not, each rank writes its own under `rank_N/`.
        remove_redundancy: Without `integrated_save`, write one checkpoint folder that has each shard once.
        async_save: Go on once the tensors are copied.
        enc_key, enc_mode: Encrypt.
        crc_check: MindSpore's format can do without checksums.
        format: "ckpt" is MindSpore's, and "safetensors" and "pt" are what they say.
        graph: Also export the model as `<prefix>-graph.pt2` or `.onnx`, under `enc_key` if there is one.
    """

    save_checkpoint_steps: int | None = None
    save_checkpoint_seconds: float | None = None
    keep_checkpoint_max: int | None = None
    keep_checkpoint_per_n_minutes: float | None = None
    integrated_save: bool = True
    async_save: bool | Literal["thread", "process"] = False
    saved_network: nn.Module | Mapping[str, Any] | None = None
    append_info: Sequence[str | Mapping[str, Any]] | None = None
    enc_key: bytes | None = field(default=None, repr=False)
    enc_mode: str = "AES-GCM"
    exception_save: bool = False
    crc_check: bool = True
    remove_redundancy: bool = False
    format: Literal["ckpt", "safetensors", "pt"] = "ckpt"
    graph: Literal["pt2", "onnx"] | None = None

    def __post_init__(self) -> None:
        require_count("save_checkpoint_steps", self.save_checkpoint_steps, least=0)
        require_count("keep_checkpoint_max", self.keep_checkpoint_max, least=0)
        require_number("save_checkpoint_seconds", self.save_checkpoint_seconds, least=0)
        require_number("keep_checkpoint_per_n_minutes", self.keep_checkpoint_per_n_minutes, least=0)
        require_choice("format", self.format, ("ckpt", "safetensors", "pt"))
        require_choice("graph", self.graph, (None, "pt2", "onnx"))
        require_choice("async_save", self.async_save, (False, True, "thread", "process"))
        if self.save_checkpoint_steps == 0 and not self.save_checkpoint_seconds:
            raise UsageError(
                "with neither save_checkpoint_steps nor save_checkpoint_seconds, nothing is saved."
            )
        items = self.append_info or ()
        names = [item for item in items if not isinstance(item, Mapping)]
        if len(items) - len(names) > 1 or any(name not in ("epoch_num", "step_num") for name in names):
            raise UsageError(f"append_info takes 'epoch_num', 'step_num' and one dict, not {items!r:.200}.")
        catalog.for_writing(locate(f"probe{_suffix(self)}"), _options(self))


def _suffix(config: CheckpointConfig) -> str:
    return "" if config.remove_redundancy and not config.integrated_save else f".{config.format}"


def _options(config: CheckpointConfig) -> Options:
    cipher = None if config.enc_key is None else config.enc_mode
    return Options(key=config.enc_key, cipher=cipher, checksum=config.crc_check)


class ModelCheckpoint(Callback):
    """Writes `<directory>/<prefix>-<epoch>_<step in epoch>.<format>` as `config` says, and at the end.

    An old file goes only once the new one is durable. A prefix that another run has used gains `_1`, `_2`.
    `prefix` and `directory` may be functions of the `RunContext`; such a prefix is the whole stem.

    Attributes:
        latest_ckpt_file_name: The path of the newest file, or "".
    """

    # The claimed prefix is no part of this, so equal runs have equal states and prune only their own files.
    saved = ("_kept", "_expired", "_saved_step", "_due")

    def __init__(
        self,
        prefix: str | Callable[[RunContext], str] = "CKP",
        directory: PathLike | Callable[[RunContext], PathLike] | None = None,
        config: CheckpointConfig | None = None,
    ) -> None:
        if not callable(prefix):
            _require_stem(prefix)
        self._given, self._directory = prefix, "." if directory is None else directory
        self._config = config or CheckpointConfig()
        self._run: RunContext | None = None
        self._pending: PendingSave | None = None
        self._graph: GraphWriter | None = None
        self._kept: list[tuple[_File, float]] = []

    @property
    def latest_ckpt_file_name(self) -> str:
        return str(self._path(self._kept[-1][0])) if self._kept else ""

    def on_train_begin(self, run: RunContext) -> None:
        self._run, self._since = run, time.monotonic()
        self._kept, self._saved_step, self._due = [], run.cur_step_num, False
        self._expired: list[_File] = []
        self._prefix = "" if callable(self._given) else run.call(lambda: self._claim_prefix(run))
        if self._config.graph:
            from endospore.train.callbacks.graph_writer import GraphWriter

            self._graph = GraphWriter(run, self._config.enc_key)

    def on_train_step_begin(self, run: RunContext) -> None:
        if self._graph:
            self._graph.watch(run)
        steps, seconds = self._config.save_checkpoint_steps, self._config.save_checkpoint_seconds
        if steps or not seconds:
            return
        # The ranks' clocks differ, and they must agree.
        self._due = run.sum(time.monotonic() - self._since >= seconds) > 0

    def on_train_step_end(self, run: RunContext) -> None:
        steps, seconds = self._config.save_checkpoint_steps, self._config.save_checkpoint_seconds
        if self._due if seconds and not steps else run.cur_step_num % (steps or 1) == 0:
            self._save(run)
        if self._graph:
            self._graph.write(self._graph_path(run))

    def on_train_end(self, run: RunContext) -> None:
        if run.cur_step_num != self._saved_step:
            self._save(run)
        self._settle(run)
        if self._graph:
            self._graph.write(self._graph_path(run), again=True)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        run, self._run = self._run, None
        if run is None or error is None:
            return
        try:
            self._settle(run)
            if self._config.exception_save and isinstance(error, Exception):
                # The other ranks may be anywhere, so each that raises writes what it holds by itself.
                file = self._file(run, "_breakpoint", by_rank=run.world_size > 1)
                self._start(run, self._path(file), alone=True).run()
        except EndosporeError as second:  # The run's own error is the one to raise.
            _log.error("endospore: %s", second)

    def _save(self, run: RunContext) -> None:
        config = self._config
        alone = not (config.integrated_save or config.remove_redundancy)
        file = self._file(run, by_rank=alone and run.world_size > 1)

        def write() -> float:
            self._settle(run)
            save = self._start(run, self._path(file), alone=alone)
            if config.async_save:
                self._pending = save.start()
                self._pending.wait_staged()
            else:
                save.run()
            if config.keep_checkpoint_max or not config.keep_checkpoint_per_n_minutes:
                return 0.0  # A time that nothing needs would make equal runs' states differ.
            return run.gather(time.time())[0]

        now = run.call(write)
        self._saved_step, self._since = run.cur_step_num, time.monotonic()
        files = [*(kept for kept in self._kept if kept[0] != file), (file, now)]
        self._kept = _to_keep(files, config)
        run.latest_ckpt_file = self.latest_ckpt_file_name
        self._expired = [name for name, _ in files if name not in dict(self._kept)]
        if not config.async_save:
            self._settle(run)

    def _settle(self, run: RunContext) -> None:
        """Wait until the latest save is durable, then delete the files that are no longer to be kept."""
        pending, self._pending = self._pending, None
        with contextlib.suppress(RecoveryError):  # A fault cut the save short.
            if pending:
                pending.result()
        if not self._kept or locate(self.latest_ckpt_file_name).kind() is None:
            return
        if run.rank == 0 or not (self._config.integrated_save or self._config.remove_redundancy):
            for path in map(self._path, self._expired):
                remove_folder(path) if path.kind() == "folder" else path.delete()

    def _start(self, run: RunContext, path: Location, *, alone: bool) -> PreparedSave:
        state = run.network if self._config.saved_network is None else self._config.saved_network
        if isinstance(state, nn.Module):
            tensors, clean = ModuleStates(state).of(state)
            state = {clean(name): tensor for name, tensor in tensors.items()}
        state = {**state, **self._appended(run)}
        if not _suffix(self._config) and alone:
            path = path.parent / f"{path.name}.safetensors"
        destination = Destination.at(path, _options(self._config))
        state = map_tensors(local, state) if alone else state
        return PreparedSave(state, destination, live.current_save_group(local=alone), Selection(), TIMEOUT_S)

    def _appended(self, run: RunContext) -> dict[str, Any]:
        counters = {"epoch_num": run.cur_epoch_num, "step_num": run.cur_step_num}
        found: dict[str, Any] = {}
        for item in sorted(self._config.append_info or (), key=lambda item: isinstance(item, Mapping)):
            found.update(item if isinstance(item, Mapping) else {item: 0})
        return {name: value + counters[name] if name in counters else value for name, value in found.items()}

    def _folder(self, run: RunContext) -> Location:
        return locate(self._directory(run) if callable(self._directory) else self._directory)

    def _path(self, file: _File) -> Location:
        return locate(file[0]) / f"{self._prefix}{file[1]}"

    def _graph_path(self, run: RunContext) -> Location:
        return self._folder(run) / f"{self._prefix or 'CKP'}-graph.{self._config.graph}"

    def _file(self, run: RunContext, ending: str = "", *, by_rank: bool) -> _File:
        if callable(self._given):
            stem = _require_stem(self._given(run))
        else:
            stem = f"-{run.cur_epoch_num}_{run.step_in_epoch}"
        folder = self._folder(run) / f"rank_{run.rank}" if by_rank else self._folder(run)
        return str(folder), f"{stem}{ending}{_suffix(self._config)}"

    def _claim_prefix(self, run: RunContext) -> str:
        """Choose a prefix that no other run has used in the directory. Every rank calls this.

        The choice is recorded in the job's folder, so that a resumed run keeps its prefix.
        """
        prefix = ""
        if run.rank == 0:
            folder, note = self._folder(run), None
            if run.job and run.job.folder:
                digest = zlib.crc32(f"{folder}/{self._given}".encode())
                note = locate(run.job.folder) / f"{PREFIX_NOTE}{digest:08x}"
            if note and note.kind():
                with note.open() as reader:
                    prefix = _require_stem(reader.read(0, min(reader.size, 255)).decode(errors="replace"))
            else:
                prefix = _unused(str(self._given), [*folder.list(), *(folder / "rank_0").list()])
                if note:
                    note.write_bytes(prefix.encode())
        return run.gather(prefix)[0]


def _require_stem(stem: Any) -> str:
    if not isinstance(stem, str) or not stem.isprintable() or stem in ("", ".", "..") or {*stem} & {*"/\\"}:
        raise UsageError(f"prefix must be the start of a file's name, not {stem!r:.80}.")
    return stem


def _unused(prefix: str, names: list[str]) -> str:
    used = {match[1] for name in names if (match := re.match(r"(.*)-\d+_\d+", name))}
    candidates = (f"{prefix}_{n}" if n else prefix for n in itertools.count())
    return next(candidate for candidate in candidates if candidate not in used)


def _to_keep(files: list[tuple[_File, float]], config: CheckpointConfig) -> list[tuple[_File, float]]:
    most, minutes = config.keep_checkpoint_max, config.keep_checkpoint_per_n_minutes
    if most or not minutes:
        return files[-5:] if most is None else files[-most:]
    kept = files[:1]
    for file in files[1:]:
        if file is files[-1] or file[1] - kept[-1][1] >= 60 * minutes:
            kept.append(file)
    return kept
