"""Which line of the user's code is behind a call."""

from __future__ import annotations

import functools
import re
import sys
from types import CodeType, FrameType

_LIBRARY = re.compile(
    r"-packages/torch/|/(typing_extensions|contextlib|runpy)\.py$|^<frozen "
    r"|(-packages|/src)/endospore/(?!demo/)"
)


@functools.lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    """Whether a source file is PyTorch's or ours. Only its name is used, as it may be on another host."""
    return _LIBRARY.search(filename) is not None


def library_calls() -> tuple[str, list[CodeType]]:
    """The innermost `file:line` that is not PyTorch's or ours, and the functions called from there."""
    frame: FrameType | None = sys._getframe(1)
    calls = []
    while frame and is_library((code := frame.f_code).co_filename):
        calls.append(code)
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "", calls
