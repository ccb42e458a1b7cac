"""The account of memory. What a block is for often shows only later, so the peak is itemized at the end."""

from __future__ import annotations

from dataclasses import dataclass

from endospore.diagnostics.dryrun.dryrun_report import MEMORY_KINDS


@dataclass(slots=True)
class _Allocation:
    kind: str
    nbytes: int = 0


class MemoryTracker:
    def __init__(self) -> None:
        self.peak = self._held = self._entries_at_peak = 0
        self._blocks: dict[int, _Allocation] = {}
        self._entries: list[tuple[_Allocation, int]] = []

    def resize(self, storage: int, nbytes: int, kind: str) -> None:
        """`kind` is that of a storage that is new. With -1 bytes it is gone."""
        block = (
            self._blocks.pop(storage) if nbytes < 0 else self._blocks.setdefault(storage, _Allocation(kind))
        )
        change, block.nbytes = max(0, nbytes) - block.nbytes, nbytes
        self._entries.append((block, change))
        self._held += change
        if self._held >= self.peak:
            self.peak, self._entries_at_peak = self._held, len(self._entries)

    def label(self, storage: int, kind: str, *, unless: str = "") -> None:
        """Of two kinds, the earlier in `MEMORY_KINDS` stays: a parameter that is sent is still one."""
        if (block := self._blocks.get(storage)) and block.kind != unless:
            block.kind = min(block.kind, kind, key=MEMORY_KINDS.index)

    def restart_peak(self) -> int:
        """Returns the peak so far."""
        peak, self.peak, self._entries_at_peak = self.peak, self._held, len(self._entries)
        return peak

    def at_peak(self) -> dict[str, int]:
        held = dict.fromkeys(MEMORY_KINDS, 0)
        for block, change in self._entries[: self._entries_at_peak]:
            held[block.kind] += change
        return held
