"""From a path or a URL to the storage that holds it."""

from __future__ import annotations

import os
import re

from endospore.errors import UsageError
from endospore.storage.local import LocalLocation
from endospore.storage.location import Location, PathLike


def locate(path: PathLike) -> Location:
    """The location that a path or an object-store URL names."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"expected a path or a URL, got {type(path).__name__} {path!r:.80}")
    if re.match(r"(s3a?|gs|az|abfss?):/[^/]", text):
        raise UsageError(f"{text!r} looks like a URL that pathlib has shortened. Pass URLs as str.")
    if re.match(r"[A-Za-z][A-Za-z0-9+]+://", text):
        from endospore.storage.object_store import ObjectLocation  # slow to import

        return ObjectLocation.from_url(text)
    return LocalLocation(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for a file named "~x")
