"""A MindSpore file as a state tree: flat, or as it was saved if we wrote it."""

from __future__ import annotations

from dataclasses import replace

from endospore.formats.mindspore.single_file import open_file
from endospore.formats.native.codec import decode_tree
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error
from endospore.storage.location import Location
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import canonical


def open_checkpoint(location: Location, options: Options) -> Contents:
    contents, encoded = open_file(location, options)
    if encoded is None:
        return contents
    with closing_on_error() as opened:
        opened.enter_context(contents)
        return canonical(replace(contents, tree=decode_tree(encoded, contents.source.tensors, path=location)))
