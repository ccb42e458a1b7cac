"""The results of the hardware tests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Status = Literal["healthy", "could-not-run", "faulty"]

_BY_SEVERITY: tuple[Status, ...] = ("healthy", "could-not-run", "faulty")


@dataclass(frozen=True, kw_only=True)
class Check:
    """One test of one part. A "skipped" one does not apply to this host, and counts for nothing."""

    name: str
    target: str
    status: Status | Literal["skipped"]
    detail: str

    def __str__(self) -> str:
        return f"{self.name} on {self.target}: {self.detail}"


@dataclass(frozen=True)
class Health:
    checks: tuple[Check, ...]

    @property
    def status(self) -> Status:
        """The worst of the checks. If none applied, nothing could run."""
        found = {check.status for check in self.checks}
        return next((status for status in reversed(_BY_SEVERITY) if status in found), "could-not-run")

    @property
    def code(self) -> int:
        """MindSpore's status code: 0 for healthy, 1 for could not run, 2 for faulty."""
        return _BY_SEVERITY.index(self.status)

    def __str__(self) -> str:
        blamed = [c for c in self.checks if c.status == self.status] or self.checks
        if self.status == "healthy":
            return f"healthy, by {len(blamed)} check{'s' * (len(blamed) > 1)}"
        more = f"; and {len(blamed) - 3} more" * (len(blamed) > 3)
        return f"{self.status.replace('-', ' ')}: {'; '.join(map(str, blamed[:3]))}{more}"


class Faulty(Exception):
    """Raised by a check that has found a hardware fault. The message is the evidence."""


def run_check(name: str, target: str, test: Callable[[], str]) -> Check:
    """A test returns what it measured, or raises `Faulty`. Any other error means that it could not run."""
    try:
        return Check(name=name, target=target, status="healthy", detail=test())
    except Faulty as fault:
        return Check(name=name, target=target, status="faulty", detail=str(fault))
    except (OSError, RuntimeError, MemoryError) as error:
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
        return Check(name=name, target=target, status="could-not-run", detail=detail)
