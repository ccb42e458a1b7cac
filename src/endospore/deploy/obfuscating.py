"""`obfuscate`: write a checkpoint again, with some of its layers scrambled."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from endospore.api.converting import refuse_overwriting
from endospore.api.loading import open_selected
from endospore.api.saving import write_contents
from endospore.checkpoint.selection import Select, Selection
from endospore.deploy.choosing import LayerSelection
from endospore.deploy.scrambled import Scrambled
from endospore.deploy.secret_file import Scramble, write_secret
from endospore.errors import UsageError
from endospore.formats import catalog
from endospore.formats.huggingface.companions import companions
from endospore.formats.options import Options
from endospore.storage.local import LocalLocation
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors import tree
from endospore.tensors.meter import Progress, metered
from endospore.tensors.tensor_source import Contents, TensorInfo, plan_reads

_SAMPLE = 16
_COMPARED = 1 << 14
#: Configs, tokenizers, code and notices. Any other file of a model's folder might hold its clear weights.
_HARMLESS = re.compile(r".*\.(json|txt|model|spm|tiktoken|jinja|py|md)|LICEN[CS]E|NOTICE")


@dataclass(frozen=True)
class Obfuscation:
    """What `obfuscate` wrote. `tensors` names those that it scrambled."""

    path: str
    secret: str
    format: str
    tensors: tuple[str, ...]


def obfuscate(
    source: PathLike,
    target: PathLike,
    *,
    secret: str | os.PathLike[str],
    layers: str | Sequence[str] | None = None,
    count: int | None = None,
    scale: float = 100,
    permute: bool = True,
    target_modules: Sequence[str] | None = None,
    obf_config: Mapping[str, Any] | None = None,
    select: Select | None = None,
    key: bytes | None = None,
    strategy: PathLike | None = None,
    format: str | None = None,
    target_key: bytes | None = None,
    progress: Progress | None = None,
) -> Obfuscation:
    """Scale and permute the rows of some layers' weights, and write how to a new, owner-only file `secret`.

    This deters copying, and is not encryption. `layers` takes names or patterns, and by default those in
    repeated blocks; `count` keeps only the first so many blocks. Factors are powers of two between
    1/`scale` and `scale`. The other options are `endospore.convert`'s. On failure neither file is there.

        obfuscate("gpt2", "gpt2-shipped", secret="gpt2.secret", layers="*.mlp.*")
    """
    choice = LayerSelection(
        layers=layers,
        count=count,
        scale=scale,
        permute=permute,
        target_modules=target_modules,
        obf_config=obf_config,
    )
    origin, destination, keep = locate(source), locate(target), locate(secret)
    if not isinstance(keep, LocalLocation):
        raise UsageError(f"the secret must be a local file, whose permissions can be set; got {keep}")
    refuse_overwriting([origin, *map(locate, filter(None, [strategy]))], destination)
    for model in (destination, origin):
        if isinstance(model, LocalLocation) and keep.path.resolve().is_relative_to(model.path.resolve()):
            raise UsageError(f"the secret {keep} could be shipped along with {model}. Keep it elsewhere.")
    with open_selected(origin, Options(key=key, strategy=strategy), Selection(select)) as contents:
        options = _writing(contents, origin, destination, Options(format=format, key=target_key))
        chosen = catalog.for_writing(destination, options)
        scrambles = by_stored_name(contents, choice.scrambles(named_tensors(contents)))
        tensors = Scrambled(contents.source, scrambles)
        # Under every name, since a model may have any one of a tied tensor's.
        samples = {stored: tensors.sample(stored, _SAMPLE) for stored in scrambles}
        named = {
            name: replace(scrambles[ref.name], sample=samples[ref.name])
            for name, ref in tree.tensor_refs(contents.tree).items()
            if ref.name in scrambles
        }
        write_secret(named, keep.path)
        try:
            write_contents(replace(contents, source=metered(tensors, progress)), destination, options)
        except Exception:
            Path(keep.path).unlink()
            raise
    return Obfuscation(str(destination), str(keep), chosen.name, tuple(named))


def named_tensors(contents: Contents) -> dict[str, TensorInfo]:
    """A checkpoint's tensors under all their names."""
    return {name: contents.source.tensors[ref.name] for name, ref in tree.tensor_refs(contents.tree).items()}


def by_stored_name(contents: Contents, scrambles: Mapping[str, Scramble]) -> dict[str, Scramble]:
    """Key the scrambles by stored tensor, giving tied tensors the scramble of the first of them.

    Some formats store a tied tensor once for each name. Such copies are recognized by the last part of their
    name, their shape and their first values.
    """
    refs, source = tree.tensor_refs(contents.tree), contents.source
    kinds = {name: (name.rpartition(".")[2], source.tensors[ref.name].shape) for name, ref in refs.items()}
    wanted = {kinds[name] for name in scrambles if name in kinds}
    twins: dict[str, object] = {}
    for name, ref in refs.items():
        if kinds[name] in wanted and (info := source.tensors[ref.name]).nbytes:
            region = next(info.region.split(_COMPARED))
            start = np.empty(region.shape, info.dtype.carrier)
            source.read(plan_reads(source, ref.name, start, region))
            twins[name] = (kinds[name], hashlib.sha256(start.tobytes()).digest() if start.any() else ref.name)
    first: dict[object, Scramble] = {}
    for name in filter(scrambles.__contains__, twins):
        first.setdefault(twins[name], scrambles[name])
    return {refs[name].name: first[twin] for name, twin in twins.items() if twin in first}


def _writing(contents: Contents, origin: Location, destination: Location, options: Options) -> Options:
    """The options for the target. A Hugging Face folder stays one by default, with its config."""
    if contents.format != catalog.HUGGINGFACE.name or options.key is not None:
        return options
    implied = catalog.for_writing(destination, options)
    if implied.name == catalog.HUGGINGFACE.name or (implied is catalog.FOLDER and options.format is None):
        model = (
            companions(origin.parent, chosen=origin.name) if origin.kind() == "file" else companions(origin)
        )
        kept = {name: file for name, file in model.files.items() if _HARMLESS.fullmatch(name)}
        return replace(options, format=catalog.HUGGINGFACE.name, companions=kept, weights_names=model.weights)
    return options
