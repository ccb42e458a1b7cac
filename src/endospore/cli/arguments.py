"""What the checkpoint commands take: keys, sizes, choices of names, and new names."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from endospore.checkpoint.selection import matcher
from endospore.errors import UsageError
from endospore.formats.untrusted import read_json
from endospore.storage.locate import locate
from endospore.tensors.tree import prefixes

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
Repeated = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]
Json = Annotated[Switch, Parameter(help="Print JSON.")]
KeyFile = Annotated[Path | None, Parameter(help="A file with the key: its bytes, or hexadecimal digits.")]
KeyEnv = Annotated[str | None, Parameter(help="The name of an environment variable with the key.")]
Strategy = Annotated[str | None, Parameter(help="A MindSpore strategy, if none lies beside the ranks.")]
Select = Annotated[Repeated, Parameter(help="Take only these names, prefixes or patterns. May be repeated.")]
Exclude = Annotated[Repeated, Parameter(help="Leave out these names, prefixes or patterns. May be repeated.")]

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def read_key(file: Path | None, variable: str | None) -> bytes | None:
    """The key from a file or an environment variable, if any. Other users could read an argument."""
    if file is not None and variable is not None:
        raise UsageError("give a key by file or by environment variable, not both")
    if file is not None:
        try:
            with file.open("rb") as opened:
                data = opened.read(1024)
        except OSError as error:
            raise UsageError(f"cannot read the key file {str(file)!r}: {error.strerror}") from error
    elif variable is None:
        return None
    elif variable in os.environ:
        data = os.fsencode(os.environ[variable])
    else:  # not repeated, in case it is the key itself
        raise UsageError("the environment variable named for the key is not set")
    text = data.removeprefix(b"\xef\xbb\xbf").strip()
    if re.fullmatch(rb"(?:[0-9a-fA-F]{16}){2,4}", text):
        return bytes.fromhex(text.decode())
    if key := next((key for key in (data, data.removesuffix(b"\n"), text) if len(key) in (16, 24, 32)), None):
        return key
    raise UsageError(
        f"a key is 16, 24 or 32 bytes, or twice as many hexadecimal digits; got {len(data)} bytes"
    )


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmg]i?|)b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def chooser(select: Sequence[str], exclude: Sequence[str]) -> Callable[[str], bool] | None:
    if not select and not exclude:
        return None
    wanted, unwanted = matcher(select or ""), matcher(exclude)
    return lambda name: wanted(name) and not unwanted(name)


def pair(flag: str, text: str) -> tuple[str, str]:
    old, equals, new = text.rpartition("=")
    if not equals:
        raise UsageError(f"{flag} takes OLD=NEW, not {text!r}")
    return old, new


class NameMap:
    """Renames from a JSON file and `--rename`. `note` each name, then `warn_of_unused` entries."""

    def __init__(self, file: str | None, pairs: Sequence[str]) -> None:
        table = read_json(locate(file), dict[str, str], "name map") if file else {}
        table |= dict(pair("--rename", text) for text in pairs)
        self.table = {old.strip().removesuffix("."): new.strip() for old, new in table.items()}
        self._unused = dict.fromkeys(self.table)

    def note(self, name: str) -> str:
        for prefix in prefixes(name):
            self._unused.pop(prefix, None)
        return name

    def warn_of_unused(self) -> None:
        if names := list(self._unused):
            more = f" and {len(names) - 5} more" * (len(names) > 5)
            warnings.warn(
                f"there was nothing to rename for {', '.join(map(repr, names[:5]))}{more}", stacklevel=1
            )


def substitution(text: str) -> Callable[[str], str]:
    pattern, replacement = pair("--rename-pattern", text)
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise UsageError(f"--rename-pattern {text!r} is not REGEX=REPLACEMENT: {error}") from error
    return lambda name: compiled.sub(replacement, name)
