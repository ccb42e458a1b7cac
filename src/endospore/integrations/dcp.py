"""A `StorageWriter` and a `StorageReader` for `torch.distributed.checkpoint`.

dcp.save(state, storage_writer=StorageWriter("run/step-400"))
dcp.load(state, storage_reader=StorageReader("run/step-400"))
"""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import time
from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint import planner as planned
from torch.distributed.checkpoint import storage
from torch.futures import Future

from endospore.api.loading import open_selected
from endospore.checkpoint.merge import require_complete
from endospore.checkpoint.shard_writer import write_shard
from endospore.errors import StorageError, UnsupportedValueError, UsageError
from endospore.formats.native.codec import encode_tree
from endospore.formats.native.folder import sweep
from endospore.formats.native.manifest import Manifest, ShardFile, TensorPlacement, shard_name, write_manifest
from endospore.formats.options import Options
from endospore.formats.torch.dcp_folder import items, nested
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.restore import restore
from endospore.pytorch.state.tensors import FROM_TORCH, as_array, as_tensor, is_in_host_memory, torch_dtype
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors import tree
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, Read, TensorInfo, TensorRef, plan_reads

__all__ = ["StorageReader", "StorageWriter"]

_LOCK_WAIT_S = 60.0


class _StorageBase:
    def __init__(self, path: PathLike | None = None, *, key: bytes | None = None) -> None:
        self._path, self._options = path, Options(key=key)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    @property
    def _location(self) -> Location:
        if self._path is None:
            raise UsageError(f"give {type(self).__name__} a path, or DCP a checkpoint_id.")
        return locate(self._path)


@dataclasses.dataclass(frozen=True)
class _Written:
    """One of DCP's items: its tree, and for each tensor in that, what it is and its key in the file."""

    file: ShardFile | None
    tree: Any
    tensors: dict[str, tuple[TensorInfo, str]]


class StorageWriter(_StorageBase, storage.StorageWriter):
    """Writes a checkpoint folder of ours: checksummed, free of pickles, and replaced atomically.

    The path may be an object store's URL, and `key` encrypts.
    """

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError("one manifest commits all ranks' shards, so use_collectives must stay on.")
        if self._location.kind() == "file":
            raise UsageError(f"{self._location} is a file, and the checkpoint would be a folder.")
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: planned.SavePlan) -> planned.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[planned.SavePlan]) -> list[planned.SavePlan]:
        return plans

    def write_data(self, plan: planned.SavePlan, planner: planned.SavePlanner) -> Future[Any]:
        infos: dict[str, TensorInfo] = {}
        parts: dict[str, list[Part]] = {}
        written = []
        for item in plan.items:
            contents, keys = capture({item.index.fqn: _value_of(item, planner)}), {}
            for name, info in contents.source.tensors.items():
                key = tree.unique(name, infos)
                infos[key], parts[key], keys[name] = info, [Part(contents.source, name)], (info, key)
            written.append((item.index, contents.tree[item.index.fqn], keys))
        file = None
        if infos:
            location = self._location / shard_name(self._rank, os.urandom(8).hex())
            file = write_shard(Assembly(infos, parts), location, self._options.key)
        return _done(
            [
                storage.WriteResult(
                    index, sum(i.nbytes for i, _ in keys.values()), _Written(file, node, keys)
                )
                for index, node, keys in written
            ]
        )

    def finish(self, metadata: described.Metadata, results: list[list[storage.WriteResult]]) -> None:
        folder = self._location
        manifest = _manifest(metadata, [result for rank in results for result in rank])
        names = {file.name for file in manifest.files}
        lock = folder.lock(wait_s=_LOCK_WAIT_S)
        try:
            if not names <= set(folder.list()):
                raise StorageError(
                    "some shards are not here. All ranks must save to shared storage.", path=folder
                )
            write_manifest(folder, manifest, self._options.key)
            sweep(folder, keep=names)
        finally:
            lock.release()
        folder.tidy()


def _value_of(item: planned.WriteItem, planner: planned.SavePlanner) -> Any:
    data = planner.resolve_data(item)
    if isinstance(data, torch.Tensor):
        return data
    try:
        return torch.load(io.BytesIO(data.getvalue()), weights_only=True)
    except pickle.UnpicklingError as error:
        if hasattr(planner, "lookup_object"):
            return planner.lookup_object(item.index)
        name = item.index.fqn
        raise UnsupportedValueError(f"{name!r} could only be stored as a pickle.", name=name) from error


