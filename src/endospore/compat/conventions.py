"""What the `compat` functions share: MindSpore's error types, format names and cipher arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from endospore.errors import CheckpointError, EndosporeError, UsageError
from endospore.formats.mindspore import ckpt, dialect, encryption
from endospore.formats.mindspore.detect import CIPHERS
from endospore.formats.options import Options

_FORMATS = {"ckpt": ckpt.FORMAT, "safetensors": dialect.FORMAT}


def also_raised_as(error: EndosporeError, kind: type[Exception]) -> EndosporeError:
    """A copy of one of our errors that is also an instance of `kind`, the type that MindSpore raises."""
    if isinstance(error, kind):
        return error
    ours = type(error)
    both: EndosporeError = type(ours.__name__, (ours, kind), {"__module__": ours.__module__})(*error.args)
    vars(both).update(vars(error))
    return both.with_traceback(error.__traceback__)


@contextlib.contextmanager
def value_errors() -> Iterator[None]:
    """Make each `CheckpointError` from the block a `ValueError` too, which is what MindSpore raises."""
    try:
        yield
    except CheckpointError as error:
        raise also_raised_as(error, ValueError) from error.__cause__


def format_named(name: str) -> str:
    if name not in _FORMATS:
        raise UsageError(f"the format must be 'ckpt' or 'safetensors', not {name!r}")
    return _FORMATS[name]


def cipher_options(key: bytes | None, mode: str, *, verify: bool) -> Options:
    """The `Options` for MindSpore's key and mode. The default mode, AES-GCM, reads any cipher."""
    if mode not in CIPHERS:
        raise UsageError(f"the cipher must be one of {', '.join(CIPHERS)}, not {mode!r}")
    return Options(
        key=key, cipher=mode if key is not None and mode != encryption.GCM else None, verify=verify
    )


def workers(processes: int) -> int | None:
    """The threads for MindSpore's count of processes. Its default of 1 gives None: one for each core."""
    return None if processes == 1 else processes
