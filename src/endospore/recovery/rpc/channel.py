"""Authenticated MessagePack over a stream socket. Nothing is pickled."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

MAX_MESSAGE_BYTES = 1 << 20
ACCEPT_RETRY_S = 0.1  # After `accept` has failed, as it does at once while no descriptor is free.
_NONCE_BYTES = _MAC_BYTES = 16
_HEADER, _COUNT = struct.Struct(f"<I{_MAC_BYTES}s"), struct.Struct("<Q")  # A body's length and code.
_BODY_START = _HEADER.size

T = TypeVar("T")
_decoder_for = cache(msgspec.msgpack.Decoder)  # Thousands of channels share one.


class StrangerError(ConnectionError):
    """The peer does not hold the token, or speaks another protocol."""


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def accept_until_closed(listener: socket.socket, on_connection: Callable[[socket.socket], object]) -> None:
    """Pass on each connection. One that there is no thread for, or that fails at once, is dropped."""
    while listener.fileno() >= 0:
        try:
            connection = listener.accept()[0]
            with contextlib.ExitStack() as stack:
                on_connection(stack.enter_context(connection))
                stack.pop_all()
        except (OSError, RuntimeError):
            time.sleep(ACCEPT_RETRY_S)


class Channel(Generic[T]):
    """One end of a connection whose messages only holders of the job's token can make.

    Each end opens with a random nonce. A message's code, a keyed BLAKE2b, covers the receiver's nonce, the
    direction and a count, so that one cannot be replayed, reflected or reordered. Messages are not encrypted.
    """

    def __init__(self, connection: socket.socket, token: bytes, incoming: Any, *, serving: bool) -> None:
        self.socket = connection
        self._token, self._serving = token, serving
        self._decoder: msgspec.msgpack.Decoder[T] = _decoder_for(incoming)
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._incoming = _keyed_hash(token, self._nonce, from_server=not serving)
        self._outgoing: hashlib.blake2b | None = None  # Known from the peer's nonce.
        self._buffer = bytearray()
        self._sent = self._received = 0
        self._send_lock = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self._nonce)

    @classmethod
    def dial(cls, address: tuple[str, int], token: bytes, incoming: Any, *, timeout_s: float) -> Channel[Any]:
        """Connect and `greet`. `timeout_s` stays as the limit of each later read and write."""
        channel: Channel[Any] = cls(
            socket.create_connection(address, timeout_s), token, incoming, serving=False
        )
        channel.greet()
        return channel

    def greet(self) -> None:
        """Wait for the peer's nonce, without which nothing can be sent to it."""
        while self._outgoing is None:
            self._read()

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        with self._send_lock:
            if self._outgoing is None:
                raise ConnectionError("the peer has not sent its nonce")
            hasher = self._outgoing.copy()
            hasher.update(_COUNT.pack(self._sent) + body)
            self._sent += 1
            self.socket.sendall(_HEADER.pack(len(body), hasher.digest()) + body)

    def receive(self) -> list[T]:
        """Read from the socket once, and return the messages that are now whole.

        Raises `ConnectionError` at the end of the stream, and for what no rightful peer would send.
        """
        self._read()
        messages = []
        while self._buffer and (message := self._next_message()) is not None:
            messages.append(message)
        return messages

    def take(self) -> T:
        """Wait for one message, and leave what follows it alone."""
        while (message := self._next_message()) is None:
            self._read()
        return message

    def send_bulk(self, chunks: Iterable[bytes]) -> None:
        """Send bytes as they are. The message before them should give their length and checksum."""
        for chunk in chunks:
            self.socket.sendall(chunk)

    def take_bulk(self, nbytes: int) -> Iterator[bytes]:
        while nbytes > 0:
            chunk = bytes(self._buffer[:nbytes]) or self._recv(min(nbytes, MAX_MESSAGE_BYTES))
            del self._buffer[: len(chunk)]
            nbytes -= len(chunk)
            yield chunk

    def _recv(self, nbytes: int) -> bytes:
        if not (data := self.socket.recv(nbytes)):
            raise ConnectionError("the connection was closed")
        return data

    def _read(self) -> None:
        self._buffer += self._recv(1 << 16)
        if self._outgoing is None and len(self._buffer) >= _NONCE_BYTES:
            nonce = bytes(self._buffer[:_NONCE_BYTES])
            self._outgoing = _keyed_hash(self._token, nonce, from_server=self._serving)
            del self._buffer[:_NONCE_BYTES]

    def _next_message(self) -> T | None:
        buffer = self._buffer
        if len(buffer) < _BODY_START:
            return None
        length, code = _HEADER.unpack_from(buffer)
        if length > MAX_MESSAGE_BYTES:
            raise StrangerError(f"a message of {length} bytes is past the limit of {MAX_MESSAGE_BYTES}")
        if len(buffer) < (end := _BODY_START + length):
            return None
        body, hasher = buffer[_BODY_START:end], self._incoming.copy()
        hasher.update(_COUNT.pack(self._received) + body)
        if not hmac.compare_digest(code, hasher.digest()):
            raise StrangerError("a message was not made with this job's token")
        self._received += 1
        del buffer[:end]
        try:
            return self._decoder.decode(body)
        except ValueError as error:
            raise StrangerError(f"a message is malformed: {error}") from error


def _keyed_hash(token: bytes, nonce: bytes, *, from_server: bool) -> hashlib.blake2b:
    key = hashlib.blake2b(token).digest()
    return hashlib.blake2b(nonce + bytes([from_server]), key=key, digest_size=_MAC_BYTES)
