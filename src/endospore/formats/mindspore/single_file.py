"""Opening one of MindSpore's files, whichever it is and however it is encrypted."""

from __future__ import annotations

from dataclasses import replace

from endospore.formats.mindspore import detect, encryption
from endospore.formats.mindspore.ckpt import read_ckpt
from endospore.formats.mindspore.dialect import read_dialect
from endospore.formats.mindspore.mindir import read_mindir
from endospore.formats.native.codec import decode_tree
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error, head_of, open_one_of
from endospore.formats.safetensors import is_safetensors
from endospore.formats.untrusted import unknown_file
from endospore.storage.location import Location
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import canonical


def open_checkpoint(location: Location, options: Options) -> Contents:
    """Open a MindSpore file as the tree that was saved, if we wrote it, and otherwise as a flat dict."""
    contents, encoded = open_file(location, options)
    if encoded is None:
        return contents
    with closing_on_error() as opened:
        opened.enter_context(contents)
        return canonical(replace(contents, tree=decode_tree(encoded, contents.source.tensors, path=location)))


def open_file(location: Location, options: Options, *, among: int = 1) -> tuple[Contents, bytes | None]:
    """Open a `.ckpt`, safetensors or MindIR file. Returns a flat dict, and our encoded tree if it has one.

    `among` is how many files are being opened together, so that not too many stay open.
    """
    with closing_on_error() as opened:
        reader = opened.enter_context(open_one_of(location, among))
        reader = encryption.decrypted(
            reader, options, expect=lambda h: detect.is_ckpt(h) or detect.is_mindir(h)
        )
        head, tree = head_of(reader), None
        if is_safetensors(head):
            contents = read_dialect(reader, verify=options.verify)
        elif detect.is_mindir(head):
            contents = read_mindir(reader, location, options)
        elif detect.is_ckpt(head):
            contents, tree = read_ckpt(reader, verify=options.verify)
        elif detect.is_strategy(head):
            raise detect.not_a_checkpoint(location)
        else:
            raise unknown_file(head, location)
        if isinstance(reader, encryption.DecryptedReader) and reader.cipher == encryption.GCM:
            contents = replace(contents, checksummed=True)  # by the tags of its blocks
        return contents, tree
