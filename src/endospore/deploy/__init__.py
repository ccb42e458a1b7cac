"""Shipping a model: export, in `docs/export.md`, and weight obfuscation, in `docs/obfuscation.md`.

Each name is imported when it is first used, so obfuscating a file loads no torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from endospore.exports import lazy_exports

if TYPE_CHECKING:
    from endospore.deploy.exporting import convert, export, load
    from endospore.deploy.obfuscating import obfuscate
    from endospore.deploy.splitting import export_split
    from endospore.deploy.unscrambling import attach_secret, load_obfuscated

__all__ = ["attach_secret", "convert", "export", "export_split", "load", "load_obfuscated", "obfuscate"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "exporting": ["convert", "export", "load"],
        "obfuscating": ["obfuscate"],
        "splitting": ["export_split"],
        "unscrambling": ["attach_secret", "load_obfuscated"],
    },
)
