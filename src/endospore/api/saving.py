"""`save` and `save_async`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from endospore.api import live
from endospore.checkpoint import pending
from endospore.checkpoint.commit import Destination, commit
from endospore.checkpoint.pending import PendingSave
from endospore.checkpoint.save_group import TIMEOUT_S, Exchange, SaveGroup
from endospore.checkpoint.selection import Rename, Select, Selection
from endospore.checkpoint.shard_writer import Stage
from endospore.checkpoint.state_capture import LiveSource
from endospore.formats.native.variants import RankVariants
from endospore.formats.options import Options
from endospore.pytorch.activity import blocking_save
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors.tensor_source import Contents


def save(
    state: Any,
    path: PathLike,
    *,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    rename: Rename | None = None,
    format: str | None = None,
    strategy: PathLike | None = None,
    local: bool = False,
    timeout_s: float = TIMEOUT_S,
) -> None:
    """Write a checkpoint. On return it is durable; on any failure, what was at `path` is still whole.

    `x.safetensors` is one file, and a name with no known suffix is a folder of shards. In a process
    group every rank must call this with the same path, unless `local` is set. The ranks' trees are
    merged, and a rank that keeps the others waiting for `timeout_s` is named in a `RankTimeoutError`.

        endospore.save({"model": model, "optimizer": optimizer, "step": 400}, "run/step-400")
    """
    options = Options(key=key, cipher=cipher, format=format, strategy=strategy)
    destination = replace(Destination.at(locate(path), options), lossless=True)
    PreparedSave(
        state, destination, live.current_save_group(local=local), Selection(select, rename), timeout_s
    ).run()


def save_async(
    state: Any,
    path: PathLike,
    *,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    rename: Rename | None = None,
    format: str | None = None,
    strategy: PathLike | None = None,
    local: bool = False,
    timeout_s: float = TIMEOUT_S,
) -> PendingSave:
    """As `save`, in the background. It first waits for this process's previous save.

    Plain values, module buffers and the state of other objects are fixed when this returns. Parameters,
    optimizer state and bare tensors must stay as they are until `wait_staged` has returned.

        pending = endospore.save_async(state, "run/step-400")
        loss_fn(model(batch)).backward()
        pending.wait_staged()
        optimizer.step()
    """
    options = Options(key=key, cipher=cipher, format=format, strategy=strategy)
    destination = replace(Destination.at(locate(path), options), lossless=True)
    group = live.current_save_group(local=local)
    return PreparedSave(state, destination, group, Selection(select, rename), timeout_s).start()


def write_contents(
    contents: Contents, location: Location, options: Options, rank_variants: RankVariants | None = None
) -> None:
    """Write an opened or assembled checkpoint to `location`, from this process alone.

    It is streamed in bounded memory, and durable on return. `rank_variants` is stored if the target is a
    folder.
    """
    destination = replace(Destination.at(location, options), rank_variants=rank_variants)
    commit(contents, destination, SaveGroup.alone().new_exchange("save"))


class PreparedSave:
    """A save whose state has been captured. Call `run` to write it now, or `start` for the background.

    Every rank of the group must make one. The constructor waits for the previous background save. If it
    fails, it tells the other ranks, whose saves then raise too.
    """

    @blocking_save()
    def __init__(
        self, state: Any, destination: Destination, group: SaveGroup, selection: Selection, timeout_s: float
    ) -> None:
        self._destination = destination
        self._exchange: Exchange = group.new_exchange(f"save {destination.location}", timeout_s=timeout_s)
        try:
            pending.wait_for_save()
            contents = live.capture(state)
            assert isinstance(contents.source, LiveSource)
            self._live = contents.source
            if group.size == 1:
                self._contents = selection.of(contents)
            else:  # the plan of a collective save drops and names tensors itself
                self._contents = replace(contents, tree=selection.apply(contents.tree, allow_empty=True))
        except Exception as error:
            self._exchange.decline(error)
            raise

    @blocking_save()
    def run(self) -> None:
        self._commit()

    @blocking_save()
    def start(self) -> PendingSave:
        return pending.start(self._destination.location, self._live, self._commit)

    def _commit(self, stage: Stage = lambda source: source) -> None:
        commit(self._contents, self._destination, self._exchange, volatile=self._live.volatile, stage=stage)
