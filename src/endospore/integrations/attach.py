"""Attaching to stock trainers as a script imports them. This module imports none of them, nor torch."""

from __future__ import annotations

import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from endospore.events.log import TRAINER_FOLDER

STANDBY_VARIABLE = "ENDOSPORE_STANDBY"
"""Set by `--standby`: spares run the script up to the trainer's `train` or `fit`."""

#: By a library's module: the function of ours to call once that has been imported.
_ATTACHMENTS = {
    "transformers.training_args": "endospore.integrations.hf.process_group:attach",
    "transformers.trainer": "endospore.integrations.hf.attachment:attach",
    "lightning.pytorch": "endospore.integrations.lightning.attachment:attach_lightning",
    "pytorch_lightning": "endospore.integrations.lightning.attachment:attach_pytorch_lightning",
}


def install() -> None:
    """Attach to each trainer that this process has imported, or imports from now on."""
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in _ATTACHMENTS if name in sys.modules]:
        pkgutil.resolve_name(_ATTACHMENTS[name])()


def export_checkpoint(folder: str) -> None:
    """If a trainer's job has left a checkpoint in `folder`, make it one of that trainer's own."""
    if Path(folder).name == TRAINER_FOLDER and any(Path(folder).glob("step-*")):
        from endospore.integrations import trainer_export

        trainer_export.export_or_warn(Path(folder))


class _Finder(importlib.abc.MetaPathFinder):
    """An import hook that calls our attach function right after a trainer's module has been executed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ATTACHMENTS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                pkgutil.resolve_name(_ATTACHMENTS[name])()

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec
