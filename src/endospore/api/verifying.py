"""`verify`: a checkpoint, and every other file of its folder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from endospore.api.loading import open_selected
from endospore.checkpoint.neighbours import Neighbours, check_document, neighbours
from endospore.checkpoint.selection import Select, Selection
from endospore.checkpoint.verify import Verification, verify_contents
from endospore.errors import CheckpointError, CorruptCheckpointError, StorageError, UsageError, WrongKeyError
from endospore.formats import catalog
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors.tensor_source import TensorSource

Watch = Callable[[TensorSource], TensorSource]


def verify(
    path: PathLike,
    *,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    format: str | None = None,
    strategy: PathLike | None = None,
) -> Verification:
    """Read a whole checkpoint and check it. Raises `CorruptCheckpointError`, naming every damaged tensor.

    In a folder, other checkpoint files are checked too, such as a trainer's optimizer, and the result names
    the files that could not be. In a file with no checksums only damage to the structure can be found, and
    the result says so.

        endospore.verify("run/step-400")
    """
    options = Options(key=key, cipher=cipher, format=format, strategy=strategy)
    return verify_location(locate(path), options, None if select is None else Selection(select))


def verify_location(
    location: Location,
    options: Options,
    selection: Selection | None,
    watch: Watch = lambda source: source,
    depth: int = 0,
) -> Verification:
    """Do the work of `verify`. With a `selection`, a folder's other files are listed but not checked.

    `watch` wraps each source before it is read, as for a progress bar. `depth` counts the folders entered so
    far.
    """
    failures: list[CheckpointError] = []
    with open_selected(location, replace(options, every_name=True, reader="all"), selection) as contents:
        try:
            parts = [verify_contents(replace(contents, source=watch(contents.source)), str(location))]
        except CorruptCheckpointError as error:
            parts, failures = [], [error]
    found = Neighbours()
    if location.kind() == "folder":
        found = neighbours(location, catalog.named(contents.format).files(location), depth)
    if selection is not None:
        found = Neighbours(others=[*found.checkpoints, *found.documents, *found.others])
    unread = list(map(str, found.others))
    for other in [*found.checkpoints, *found.documents]:
        try:
            if other in found.documents:
                check_document(other)
            else:
                parts.append(_verify_neighbour(other, options.key, watch, depth + 1))
        except (WrongKeyError, UsageError):  # it needs another key, or a strategy
            unread.append(str(other))
        except StorageError:
            raise
        except CheckpointError as error:
            failures.append(error)
    if failures:
        raise _summary(location, failures) from failures[0].__cause__
    return replace(
        parts[0],
        tensors=sum(part.tensors for part in parts),
        nbytes=sum(part.nbytes for part in parts),
        checksummed=all(part.checksummed for part in parts),
        unread=(*unread, *(name for part in parts for name in part.unread)),
    )


def _verify_neighbour(location: Location, key: bytes | None, watch: Watch, depth: int) -> Verification:
    """Verify another checkpoint in the same folder, with the key and failing that without it."""
    try:
        return verify_location(location, Options(key=key), None, watch, depth)
    except WrongKeyError:
        if key is None:
            raise
    return verify_location(location, Options(), None, watch, depth)


def _summary(location: Location, failures: list[CheckpointError]) -> CorruptCheckpointError:
    if len(failures) == 1 and isinstance(failures[0], CorruptCheckpointError):
        return failures[0]
    lines = "".join(f"\n  {failure}" for failure in failures)
    tensors = [name for failure in failures for name in getattr(failure, "tensors", ())]
    error = CorruptCheckpointError(
        f"{location}: damage in {len(failures)} of its files{lines}", tensors=tensors
    )
    error.path = failures[0].path
    return error
