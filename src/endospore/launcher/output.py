"""Workers' output, a whole line at a time and marked by rank, and the launcher's own remarks."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
from typing import BinaryIO

from endospore.events.wording import printable
from endospore.launcher.console import Console
from endospore.launcher.launch_config import STDOUT, OutputConfig

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE_BYTES = 1 << 16
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_CRASH_REPORT = b"Fatal Python error"  # How faulthandler's begins.
_CRASH_REPORT_BYTES = 1 << 18


class Stream:
    """The reading end of one worker's output or errors. `outlet` is None if it is kept off the console."""

    def __init__(
        self, descriptor: int, rank: int, local_rank: int, which: int, config: OutputConfig, console: Console
    ) -> None:
        self.descriptor, self._console = descriptor, console
        os.set_blocking(descriptor, False)
        self._mark, self._rest = f"[rank {rank}] ".encode(), b""
        hidden = config.to_file_only.get(local_rank, 0) & which
        shown = not hidden and (config.shown_ranks is None or local_rank in config.shown_ranks)
        self.outlet = (console.output if which == STDOUT else console.errors) if shown else None
        self._hidden_tail = bytearray()
        self._file: BinaryIO | None = None
        if config.log_dir and (hidden or config.to_file.get(local_rank, 0) & which):
            name = f"rank-{rank}.{'stdout' if which == STDOUT else 'stderr'}.log"
            self._file = (config.log_dir / name).open("ab", buffering=0)

    def pump(self) -> bool:
        """Pass on what has arrived. Returns False at the end of the stream."""
        try:
            data = os.read(self.descriptor, 1 << 20)
        except BlockingIOError:
            return True
        if self._file:
            with contextlib.suppress(OSError):
                self._file.write(data)
        if self.outlet is None:
            self._hidden_tail += data
            del self._hidden_tail[:-_CRASH_REPORT_BYTES]
        text = self._rest + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._rest = _LINE.findall(text[:end]), text[end:]
        self._show(lines)
        if len(self._rest) > _LONGEST_LINE_BYTES:
            self._flush()
        return bool(data)

    def close(self) -> None:
        self.pump()
        self._flush()
        os.close(self.descriptor)
        if self._file:
            self._file.close()

    def show_crash_report(self) -> None:
        """Show faulthandler's traceback, if it came on a stream that is kept off the console."""
        if (start := self._hidden_tail.rfind(_CRASH_REPORT)) >= 0:
            self.outlet = self._console.errors
            self._show(_LINE.findall(self._hidden_tail[start:]))

    def _flush(self) -> None:
        self._show([self._rest + b"\n"] if self._rest else [])
        self._rest = b""

    def _show(self, lines: list[bytes]) -> None:
        if self.outlet and lines:
            self.outlet.write(b"".join(self._mark + line for line in lines))


def remark(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"[endospore] {printable(text)}", file=sys.stderr, flush=True)


def is_crash(status: int | None) -> bool:
    """Whether a process with this exit status died of a fault in its own native code."""
    return -(status or 0) in _CRASH_SIGNALS


def describe_end(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"crashed with {name}" if is_crash(status) else f"killed by {name}"
