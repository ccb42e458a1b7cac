"""A Hugging Face trainer's position in its epoch and its data, which `TrainerState` does not record."""

from __future__ import annotations

from pathlib import Path

import msgspec

from endospore.api.loading import load
from endospore.errors import UnknownFormatError
from endospore.recovery.runtime.cursor import Cursor

STATE_FILE = "trainer_state.json"
TRAINING_FILE = "training.safetensors"
"""What our own `Trainer` saves in place of the pickles. It holds the positions too."""
POSITION_FILE = "position.safetensors"
"""The positions alone, in a checkpoint that was made from a job's."""
VERSION = 2


class EpochProgress(msgspec.Struct):
    """What the library's loop keeps in local variables.

    Attributes:
        done: The batches of this epoch that are behind it, with those that a resume passed over.
        skipped: Those that the library's own resume passes over.
        begun: The callbacks have heard that this epoch begins.
        generators_from: The checkpoint whose generators are due after the next batches are loaded.
        saved_step: The last that the trainer itself saved.
        grad_norm, learning_rate: Of an epoch's last step, for the log at its end.
        more_steps: What changes of the layout have added to the steps that the epochs would have.
    """

    epoch: int
    done: int = 0
    skipped: int = 0
    begun: bool = True
    generators_from: str | None = None
    saved_step: int = 0
    grad_norm: float | None = None
    learning_rate: float | None = None
    more_steps: int = 0


class ResumePosition(msgspec.Struct):
    """What one rank needs to go on from a checkpoint as if it had never stopped.

    Attributes:
        layout: The ranks, an epoch's batches and samples, and the accumulation.
            Empty in version 1, whose `cursor` is the generators before the last batch. See `at`.
        cursor: Empty between epochs.
    """

    layout: list[int]
    progress: EpochProgress
    cursor: bytes
    generators: bytes

    def at(self, epoch: int, done: int) -> ResumePosition:
        """Upgrade a version 1 position, given the epoch and batch that the library computes from the step."""
        now, before = map(msgspec.msgpack.decode, (self.generators, self.cursor))
        cursor = Cursor(epoch, epoch, done, start=now, recent=[(done - 1, before)]).encode() if done else b""
        return ResumePosition([], EpochProgress(epoch, done), cursor, self.generators)


def read_position(checkpoint: Path, rank: int) -> ResumePosition | None:
    """A rank's position in a checkpoint, or None if it has none, as when the stock trainer wrote it."""
    file = next(filter(Path.exists, (checkpoint / POSITION_FILE, checkpoint / TRAINING_FILE)), None)
    if file is None:
        return None
    version = require_known(file)
    saved = load(file, select=["version", key := "generators" if version == 1 else "positions"])
    if (data := saved.get(key, {}).get(rank)) is None:
        return None
    if version > 1:
        return msgspec.msgpack.decode(data, type=ResumePosition)
    old = msgspec.msgpack.decode(data, type=dict[str, msgspec.Raw])
    return ResumePosition([], EpochProgress(0), bytes(old["before_batch"]), bytes(old["now"]))


def require_known(file: Path) -> int:
    """Return the format version of a training or position file. Raises if it is newer than this release."""
    version: int = load(file, select="version")["version"]
    if version > VERSION:
        raise UnknownFormatError(f"a newer release saved this trainer (version {version}).", path=file)
    return version
