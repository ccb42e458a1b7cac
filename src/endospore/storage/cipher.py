"""Seekable, chunked AES-GCM over any reader or writer. `docs/format.md` gives the bytes."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zlib_ng.zlib_ng import crc32

from endospore.errors import CorruptCheckpointError, UnknownFormatError, UsageError, WrongKeyError
from endospore.storage.location import Buffer, FileReader, FileWriter, Location, byte_view

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MAGIC = b"\x89ENDOSPORE-AEAD\n"
CHUNK_BYTES = 64 << 10

_VERSION = 1
_TAG_BYTES = 16
_SEALED_BYTES = CHUNK_BYTES + _TAG_BYTES
_PREAMBLE = struct.Struct("<16sI32s")  # magic, version, salt
_HEADER_BYTES = _PREAMBLE.size + _TAG_BYTES + 4
_FLUSH_CHUNKS = 64
_MORE, _LAST, _KEY_CHECK = range(3)


def check_key(key: object) -> None:
    if not isinstance(key, bytes) or len(key) not in (16, 24, 32):
        got = f"{len(key)} bytes" if isinstance(key, bytes) else type(key).__name__
        raise UsageError(f"key must be 16, 24 or 32 bytes, such as os.urandom(32); got {got}")


def is_encrypted(head: bytes | bytearray) -> bool:
    """Whether a file begins as ours do. Half of the magic is enough, so that damage is reported as such."""
    return head[:8] == MAGIC[:8] or head[8:16] == MAGIC[8:]


def open_file(location: Location, key: bytes | None) -> FileReader:
    """Open a file for reading, decrypted with `key`; see `decrypted`."""
    return decrypted(location.open(), key)


def decrypted(reader: FileReader, key: bytes | None) -> FileReader:
    """A reader of a file's plaintext. Raises `WrongKeyError` unless the key, or its absence, suits the file.

    `reader` is closed with the result, or on an error.
    """
    path = reader.origin
    try:
        head = reader.read(0, min(len(MAGIC), reader.size))
        encrypted = is_encrypted(head)
        if encrypted and key is None:
            raise WrongKeyError("this checkpoint is encrypted. Pass its key.", path=path)
        if key is None:
            return reader
        if not encrypted and b'{"' not in (head[:2], head[8:10]):  # how a manifest or a header begins
            raise CorruptCheckpointError("a key was given, but this is not an encrypted file", path=path)
        if not encrypted:
            raise WrongKeyError("a key was given, but this checkpoint is not encrypted", path=path)
        return _DecryptingReader(reader, key)
    except BaseException:
        reader.close()
        raise


def create_file(location: Location, key: bytes | None) -> FileWriter:
    """Begin a file, encrypted if a key is given."""
    return location.create() if key is None else _EncryptingWriter(location, key)


def _file_cipher(key: bytes, salt: bytes) -> AESGCM:
    """A cipher with a key for this file alone, so chunks cannot move between files and nonces can count."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return AESGCM(HKDF(SHA256(), 32, salt, b"endospore file key").derive(key))


def _nonce(index: int, role: int) -> bytes:
    return struct.pack("<QI", index, role)


