"""Shipping a model: export, in `docs/export.md`, and weight obfuscation, in `docs/obfuscation.md`.

Each name is imported when it is first used, so obfuscating a file loads no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endospore.deploy.exporting import convert, export, load
    from endospore.deploy.obfuscating import obfuscate
    from endospore.deploy.splitting import export_split
    from endospore.deploy.unscrambling import attach_secret, load_obfuscated

__all__ = ["attach_secret", "convert", "export", "export_split", "load", "load_obfuscated", "obfuscate"]

_HOMES = {
    **dict.fromkeys(("convert", "export", "load"), "exporting"),
    **dict.fromkeys(("attach_secret", "load_obfuscated"), "unscrambling"),
    "export_split": "splitting",
    "obfuscate": "obfuscating",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
