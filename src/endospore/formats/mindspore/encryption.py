"""MindSpore's encryption: a sequence of blocks, each with its own header and IV.

A block holds up to 64 MiB, so none is kept in memory. CBC can be decrypted from any offset. So can GCM, which
is a counter mode, once one pass over the block has checked its tag.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from endospore.errors import CorruptCheckpointError, UsageError, WrongKeyError
from endospore.formats.mindspore.detect import MAGICS, cipher_of
from endospore.formats.options import Options
from endospore.formats.readers import ReaderWrapper, cut_at, head_of
from endospore.storage.location import Buffer, FileReader, byte_view

GCM = "AES-GCM"
MAX_BLOCKS = 1_000_000

_UNIT = 16  # the size of a cipher block, an IV and a tag
_LENGTHS = struct.Struct("<II16sI")  # of the body and the IV, then the IV and the ciphertext's length
_BODY_OVERHEAD = _LENGTHS.size - 4
_STEP_BYTES = 256 << 10
_CLEAR_TRAILER = b"crc_num" + bytes(10)


def _header_bytes(cipher: str) -> int:
    return 4 + _UNIT * (cipher == GCM) + _LENGTHS.size


class _Key:
    def __init__(self, cipher: str, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self.modes = modes
        algorithm = algorithms.SM4(key) if cipher == "SM4-CBC" else algorithms.AES(key)
        self.using: Callable[[Any], Any] = lambda mode: Cipher(algorithm, mode)


class BlockEncryptor:
    """A `PieceEncryptor` that turns each piece into one of MindSpore's encrypted blocks."""

    def __init__(self, cipher: str, key: bytes) -> None:
        if cipher == "SM4-CBC" and len(key) != 16:
            raise UsageError(f"SM4-CBC takes a key of 16 bytes, not {len(key)}")
        self._cipher, self._key = cipher, _Key(cipher, key)

    def size(self, nbytes: int) -> int:
        return _header_bytes(self._cipher) + nbytes + self._padding(nbytes)

    def _padding(self, nbytes: int) -> int:
        return 0 if self._cipher == GCM else _UNIT - nbytes % _UNIT

    def seal(self, buffers: Sequence[Buffer]) -> Buffer:
        nbytes, iv, modes = sum(buffer.nbytes for buffer in buffers), os.urandom(_UNIT), self._key.modes
        padding, start = self._padding(nbytes), _header_bytes(self._cipher)
        context = self._key.using(modes.GCM(iv[:12]) if self._cipher == GCM else modes.CBC(iv)).encryptor()
        block, end = np.empty(self.size(nbytes) + _UNIT, np.uint8).data, start
        for data in (*map(byte_view, buffers), bytes([padding]) * padding):
            end += context.update_into(data, block[end:])
        context.finalize()
        lengths = _LENGTHS.pack(_BODY_OVERHEAD + end - start, _UNIT, iv, end - start)
        block[:start] = MAGICS[self._cipher] + (context.tag if self._cipher == GCM else b"") + lengths
        return block[:end]


class _EncryptedBlock(NamedTuple):
    ciphertext: range
    iv: bytes
    tag: bytes


def decrypted(reader: FileReader, options: Options, *, expect: Callable[[bytes], bool]) -> FileReader:
    """A reader of a file's plaintext. Raises `WrongKeyError` unless the key, or its absence, suits the file.

    The format has no key check, so a key counts as wrong if `expect` rejects the start of the plaintext.
    """
    cipher, key = cipher_of(head_of(reader)), options.key
    if cipher is None:
        if key is not None:
            raise WrongKeyError("a key was given, but this file is not encrypted", path=reader.origin)
        return reader
    if key is None:
        raise WrongKeyError(f"this file is encrypted with {cipher}. Pass its key.", path=reader.origin)
    if options.cipher not in (None, cipher):
        raise WrongKeyError(f"this file is encrypted with {cipher}, not {options.cipher}", path=reader.origin)
    if cipher == "SM4-CBC" and len(key) != 16:
        raise WrongKeyError(f"the key is wrong: {cipher} takes 16 bytes, not {len(key)}", path=reader.origin)
    return DecryptedReader(reader, cipher, _Key(cipher, key), expect)