class _EncryptingWriter(FileWriter):
    def __init__(self, location: Location, key: bytes) -> None:
        salt = os.urandom(32)
        self._cipher = _file_cipher(key, salt)
        header = _PREAMBLE.pack(MAGIC, _VERSION, salt)
        header += self._cipher.encrypt(_nonce(0, _KEY_CHECK), b"", header)
        self._sealed = [memoryview(header + struct.pack("<I", crc32(header)))]
        self._partial = bytearray()
        self._index = 0
        self._inner = location.create()

    def reserve(self, nbytes: int) -> None:
        self._inner.reserve(_HEADER_BYTES + nbytes + (nbytes // CHUNK_BYTES + 1) * _TAG_BYTES)

    def write(self, buffers: Sequence[Buffer]) -> None:
        for data in map(byte_view, buffers):
            if self._partial:
                taken = CHUNK_BYTES - len(self._partial)
                self._partial += data[:taken]
                data = data[taken:]
                if len(self._partial) == CHUNK_BYTES:
                    self._seal(self._partial, _MORE)
                    self._partial.clear()
            while len(data) >= CHUNK_BYTES:
                self._seal(data[:CHUNK_BYTES], _MORE)
                data = data[CHUNK_BYTES:]
            self._partial += data

    def _seal(self, chunk: memoryview | bytearray, role: int) -> None:
        self._sealed.append(memoryview(self._cipher.encrypt(_nonce(self._index, role), chunk, None)))
        self._index += 1
        if role == _LAST or len(self._sealed) >= _FLUSH_CHUNKS:
            self._inner.write(self._sealed)
            self._sealed = []

    def commit(self) -> None:
        self._seal(self._partial, _LAST)
        self._inner.commit()

    def abort(self) -> None:
        self._inner.abort()


class _DecryptingReader(FileReader):
    def __init__(self, inner: FileReader, key: bytes) -> None:
        self.origin = inner.origin
        self.request_bytes = inner.request_bytes
        self._inner = inner
        header = bytes(inner.read(0, _HEADER_BYTES))
        # The CRC is what tells a damaged header from a wrong key.
        if struct.pack("<I", crc32(header[:-4])) != header[-4:]:
            raise CorruptCheckpointError("the encryption header is damaged", path=self.origin)
        _, version, salt = _PREAMBLE.unpack_from(header)
        if version != _VERSION:
            raise UnknownFormatError(
                f"encryption version {version} needs a newer endospore", path=self.origin
            )
        self._cipher = _file_cipher(key, salt)
        if self._open(_nonce(0, _KEY_CHECK), header[_PREAMBLE.size : -4], header[: _PREAMBLE.size]) is None:
            raise WrongKeyError("the key is not the one this checkpoint was saved with", path=self.origin)
        self._last, tail = divmod(inner.size - _HEADER_BYTES, _SEALED_BYTES)
        if tail < _TAG_BYTES:
            raise CorruptCheckpointError("the file is cut short: its last chunk is gone", path=self.origin)
        self.size = self._last * CHUNK_BYTES + tail - _TAG_BYTES
        self._chunks(self._last, self._last)  # vouches for the size

    @property
    def threads(self) -> int:
        return self._inner.threads

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        end = offset + sum(buffer.nbytes for buffer in buffers)
        if end > self.size:
            raise self.cut_short(end)
        chunks: list[bytes] = []
        first = 0
        for out in map(byte_view, buffers):
            while out:
                index, skip = divmod(offset, CHUNK_BYTES)
                if index >= first + len(chunks):
                    first = index
                    chunks = self._chunks(first, min((end - 1) // CHUNK_BYTES, first + 2 * _FLUSH_CHUNKS))
                data = memoryview(chunks[index - first])[skip : skip + len(out)]
                out[: len(data)] = data
                out, offset = out[len(data) :], offset + len(data)

    def _chunks(self, first: int, last: int) -> list[bytes]:
        start = _HEADER_BYTES + first * _SEALED_BYTES
        nbytes = min((last + 1 - first) * _SEALED_BYTES, self._inner.size - start)
        sealed = memoryview(self._inner.read(start, nbytes))
        chunks = []
        for index in range(first, last + 1):
            chunk = self._open(_nonce(index, _LAST if index == self._last else _MORE), sealed[:_SEALED_BYTES])
            if chunk is None:
                message = f"encrypted chunk {index} is damaged, cut short or out of place"
                raise CorruptCheckpointError(message, path=self.origin)
            chunks.append(chunk)
            sealed = sealed[_SEALED_BYTES:]
        return chunks

    def _open(self, nonce: bytes, sealed: bytes | memoryview, context: bytes | None = None) -> bytes | None:
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(nonce, sealed, context)
        except InvalidTag:
            return None

    def close(self) -> None:
        self._inner.close()
