"""One real backend among some ranks, which connects in the background and can be cut off."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from endospore.pytorch.comm import nccl
from endospore.pytorch.comm.spec import GroupSpec

_CONNECT_TIMEOUT = timedelta(seconds=60)
_CALL_TIMEOUT_S = 1.0
_UNUSED_TAG = (1 << 31) - 1


class Connection:
    """Connects one backend on a thread, so that a cut frees all who wait for the handshake.

    Args:
        open_store: Gives a new client of the job's store, in which `prefix` is this connection's alone.
        timeout: For the peers to arrive, which takes a replacement longer than the group's own may allow.
        device: NCCL's GPU, or None for gloo.

    Attributes:
        is_awaited: A caller is waiting for the handshake.
        peers_arrived: Every member has come to the handshake.
    """

    def __init__(
        self,
        open_store: Callable[[], dist.Store],
        prefix: str,
        spec: GroupSpec,
        timeout: timedelta,
        device: torch.device | None,
    ) -> None:
        self.device, self.is_awaited, self.peers_arrived = device, False, False
        self.backend: Any = None
        self._spec, self._timeout = spec, timeout
        self._group: dist.ProcessGroup | None = None
        self._error: str | None = None
        self._cut = False
        self._settled = threading.Event()
        self._publishing, self._in_use = threading.Lock(), threading.Lock()
        self._connector = threading.Thread(
            target=self._connect, args=(open_store, prefix), name="endospore-connect", daemon=True
        )
        self._connector.start()

    def await_handshake(self) -> None:
        """Return once it is connected, or never will be."""
        self._settled.wait(self._timeout.total_seconds())

    def issue(self, operation: Callable[[dist.ProcessGroup], dist.Work]) -> dist.Work:
        """Start an operation on the real group, once connected. Raises `ConnectionError` if it is cut."""
        if not self._settled.is_set():
            self.is_awaited = True
            self.await_handshake()
            self.is_awaited = False
        with self._in_use:
            if self._group is None or self._cut:
                raise ConnectionError(f"the group is not connected: {self._error or 'a peer is missing'}")
            try:
                return operation(self._group)
            except RuntimeError as error:
                traceback.clear_frames(error.__traceback__)  # They hold the group; see `destroy`.
                raise

    def set_timeout(self, timeout: timedelta) -> None:
        with self._publishing:
            self._spec = replace(self._spec, timeout=timeout)
            if self.backend is not None:
                self.backend._set_default_timeout(timeout)

    def shut_down(self) -> None:
        """Let NCCL finish what is queued and free its memory. `abort` can interrupt this."""
        self.await_handshake()
        if self.device and (backend := self.backend) is not None and not self._cut:
            with contextlib.suppress(RuntimeError):
                backend.shutdown()

    def cut(self) -> bool:
        """Take no more operations, and end gloo's. Returns whether NCCL's are left, for `abort` to end."""
        with self._publishing:
            self._cut = True
        self._settled.set()
        if not self.device and self.backend is not None and self._spec.size > 1:
            # gloo has no abort. When a receive times out, though, it closes all of the group's sockets.
            with contextlib.suppress(RuntimeError):
                nothing = [torch.empty(1, device="cpu")]
                self.backend.recv_anysource(nothing, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        return bool(self.device) and self.backend is not None

    def abort(self) -> None:
        """Abort NCCL's operations, once a call in progress has ended or is seen to wait for a peer."""
        if self._in_use.acquire(timeout=_CALL_TIMEOUT_S):
            self._in_use.release()
        with contextlib.suppress(RuntimeError):
            self.backend.abort()

    def destroy(self) -> None:
        """Drop the last reference to a group that was cut. Its destructor can block until the timeout."""
        self._connector.join(_CONNECT_TIMEOUT.total_seconds())
        with self._in_use:
            parts = self._group, self.backend
            self._group = self.backend = None
        del parts

    def _connect(self, open_store: Callable[[], dist.Store], prefix: str) -> None:
        try:
            store, spec = dist.PrefixStore(prefix, job_store := open_store()), self._spec
            self._await_members(store)
            group, kinds = dist.ProcessGroup(store, spec.rank, spec.size), dist.ProcessGroup.BackendType
            if self.device:
                kind, backend = kinds.NCCL, nccl.connect(store, job_store, spec, self.device)
            else:
                kind, backend = kinds.GLOO, _connect_gloo(store, spec)
                group._register_backend(torch.device("cpu"), kind, backend)
            group._set_default_backend(kind)
            group._register_backend(torch.device("cuda"), kind, backend)
            with self._publishing:
                backend._set_default_timeout(self._spec.timeout)
                if not self._cut:
                    self._group, self.backend = group, backend
            if self.device and self.backend is None:
                backend.abort()
        except Exception as error:
            self._error = str(error)
        self._settled.set()

    def _await_members(self, store: dist.Store) -> None:
        """Enter the handshake only when every member is about to."""
        store.add("arrived", 1)
        deadline, pause_s = time.monotonic() + self._timeout.total_seconds(), 0.0005
        while store.add("arrived", 0) < self._spec.size:
            if self._settled.wait(pause_s) or time.monotonic() > deadline:
                raise ConnectionError("a peer did not join")
            pause_s = min(0.02, pause_s * 1.3)
        self.peers_arrived = True


def _connect_gloo(store: dist.Store, spec: GroupSpec) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if spec.size > 1:
        backend = gloo(store, spec.rank, spec.size, _CONNECT_TIMEOUT)
    else:  # A lone rank has no reason to listen beyond loopback.
        options = gloo._Options()
        options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 2
        backend = gloo(store, 0, 1, options)
    spec.identify(backend.options)
    return backend
