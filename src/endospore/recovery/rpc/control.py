"""The socket in a run's folder through which its owner watches and steers it."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from endospore.errors import EndosporeError
from endospore.recovery.protocol.messages import Command

SOCKET_NAME = "control.sock"
Request = Command | Literal["status"]
Status = dict[str, Any]

_TIMEOUT_S = 10.0
_SERVE_TIMEOUT_S = 0.5


class ControlSocket:
    """Listens in `folder`, for the owner only. Pass each connection to `serve`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / SOCKET_NAME
        self._path.unlink(missing_ok=True)  # Whoever holds the folder's lock owns the name.
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            with _short_name(folder) as name:
                self.socket.bind(name)
            self._path.chmod(0o600)  # Nobody can connect before `listen`.
            self.socket.listen()
        except OSError:
            self.socket.close()
            raise
        self._inode = self._path.stat().st_ino

    def serve(self, answer: Callable[[Request], Status], client: socket.socket) -> None:
        """Answer one request. One that is malformed, slow or from another user is dropped."""
        with contextlib.suppress(OSError, ValueError), client:
            client.settimeout(_SERVE_TIMEOUT_S)
            if _is_owner(client):
                request = msgspec.json.decode(client.recv(64), type=Request)
                client.sendall(msgspec.json.encode(answer(request)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                self._path.unlink()
        self.socket.close()


def request(folder: Path, what: Request) -> Status | None:
    """Ask the job that runs in a folder on this host. Returns its status, or None if there is no such job."""
    try:
        with socket.socket(socket.AF_UNIX) as client, _short_name(folder) as name:
            client.settimeout(_TIMEOUT_S)
            client.connect(name)
            client.sendall(msgspec.json.encode(what))
            with client.makefile("rb") as reply:
                return msgspec.json.decode(reply.read(), type=Status)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        return None
    except (OSError, ValueError) as error:
        raise EndosporeError(
            f"the job in {folder} did not answer ({error}). Only its owner can reach it."
        ) from error


@contextlib.contextmanager
def _short_name(folder: Path) -> Iterator[str]:
    """A socket's path has about 100 bytes at most, so on Linux go through a descriptor of the folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        alias = Path(f"/proc/self/fd/{descriptor}")
        yield str((alias if alias.exists() else folder) / SOCKET_NAME)
    finally:
        os.close(descriptor)


def _is_owner(client: socket.socket) -> bool:
    if not hasattr(socket, "SO_PEERCRED"):
        return True  # The file's mode is then the only guard.
    _, user, _ = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user in (0, os.getuid())