class DecryptedReader(ReaderWrapper):
    """Reads the plaintext of an encrypted file. Under GCM, a block's tag is checked at its first read."""

    def __init__(self, inner: FileReader, cipher: str, key: _Key, expect: Callable[[bytes], bool]) -> None:
        super().__init__(inner)
        self.cipher, self._key = cipher, key
        self._blocks = self._walk()
        paddings = [self._padding(block) for block in self._blocks]
        lengths = [len(b.ciphertext) - (pad or 0) for b, pad in zip(self._blocks, paddings, strict=True)]
        self._starts = list(accumulate(lengths, initial=0))
        self.size = self._starts[-1]
        self._unauthenticated: dict[int, threading.Lock] = {}
        if not expect(head_of(self)):
            message = f"the key is wrong, or the file's first bytes are damaged: {cipher} gives no checkpoint"
            raise WrongKeyError(message, path=self.origin)
        if None in paddings:
            raise self._damaged(paddings.index(None))
        if cipher == GCM:
            self._unauthenticated = {index: threading.Lock() for index in range(len(self._blocks))}

    def _walk(self) -> list[_EncryptedBlock]:
        blocks: list[_EncryptedBlock] = []
        at, size, step = 0, self.inner.size, _header_bytes(self.cipher)
        while at < size:
            # Asked for a cipher and a CRC at once, MindSpore adds an unencrypted trailer that holds nothing.
            if size - at == len(_CLEAR_TRAILER) and self.inner.read(at, size - at) == _CLEAR_TRAILER:
                break
            if len(blocks) == MAX_BLOCKS:
                raise CorruptCheckpointError(f"it has over {MAX_BLOCKS} encrypted blocks", path=self.origin)
            header = bytes(self.inner.read(at, step))
            body, iv_length, iv, length = _LENGTHS.unpack(header[-_LENGTHS.size :])
            framed = (cipher_of(header), body, iv_length) == (self.cipher, length + _BODY_OVERHEAD, _UNIT)
            if not framed or (self.cipher != GCM and (length % _UNIT or not length)):
                raise self._damaged(len(blocks))
            at += step + length
            if at > size:
                raise self.cut_short(at)
            blocks.append(_EncryptedBlock(range(at - length, at), iv, header[4 : -_LENGTHS.size]))
        return blocks

    def _padding(self, block: _EncryptedBlock) -> int | None:
        """How many bytes at the end of a block are not data; None if they make no sense."""
        if self.cipher == GCM:
            return 0
        last = bytearray(_UNIT)
        self._decrypt(block, len(block.ciphertext) - _UNIT, memoryview(last))
        return last[-1] if 1 <= last[-1] <= _UNIT and last.endswith(last[-1:] * last[-1]) else None

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        for index, skip, out in cut_at(self._starts, offset, buffers):
            if lock := self._unauthenticated.get(index):
                with lock:
                    if index in self._unauthenticated:
                        self._authenticate(index)
            self._decrypt(self._blocks[index], skip, out)

    def _authenticate(self, index: int) -> None:
        from cryptography.exceptions import InvalidTag

        block = self._blocks[index]
        context = self._key.using(self._key.modes.GCM(block.iv[:12], block.tag)).decryptor()
        self._run(context, block.ciphertext, 0, memoryview(b""))
        try:
            context.finalize()
        except InvalidTag:
            raise self._damaged(index) from None
        del self._unauthenticated[index]

    def _decrypt(self, block: _EncryptedBlock, skip: int, out: memoryview) -> None:
        units, lead = divmod(skip, _UNIT)
        start, nbytes = block.ciphertext.start + units * _UNIT, lead + len(out)
        if self.cipher == GCM:  # whose counter stands at 2 for the first unit
            mode: Any = self._key.modes.CTR(block.iv[:12] + (2 + units).to_bytes(4))
        else:
            mode = self._key.modes.CBC(bytes(self.inner.read(start - _UNIT, _UNIT)) if units else block.iv)
            nbytes += -nbytes % _UNIT
        self._run(self._key.using(mode).decryptor(), range(start, start + nbytes), lead, out)

    def _run(self, context: Any, ciphertext: range, lead: int, out: memoryview) -> None:
        """Pass ciphertext through a cipher, and fill `out` with what follows the first `lead` bytes."""
        step = min(len(ciphertext), max(_STEP_BYTES, self.request_bytes))
        sealed, plain = np.empty(step, np.uint8).data, np.empty(step + _UNIT, np.uint8).data
        for at in ciphertext[:: step or 1]:
            self.inner.read_into(at, [piece := sealed[: ciphertext.stop - at]])
            wanted = plain[lead : context.update_into(piece, plain)][: len(out)]
            if wanted:
                out[: len(wanted)] = wanted
            out, lead = out[len(wanted) :], 0

    def _damaged(self, index: int) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"encrypted block {index} is damaged", path=self.origin)
