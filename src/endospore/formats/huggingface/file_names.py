"""Which files of a model's folder are its weights, and which subfolders belong to it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from endospore.errors import CorruptCheckpointError
from endospore.formats.untrusted import inside, read_json
from endospore.storage.location import Location

#: The names of weights, in order of preference.
_KINDS = [
    ("model", "safetensors"),
    ("diffusion_pytorch_model", "safetensors"),
    ("adapter_model", "safetensors"),
    ("pytorch_model", "bin"),
    ("diffusion_pytorch_model", "bin"),
    ("adapter_model", "bin"),
]
_WEIGHTS = re.compile(
    r"(?P<stem>\w+)(\.(?P<variant>(?!.*-of-)[\w-]+))?\.(?P<suffix>safetensors|bin)"
    r"(?P<index>\.index(\.(?P<index_variant>[\w-]+))?\.json)?"
)
SHARD = re.compile(r"(\w+)(\.[\w-]+?)?-[0-9]{5}-of-[0-9]{5}(\.[\w-]+)?\.(safetensors|bin)")
INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.[\w-]+)?\.json")
#: The files that name a model's subfolders: a diffusers pipeline's, and sentence-transformers' two.
PIPELINE, MODULES, _ROUTER = "model_index.json", "modules.json", "router_config.json"
_TEMPLATES = "additional_chat_templates"
_MAX_FOLDERS = 256


class WeightsName(NamedTuple):
    """The parts of a weights file's name: `model.fp16.safetensors` has the stem `model` and a variant."""

    stem: str = "model"
    variant: str | None = None

    @property
    def file(self) -> str:
        return f"{self._start}.safetensors"

    @property
    def index_file(self) -> str:
        return ".".join(filter(None, (self.stem, "safetensors.index", self.variant, "json")))

    def shard(self, number: int, count: int) -> str:
        return f"{self._start}-{number:05d}-of-{count:05d}.safetensors"

    def owns(self, name: str) -> bool:
        """Whether `name` is the single file, the index or a shard of weights with this name."""
        shard = re.escape(self._start) + r"-[0-9]{5}-of-[0-9]{5}\.safetensors"
        return name in (self.file, self.index_file) or re.fullmatch(shard, name) is not None

    @property
    def _start(self) -> str:
        return f"{self.stem}.{self.variant}" if self.variant else self.stem


def weights_name(file: str) -> WeightsName | None:
    """Parse the name of a weights file or index, with `pytorch_model` as `model`. None if it is not one."""
    match = _WEIGHTS.fullmatch(file)
    if not match or (match["stem"], match["suffix"]) not in _KINDS:
        return None
    return WeightsName(match["stem"].removeprefix("pytorch_"), match["variant"] or match["index_variant"])


def entry_file(names: Sequence[str]) -> str | None:
    """Of a folder's `names`, the index or weights file to open, or None if there is no clear choice.

    A variant, such as `model.fp16.safetensors`, is chosen only if the folder has nothing else.
    """
    ranked = []
    for name in names:
        if (found := weights_name(name)) and (match := _WEIGHTS.fullmatch(name)):
            ranked.append((_KINDS.index((match["stem"], match["suffix"])), bool(match["index"]), name, found))
    plain = [entry for entry in ranked if not entry[3].variant]
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    if not plain and len(indexes) == 1:
        return indexes[0]
    if plain or len({entry[3].variant for entry in ranked}) == 1:
        return min(plain or ranked)[2]
    return None


def has_components(names: Sequence[str]) -> bool:
    return PIPELINE in names or MODULES in names


def subfolders(folder: Location) -> dict[str, Location]:
    """The folders of a model by relative path: "" for `folder` itself, and those that its configs name."""
    found, waiting = {"": folder}, [""]
    while waiting:
        prefix = waiting.pop(0)
        for relative, named_by in _named_in(found[prefix]):
            location = inside(found[prefix], relative, named_by=named_by)
            path = str(location).removeprefix(str(folder)).replace("\\", "/").strip("/")
            if path not in found and location.kind() == "folder":
                found[path] = location
                waiting.append(path)
            if len(found) > _MAX_FOLDERS:
                raise CorruptCheckpointError(f"it names more than {_MAX_FOLDERS} folders", path=named_by)
    return found


def _named_in(folder: Location) -> Iterator[tuple[str, Location]]:
    names = folder.list()
    if PIPELINE in names:
        index = read_json(file := folder / PIPELINE, dict[str, Any], "pipeline's index")
        yield from (
            (key, file) for key, value in index.items() if type(value) is list and key in names and any(value)
        )
    if MODULES in names:
        modules = read_json(file := folder / MODULES, list[dict[str, Any]], "list of modules")
        yield from (
            (m["path"], file) for m in modules if type(m.get("path")) is str and m["path"].strip("./")
        )
    if _ROUTER in names:
        routes = read_json(file := folder / _ROUTER, dict[str, Any], "router's config").get("types")
        yield from ((key, file) for key in (routes if type(routes) is dict else ()))
    if _TEMPLATES in names:
        yield _TEMPLATES, folder
