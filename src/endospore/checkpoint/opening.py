"""Opening a checkpoint of any format, or a selection of it."""

from __future__ import annotations

from endospore.checkpoint.selection import Selection
from endospore.formats import catalog
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error
from endospore.storage.location import Location
from endospore.tensors.tensor_source import Contents


def open_checkpoint(location: Location, options: Options, selection: Selection | None = None) -> Contents:
    """The caller closes it."""
    with closing_on_error() as opened:
        contents = opened.enter_context(catalog.open_contents(location, options))
        return selection.of(contents) if selection else contents