def _manifest(metadata: described.Metadata, results: list[storage.WriteResult]) -> Manifest:
    files: dict[ShardFile, int] = {}
    nodes: dict[str, Any] = {}
    wholes: dict[str, TensorInfo] = {}
    shards: defaultdict[str, dict[Region, tuple[int, str]]] = defaultdict(dict)
    for result in results:
        written, entry = result.storage_data, metadata.state_dict_metadata[result.index.fqn]
        nodes[result.index.fqn] = written.tree
        for name, (info, key) in written.tensors.items():
            region, wholes[name] = info.region, info
            if isinstance(entry, described.TensorStorageMetadata):
                region = Region.at(tuple(result.index.offset or info.region.start), info.shape)
                wholes[name] = TensorInfo(info.dtype, tuple(entry.size), ())
            place = files.setdefault(written.file, len(files)), key
            if region.size or region == wholes[name].region:
                shards[name][region] = place
    tensors = {}
    for name, whole in wholes.items():
        require_complete(name, info := TensorInfo(whole.dtype, whole.shape, tuple(shards[name])))
        tensors[name] = TensorPlacement.at(info, list(shards[name].values()))
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    state = nested([(paths.get(name, (name,)), nodes[name]) for name in {**paths, **nodes} if name in nodes])
    return Manifest(
        time=time.time(), files=list(files), tensors=tensors, tree=msgspec.Raw(encode_tree(state))
    )


class StorageReader(_StorageBase, storage.StorageReader):
    """Gives DCP any checkpoint that `endospore.load` reads, verified as it is read, with no pickle run."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> described.Metadata:
        entries: dict[str, Any] = {}
        with open_selected(self._location, self._options) as contents:
            paths = {tree.name_of(path): (path, node) for path, node in items(contents.tree, ())}
            for name, (_, node) in paths.items():
                entries[name] = described.BytesStorageMetadata()
                if type(node) is TensorRef:  # As one chunk: the engine finds its way through the shards.
                    info = contents.source.tensors[node.name]
                    size, corner = torch.Size(info.shape), torch.Size(info.region.start)
                    entries[name] = described.TensorStorageMetadata(
                        described.TensorProperties(dtype=torch_dtype(info.dtype)),
                        size,
                        [described.ChunkStorageMetadata(corner, size)],
                    )
        return described.Metadata(entries, planner_data={name: path for name, (path, _) in paths.items()})

    def set_up_storage_reader(
        self, metadata: described.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Each rank reads by itself."""

    def prepare_local_plan(self, plan: planned.LoadPlan) -> planned.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[planned.LoadPlan]) -> list[planned.LoadPlan]:
        return plans

    def read_data(self, plan: planned.LoadPlan, planner: planned.LoadPlanner) -> Future[None]:
        with open_selected(self._location, self._options) as contents, torch.no_grad():
            nodes = {tree.name_of(path): node for path, node in items(contents.tree, ())}
            source, reads, filled = contents.source, list[Read](), []
            for item in plan.items:
                node = nodes[item.storage_index.fqn]
                if item.type is planned.LoadItemType.BYTE_IO:
                    planner.load_bytes(item, _as_dcp_stores(node, contents))
                    continue
                target, dtype = planner.resolve_tensor(item).detach(), source.tensors[node.name].dtype
                region = Region.at(tuple(item.storage_offsets), tuple(item.lengths))
                if is_in_host_memory(target) and FROM_TORCH.get(target.dtype) is dtype:
                    reads += plan_reads(source, node.name, as_array(target), region)
                    filled.append((item, target))
                else:
                    array = np.empty(region.shape, dtype.carrier)
                    source.read(plan_reads(source, node.name, array, region))
                    planner.commit_tensor(item, target.copy_(as_tensor(array, dtype)))
            source.read(reads)
            torch.autograd.graph.increment_version([target for _, target in filled])
            for item, target in filled:
                planner.commit_tensor(item, target)
        return _done(None)


def _as_dcp_stores(node: Any, contents: Contents) -> io.BytesIO:
    """Pickle a plain value for DCP's planner, which unpickles it. So no pickle from a file is ever run."""
    restore(holder := [None], dataclasses.replace(contents, tree=[node]))
    torch.save(holder[0], data := io.BytesIO())
    data.seek(0)
    return data


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
