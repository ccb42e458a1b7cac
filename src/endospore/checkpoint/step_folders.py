"""The `step-N` folders of a series: listing them, setting them aside after a rollback, and pruning."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from endospore.checkpoint.retention import Retention, Saved
from endospore.errors import CheckpointNotFoundError, CorruptCheckpointError
from endospore.formats.native.folder import deletable_shards, has_lost_its_manifest, preserve, remove_folder
from endospore.formats.native.manifest import MANIFEST_NAME, read_summary, step_names
from endospore.storage.locate import locate
from endospore.storage.location import Location

#: An empty file in a checkpoint that a rollback to an earlier step has set aside.
ABANDONED_NAME = "endospore.abandoned"


@dataclass
class SeriesScan:
    """What a series folder holds. Everything is listed newest first."""

    committed: list[Saved] = field(default_factory=list)
    #: The others, each after the step in its name. A damaged one also has the reason.
    unfinished: list[tuple[int, Location]] = field(default_factory=list)
    damaged: list[tuple[int, Location, str]] = field(default_factory=list)
    abandoned: list[tuple[int, Location]] = field(default_factory=list)


def step_folder(series: Location, step: int) -> Location:
    return series / f"step-{step}"


def scan_series(series: Location, key: bytes | None) -> SeriesScan:
    """Read the manifest of each `step-N` folder, and sort the folders by their state. It takes no lock."""
    found = SeriesScan()
    for number, name in step_names(series.list()):
        folder = series / name
        names = folder.list()
        if ABANDONED_NAME in names:
            found.abandoned.append((number, folder))
            continue
        try:
            summary = read_summary(folder, key)
            metrics = {k: float(v) for k, v in summary.stamp.metrics.items()} if summary.stamp else {}
        except CheckpointNotFoundError:
            if has_lost_its_manifest(names):
                found.damaged.append((number, folder, f"{folder}: it has shards, but no {MANIFEST_NAME}"))
            elif deletable_shards(names) or any(name.startswith(".endospore") for name in names):
                found.unfinished.append((number, folder))
        except (CorruptCheckpointError, ValueError) as error:
            found.damaged.append((number, folder, str(error)))
        else:
            step = summary.stamp.step if summary.stamp else number
            found.committed.append(Saved(step, str(folder), summary.time, metrics))
    found.committed.sort(key=lambda saved: (saved.step, saved.time), reverse=True)
    return found


def abandon_after(found: SeriesScan, step: int) -> list[int]:
    """Set aside the checkpoints of later steps. Returns those steps.

    They are only marked, so that turning back by mistake loses nothing. The oldest is marked first: if
    this is interrupted, the newest checkpoint is still the one that it was.
    """
    later = [(saved.step, locate(saved.path)) for saved in found.committed if saved.step > step]
    for number, folder, _ in found.damaged:
        if number > step:
            preserve(folder)
            later.append((number, folder))
    later.sort(key=lambda pair: pair[0])
    for _, folder in later:
        (folder / ABANDONED_NAME).write_bytes(b"")
    return [number for number, _ in later]


def prune(found: SeriesScan, step: int, retention: Retention) -> None:
    """Delete what is no longer needed once `step` is committed. The caller holds the series' lock.

    That is checkpoints that `retention` does not keep, unfinished saves, and abandoned checkpoints of earlier
    steps.
    """
    current = [saved for saved in found.committed if saved.step <= step]
    for saved in retention.expired(current, time.time()):
        remove_folder(locate(saved.path))
    for _, folder in found.unfinished:
        remove_folder(folder)
    for number, folder in found.abandoned:
        if number < step:
            remove_folder(folder)
            (folder / ABANDONED_NAME).delete()
            folder.tidy()
