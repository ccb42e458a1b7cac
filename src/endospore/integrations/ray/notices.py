"""How a launcher tells the actor that started it what it has learned: lines of JSON on a pipe."""

from __future__ import annotations

import contextlib
import os

import msgspec

PIPE_VARIABLE = "ENDOSPORE_NOTICE_PIPE"


class Notice(msgspec.Struct, frozen=True):
    endpoint: str | None = None
    folder: str | None = None


class Notices:
    """The launcher's end. With no actor, it does nothing."""

    def __init__(self) -> None:
        self._pipe = os.environ.pop(PIPE_VARIABLE, None)

    def lead_at(self, host: str, port: int) -> None:
        self._send(Notice(endpoint=as_endpoint(host, port)))

    def know_folder(self, folder: str) -> None:
        self._send(Notice(folder=folder))

    def _send(self, notice: Notice) -> None:
        if self._pipe:
            with contextlib.suppress(OSError):
                os.write(int(self._pipe), msgspec.json.encode(notice) + b"\n")


def as_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
