"""Connecting to a Ray cluster, or starting a local one."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest import mock

import ray

from endospore.errors import EndosporeError, UsageError

_LOCAL_STORE_BYTES = 100 << 20  # Only lines of output pass through it. Ray would take 30% of the memory.


@contextlib.contextmanager
def connected(address: str | None, working_dir: Path | None) -> Iterator[bool]:
    """Yields whether the cluster is a local one, made for the purpose. Leaves the process as it found it."""
    if ray.is_initialized():
        if address or working_dir:
            raise UsageError(
                "this process is connected to Ray already, so give `address` and `working_dir` to ray.init."
            )
        yield False
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    options: dict[str, object] = {
        "logging_level": logging.ERROR,
        "runtime_env": {"working_dir": str(working_dir)} if working_dir else None,
    }
    with contextlib.ExitStack() as stack:
        try:
            if address == "local":
                stack.enter_context(kept_to_this_machine())
                options |= {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES}
            elif "RAY_NUM_REDIS_GET_RETRIES" not in os.environ:  # Each try takes 40 s, and Ray makes 20.
                stack.enter_context(mock.patch("ray._private.ray_constants.NUM_REDIS_GET_RETRIES", 1))
            stack.callback(ray.shutdown)
            with _sigterm_kept(shield=address == "local"):
                ray.init(address, **options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise EndosporeError(f"cannot use Ray at {address!r}: {error}") from error
        yield address == "local"


def node_resources() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@contextlib.contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """A Ray that starts in here listens on loopback, and has no dashboard and no usage statistics.

    With both turned off, Ray still starts the dashboard's server, and that asks the clouds' metadata
    services where it is. No option prevents this, so the server is left out.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextlib.contextmanager
def _sigterm_kept(*, shield: bool) -> Iterator[None]:
    """Undo Ray's handler. To `shield` a local Ray keeps a signal to the whole group from ending it early."""
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1) * shield)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
