"""torch's store, through which the workers' collectives meet. It lives in the launcher, so rank 0 may die."""

from __future__ import annotations

import socket
from collections.abc import Mapping

from endospore.checkpoint.keyvalue import set_in_parts
from endospore.launcher.launch_config import EVERYWHERE, LOOPBACK
from endospore.launcher.preloading import import_and_freeze

KEPT_PREFIX = "endospore-kept/"
"""Begins the keys that outlast a restart of every worker."""


class Store:
    def __init__(self, listener: socket.socket) -> None:
        import_and_freeze("torch")  # Only now, so that the fork server imports it meanwhile.
        from torch.distributed import TCPStore

        host, self.port = listener.getsockname()[:2]
        self._store = TCPStore(
            LOOPBACK if host == EVERYWHERE else host,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def close(self) -> None:
        del self._store

    def update(self, keys: Mapping[str, bytes]) -> None:
        for key, value in keys.items():
            set_in_parts(self._store, key, value)
        self._store.num_keys()  # Setting does not wait for the store to have it.

    def has_group(self) -> bool:
        """Whether a script has made a process group of its own."""
        return any("default_pg" in key for key in self._store.list_keys())

    def forget_generations(self, *, before: int) -> None:
        """Delete the addresses that ended generations left behind."""
        for key in self._store.list_keys():
            parts = key.strip("/").split("/")
            if parts[0] == "endospore" and parts[2] in ("generation", "saves") and int(parts[3]) < before:
                self._store.delete_key(key)

    def clear(self) -> None:
        for key in self._store.list_keys():
            if not key.lstrip("/").startswith(KEPT_PREFIX):
                self._store.delete_key(key)
