"""`LoadReport`, and the message of a `MismatchError`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from endospore.errors import MismatchError

MOST_NAMED = 50


@dataclass(frozen=True)
class LoadReport:
    """The names that did not simply match. A strict load that returns has none.

    Attributes:
        missing: In the state but not in the checkpoint; left as they were.
        unexpected: In the checkpoint but not in the state; not read.
        cast: Converted to the dtype that the state has.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    cast: tuple[str, ...] = ()


def listed(names: Sequence[str]) -> str:
    """Join names for a message, with at most `MOST_NAMED` of them spelled out."""
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(f"{name!r:.200}" for name in names[:MOST_NAMED]) + more


def mismatch_error(
    missing: Sequence[str],
    unexpected: Sequence[str],
    mismatched: Mapping[str, str],
    rename: Mapping[str, str] | None,
    *,
    path: object,
) -> MismatchError:
    lines = ["the checkpoint does not fit this state, so nothing was loaded."]
    if missing:
        lines.append(f"  Missing from the checkpoint: {listed(missing)}")
    if unexpected:
        lines.append(f"  Unexpected in the checkpoint: {listed(unexpected)}")
    lines += [f"  {name!r:.200}: {problem:.500}" for name, problem in islice(mismatched.items(), MOST_NAMED)]
    if len(mismatched) > MOST_NAMED:
        lines.append(f"  and {len(mismatched) - MOST_NAMED:,} more")
    if max(len(missing), len(unexpected), len(mismatched)) > MOST_NAMED:
        lines.append("The error's `missing`, `unexpected` and `mismatched` have every name.")
    if rename:
        lines.append(f"The names seem to differ by a prefix. Try rename={rename!r:.500}.")
    elif missing or unexpected:
        lines.append("Choose a part with select=, or load what matches with strict=False.")
    message = "\n".join(lines)
    return MismatchError(message, path=path, missing=missing, unexpected=unexpected, mismatched=[*mismatched])


def likely_rename(missing: Sequence[str], unexpected: Sequence[str]) -> dict[str, str] | None:
    """The change of prefix that would turn the most unexpected names into missing ones."""
    heads: defaultdict[str, list[str]] = defaultdict(list)
    for name in missing:
        for head, tail in _splits(name):
            heads[tail].append(head)
    votes = Counter(
        (old, new) for name in unexpected[:200] for old, tail in _splits(name) for new in heads[tail][:200]
    )
    if not votes:
        return None
    old, new = max(votes, key=lambda pair: (votes[pair], -len(pair[0])))
    return {old: new} if 2 * votes[old, new] >= min(len(missing), len(unexpected), 200) else None


def _splits(name: str) -> list[tuple[str, str]]:
    parts = name.split(".")
    return [(".".join(parts[:at]), ".".join(parts[at:])) for at in range(len(parts))]
