"""Reading what `torch.save` writes: a zip of one pickle and its storages, or the older run of pickles."""

from __future__ import annotations

import io
from collections import defaultdict
from typing import Any, NamedTuple

from endospore.errors import UnknownFormatError
from endospore.formats.checked import CheckedSource, ChecksummingReader, ExpectedChecksum
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error, head_of
from endospore.formats.torch.allowed import TreeBuilder, storage_of
from endospore.formats.torch.container import MAGIC, Container
from endospore.formats.torch.pickled_modules import Modules
from endospore.formats.torch.pickles import Persistent, read_pickle
from endospore.formats.torch.views import StorageBytes, StridedSource, StridedView
from endospore.formats.untrusted import MAX_DOCUMENT_BYTES, parsing
from endospore.storage.location import FileReader, Location
from endospore.tensors.stream import BATCH_BYTES
from endospore.tensors.tensor_source import Contents, TensorSource

FORMAT = "torch"

_OLD_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class _Parsed(NamedTuple):
    root: Any
    builder: TreeBuilder
    #: The storages, and the reader that they are stretches of.
    reader: FileReader
    storages: dict[str, StorageBytes]
    big_endian: bool = False


def open_archive(location: Location, options: Options) -> Contents:
    with closing_on_error() as opened:
        return read_archive(opened.enter_context(location.open()), verify=options.verify)


def read_archive(reader: FileReader, *, verify: bool, name: str = "") -> Contents:
    """Open what `torch.save` wrote. Closing the result closes the reader.

    `name` is the prefix for its tensors' names, where its tree is a branch of another.
    """
    with parsing("torch file", reader.origin):
        parse = _read_zip if head_of(reader).startswith(MAGIC) else _read_old
        root, builder, reader, storages, big_endian = parse(reader, name)
        summing = ChecksummingReader(reader)
        source: TensorSource = StridedSource(summing, builder.tensors, storages, big_endian=big_endian)
    users: defaultdict[str, list[str]] = defaultdict(list)
    for tensor_name, view in builder.tensors.items():
        if isinstance(view, StridedView) and view.span:
            users[view.storage].append(tensor_name)
    checksums = [
        ExpectedChecksum(storages[key].crc, [[storages[key].stretch]], names, f"{names[0]!r} is damaged")
        for key, names in users.items()
        if storages[key].crc
    ]
    if verify:
        source = CheckedSource(source, summing, checksums)
    return Contents(root, source, FORMAT, checksummed=len(checksums) == len(users))


def _read_zip(reader: FileReader, name: str) -> _Parsed:
    container = Container(reader)
    order = container.content("byteorder") if "byteorder" in container.entries else b"little"
    if order not in (b"little", b"big"):
        raise ValueError(f"its byte order is {order!r:.20}")

    def code(path: str) -> str:
        return container.content(path).decode() if path in container.entries else ""

    def parse(part: str) -> _Parsed:
        document = container.content(f"{part}.pkl")
        builder = TreeBuilder(len(document), Modules(code if is_script else None))
        root = builder.tree(read_pickle(io.BytesIO(document)), name)
        return _Parsed(root, builder, *container.storages(f"{part}/"), order == b"big")

    is_script = "constants.pkl" in container.entries
    parsed = parse("data")
    if is_script and not parsed.builder.tensors and (frozen := parse("constants")).builder.tensors:
        return frozen  # freezing turns a module's weights into the constants of its code
    return parsed


def _first_pickles(reader: FileReader, within: int) -> tuple[list[Any], list[Persistent], int]:
    """A magic number, a version, the platform, the state and the storages' order, and where they end."""
    file, references = io.BytesIO(reader.read(0, min(reader.size, within))), list[Persistent]()
    return [read_pickle(file, references) for _ in range(5)], references, file.tell()


def _read_old(reader: FileReader, name: str) -> _Parsed:
    if _OLD_MAGIC not in head_of(reader)[:32]:
        raise UnknownFormatError("this is a pickle, but not one that torch.save wrote", path=reader.origin)
    try:
        (*_, state, keys), references, at = _first_pickles(reader, BATCH_BYTES)
    except ValueError:  # nothing says how long they are, and they seldom need more
        (*_, state, keys), references, at = _first_pickles(reader, MAX_DOCUMENT_BYTES)
    builder = TreeBuilder(at)
    root, storages = builder.tree(state, name), {}
    typed = (storage_of(reference) for reference in references if not reference.is_class)
    itemsizes = {stored.key: stored.dtype.itemsize for stored in typed}
    if type(keys) is not list or not all(type(key) is str and key in itemsizes for key in keys):
        raise ValueError("it lists a storage that no tensor has")
    for key in keys:
        nbytes = int.from_bytes(reader.read(at, 8), "little") * itemsizes[key]
        at += 8 + nbytes
        if at > reader.size:
            raise reader.cut_short(at)
        storages[key] = StorageBytes(range(at - nbytes, at))
    return _Parsed(root, builder, reader, storages)
