"""What the launcher asks of Linux: process controls that leave no orphans, and the network's interfaces."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIOCGIFADDR = 0x8915
_LAST_BREATH_S = 120.0


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, even one that left its process group."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children(parent: int) -> list[int]:
    pids = (int(entry.name) for entry in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if _state_and_parent(pid)[1] == parent]


def kill_launcher(launcher: subprocess.Popen[bytes]) -> None:
    """Kill a launcher that is still running, and wait for its fork server to be done with the folder."""
    servers = children(launcher.pid) if launcher.poll() is None else []
    launcher.kill()
    launcher.wait()
    deadline = time.monotonic() + _LAST_BREATH_S
    while any(_state_and_parent(pid)[0] != b"Z" for pid in servers) and time.monotonic() < deadline:
        time.sleep(0.01)


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def signal_main_thread(pid: int, number: int) -> None:
    """Signal a process's main thread. With musl, which lacks `tgkill`, any thread may get it."""
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
    if tgkill is None or tgkill(pid, pid, number):
        os.kill(pid, number)


def interface_of(address: str) -> str | None:
    """The network interface whose first IPv4 address this is."""
    if address.startswith("127.") or address == "::1":
        return "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    """A process that has gone reads as a zombie with no parent."""
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[:2]
        return state, int(parent)
    return b"Z", 0


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")
