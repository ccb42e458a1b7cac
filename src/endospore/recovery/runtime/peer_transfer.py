"""Copying bulk state from a rank to its replica, in chunks that the receiver asks for.

A chunk travels through the donor's slots if the receiver is on its host, and else through the process
group. The receiver asks a few chunks ahead, so that neither side waits for the other's messages.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from endospore.errors import CheckpointError
from endospore.formats.native.codec import describe, read_description
from endospore.pytorch.comm.group import describe as describe_collective
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.comm.work import Work
from endospore.pytorch.state.restore import restore
from endospore.recovery.hostmem.slots import SLOTS, MemorySlots
from endospore.tensors.dtypes import Array
from endospore.tensors.memory import arena, snapshot_bytes
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import Contents, Read, TensorInfo, TensorSource

CHUNK_BYTES = 8 << 20
_SLOT = SLOTS - 1  # It is never sealed, so it is not copied to another node.
_ALIGNMENT = 64
_MOST_PIECES, _REQUEST_BYTES = 96, 64 << 10  # A piece of the most dimensions encodes to 600 bytes.


class _Piece(msgspec.Struct, array_like=True):
    """A `Read` of the tensor with this index, and where in the chunk it goes."""

    tensor: int
    shard: int
    start: Shape
    shape: Shape
    offset: int


class _Request(msgspec.Struct, array_like=True):
    """With no pieces, the receiver has all that it wants."""

    pieces: list[_Piece] = []
    nbytes: int = 0
    buffer: int = 0
    shared: bool = False


class _Link:
    """Messages to and from one peer. After a fault, waiting for one raises `ConnectionError`."""

    def __init__(self, comm: CommManager, peer: int) -> None:
        self._comm, self._peer = comm, peer

    def start(self, verb: str, array: Array) -> Work:
        tensor = torch.from_numpy(array.reshape(-1).view(np.uint8))
        return self._comm.start(describe_collective(verb, self._comm.world, [tensor], self._peer, 0))

    def finish(self, work: Work) -> None:
        work.wait()
        if not work.completed:
            raise ConnectionError

    def send(self, array: Array) -> None:
        self.finish(self.start("send", array))

    def receive(self, nbytes: int) -> Array:
        self.finish(self.start("recv", array := np.empty(nbytes, np.uint8)))
        return array


def send(comm: CommManager, contents: Contents, receivers: Sequence[int], own: MemorySlots) -> None:
    """Serve a captured state to each receiver in turn, until all have it or a fault strikes."""
    header = np.frombuffer(bytearray(describe(contents.tree, contents.source.tensors)), np.uint8)
    try:
        with contextlib.suppress(ConnectionError):
            for link in (_Link(comm, receiver) for receiver in receivers):
                link.send(np.array([len(header)], np.int64))
                link.send(header)
                _serve(link, contents.source, own)
    finally:
        own.release(_SLOT)


def _serve(link: _Link, source: TensorSource, own: MemorySlots) -> None:
    names, (count, size), done = sorted(source.tensors), _buffer_shape(source.tensors), np.zeros(1, np.uint8)
    buffers = None
    while True:
        data = link.receive(_REQUEST_BYTES).tobytes()
        request = msgspec.msgpack.decode(data[4 : 4 + int.from_bytes(data[:4])], type=_Request)
        if not request.pieces:
            return link.send(done)
        if buffers is None:
            memory = np.frombuffer(own.reserve(_SLOT, count * size), np.uint8) if request.shared else None
            buffers = (arena(count * size) if memory is None else memory).reshape(count, size)
        chunk, reads = buffers[request.buffer, : request.nbytes], []
        for piece in request.pieces:
            carrier = source.tensors[name := names[piece.tensor]].dtype.carrier
            reads.append(Read(name, piece.shard, piece.start, _place(chunk, piece, carrier)))
        source.read(reads)
        link.send(done if request.shared else chunk)


def receive(comm: CommManager, state: Mapping[str, Any], donor: int, slots: MemorySlots | None) -> bool:
    """Fill a state from a donor, whose `slots` are given if on this host. Returns False after a fault."""
    link = _Link(comm, donor)
    try:
        header = link.receive(int(link.receive(8).view(np.int64)[0]))
        tree, tensors = read_description(header.tobytes())
        restore(dict(state), Contents(tree, source := _DonorSource(link, tensors, slots)))
        link.finish(source.ask(_Request()))
        link.receive(1)  # The donor has not given up, so it has not released a chunk that was being read.
    except (ConnectionError, CheckpointError):
        if not comm.failed:
            raise
    return not comm.failed


class _DonorSource(TensorSource):
    """A donor as a source."""

    def __init__(self, link: _Link, tensors: Mapping[str, TensorInfo], slots: MemorySlots | None) -> None:
        self.tensors = tensors
        self._link, self._slots, (self._count, self._size) = link, slots, _buffer_shape(tensors)
        self._indices = {name: index for index, name in enumerate(sorted(tensors))}
        self._buffers = None if slots else arena(self._count * self._size).reshape(self._count, -1)
        self._turn = threading.Lock()

    def read(self, reads: Sequence[Read]) -> None:
        with self._turn:
            asked: deque[tuple[_Request, list[Array], Work, Work]] = deque()
            for index, (request, outs) in enumerate(self._chunks(reads)):
                if len(asked) == self._count:
                    self._empty(*asked.popleft())
                request.buffer, request.shared = index % self._count, self._slots is not None
                reply = self._link.start("recv", self._reply_buffer(request))
                asked.append((request, outs, self.ask(request), reply))
            while asked:
                self._empty(*asked.popleft())

    def ask(self, request: _Request) -> Work:
        data = msgspec.msgpack.encode(request)
        padded = bytearray(len(data).to_bytes(4) + data).ljust(_REQUEST_BYTES)
        return self._link.start("send", np.frombuffer(padded, np.uint8))

    def _reply_buffer(self, request: _Request) -> Array:
        if request.shared or self._buffers is None:
            return np.empty(1, np.uint8)
        return self._buffers[request.buffer, : request.nbytes]

    def _empty(self, request: _Request, outs: list[Array], sent: Work, reply: Work) -> None:
        self._link.finish(sent)
        self._link.finish(reply)
        if self._buffers is None:  # The donor's first reply says that it has reserved the memory.
            assert self._slots is not None
            window = self._slots.window(_SLOT, self._count * self._size)
            self._buffers = np.frombuffer(window, np.uint8).reshape(self._count, -1)
        for piece, out in zip(request.pieces, outs, strict=True):
            out[...] = _place(self._buffers[request.buffer], piece, out.dtype)

    def _chunks(self, reads: Sequence[Read]) -> Iterator[tuple[_Request, list[Array]]]:
        """Cut large reads and gather small ones. With each request come its pieces' destinations."""
        request, outs = _Request(), list[Array]()
        most_bytes = min(self._size, CHUNK_BYTES // 4)  # Smaller pieces leave less of a chunk unused.
        for read in reads:
            for part in Region.whole(read.out.shape).split(most_bytes // read.out.itemsize):
                nbytes = _aligned(part.size * read.out.itemsize)
                if request.nbytes + nbytes > self._size or len(outs) == _MOST_PIECES:
                    yield request, outs
                    request, outs = _Request(), []
                start = tuple(map(sum, zip(read.start, part.start, strict=True)))
                request.pieces.append(
                    _Piece(self._indices[read.name], read.shard, start, part.shape, request.nbytes)
                )
                request.nbytes += nbytes
                outs.append(read.out[part.index])
        if outs:
            yield request, outs


def _place(chunk: Array, piece: _Piece, dtype: np.dtype[Any]) -> Array:
    return np.ndarray(piece.shape, dtype, chunk, piece.offset)


def _buffer_shape(tensors: Mapping[str, TensorInfo]) -> tuple[int, int]:
    """The number of buffers, and the bytes of each. Their memory is claimed before anything is copied."""
    nbytes = max(snapshot_bytes(tensors), _ALIGNMENT)
    return (1, nbytes) if nbytes <= CHUNK_BYTES else (3, CHUNK_BYTES)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
