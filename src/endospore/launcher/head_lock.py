"""The lock in a run's folder that its head holds, and the record beside it of where that head is."""

from __future__ import annotations

import contextlib
import time

import msgspec
from msgspec.structs import replace

from endospore.errors import CheckpointError, LockedError
from endospore.launcher.launcher_messages import Join
from endospore.launcher.membership import Membership
from endospore.launcher.output import remark
from endospore.recovery.runtime.run_folder import take_first_lock
from endospore.storage.locate import locate
from endospore.storage.location import Lock

FOLDER_NAME = ".endospore.head"
_FIRST_WAIT_S = 5.0


class HeadRecord(msgspec.Struct, frozen=True):
    """Who leads a run, and which nodes have its ranks.

    Attributes:
        term: How many heads the run had before this one.
        head: Its node's name.
        endpoint: Where launchers reach it.
        version: Of the placement.
    """

    term: int
    head: str
    endpoint: tuple[str, int]
    version: int
    placed: list[Join]


class HeadLock:
    """The head's lock, which shows that it lives, and the records, which decide who leads.

    They are numbered files, and each can be created only once. So of two launchers that have read the same
    record only one writes the next, and a head that was passed over finds that out before it acts.
    Storage that fails raises `CheckpointError`.
    """

    def __init__(self, folder: str, run: str) -> None:
        self.home, self._run = locate(folder) / FOLDER_NAME, run
        self._lock: Lock | None = None
        self._number = 0  # Of the last record that this launcher has read or written.
        self._own: HeadRecord | None = None  # The last that it has written, unless it has given up the lead.
        self._confirmed = 0.0

    def begin(self, head: str, endpoint: tuple[str, int], membership: Membership) -> None:
        """Lock a new run's folder. Raises `LockedError` if another run there has a living head."""
        take_first_lock(self.acquire, self.home, wait_s=_FIRST_WAIT_S)
        with contextlib.ExitStack() as stack:
            stack.callback(self.release)
            self._delete_records()
            self.write(_updated(HeadRecord(0, head, endpoint, 0, []), membership))
            stack.pop_all()

    def confirm(self, membership: Membership, *, unless_within_s: float = 0.0) -> bool:
        """Bring the record up to date. If that fails, say why, and return False from then on."""
        if self._own and time.monotonic() >= self._confirmed + unless_within_s:
            try:
                if (record := _updated(self._own, membership)) == self._own:
                    self.check()
                else:
                    self.write(record)
                self._confirmed = time.monotonic()
            except CheckpointError as error:
                remark(f"this launcher gives up the lead: {error}")
                self._own = None
        return self._own is not None

    def acquire(self, *, wait_s: float = 0.0) -> None:
        self._lock = self.home.lock(wait_s=wait_s)

    def read(self) -> HeadRecord | None:
        """The newest record, or None if the run has ended."""
        names = [name for name in self.home.list() if name.startswith(f"{self._run}-")]
        self._number = len(names) and int(names[-1].partition("-")[2])
        for name in reversed(names):
            with contextlib.suppress(msgspec.DecodeError):  # Its writer was killed, or is still at it.
                return msgspec.json.decode((self.home / name).read_bytes(), type=HeadRecord)
        return None

    def check(self) -> None:
        """Raise `LockedError` if another launcher has written since this one last read or wrote."""
        is_gone = self._number and not (self.home / self._name(self._number)).kind()
        if is_gone or (self.home / self._name(self._number + 1)).kind():
            raise self._passed_over()

    def write(self, record: HeadRecord) -> None:
        """Add the next record. Raises `LockedError` if another launcher has written it first."""
        self.check()
        if not (self.home / self._name(self._number + 1)).create_once(msgspec.json.encode(record)):
            raise self._passed_over()
        self._number, self._own = self._number + 1, record

    def release(self, *, run_has_ended: bool = False) -> None:
        if self._lock is None:
            return
        with contextlib.suppress(CheckpointError):
            if run_has_ended:
                self.check()
                self._delete_records()
        self._lock.release()
        self._lock = None
        self.home.tidy()

    def _delete_records(self) -> None:
        for name in self.home.list():
            if not name.startswith("."):
                (self.home / name).delete()

    def _name(self, number: int) -> str:
        return f"{self._run}-{number:08d}"

    def _passed_over(self) -> LockedError:
        return LockedError("another launcher leads this run now", path=self.home.parent)


def _updated(record: HeadRecord, membership: Membership) -> HeadRecord:
    placed = [replace(join, survivors=None) for join in membership.placed]
    return replace(record, version=membership.placement.version, placed=placed)
