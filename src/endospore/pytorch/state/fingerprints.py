"""Checksums of live tensors, cheap enough to take at every step.

Version counters miss writes through aliases, which are counted apart. They also miss those of batch norm's
kernels, fused optimizers and CUDA graphs, so a fingerprint reads content too: a sample of each tensor, or in
an audit all of it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from zlib_ng.zlib_ng import crc32

from endospore.pytorch import devices
from endospore.pytorch.state.aliases import ALIASES, Region
from endospore.pytorch.state.dtensor import is_dtensor, local_tensor
from endospore.pytorch.state.readback import Later, Readback
from endospore.pytorch.state.tensors import as_array

Groups = Mapping[str, Sequence[torch.Tensor]]

_SAMPLE_BYTES, _SAMPLES = 128, 3
_ALWAYS_WHOLE_BYTES = 1 << 20  # Of all tensors together.
_CHUNK_BYTES = 64 << 20
_LANES = 256
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_PLAIN, _DENSE = {torch.Tensor, nn.Parameter}, {torch.strided}
_layout = attrgetter("layout")
_address, _nbytes = torch.Tensor.data_ptr, torch.Tensor.nbytes.__get__  # type: ignore[attr-defined]


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold this rank's part of any tensor's values."""
    if is_dtensor(tensor):
        return plain_parts(local_tensor(tensor))
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
        return [part for name in names for part in plain_parts(getattr(tensor, name))]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout is not torch.strided:
        return [tensor.values()]
    return [] if nn.parameter.is_lazy(tensor) or tensor.is_meta else [tensor]


def checksum(tensor: torch.Tensor) -> int:
    """Return the CRC-32 of every byte of this rank's part of a tensor."""
    value = 0
    for part in plain_parts(tensor):
        value = _View(part).checksum(value)
    return value


class _View:
    """A tensor's bytes in the order of its memory, and a few stretches of them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        tensor = tensor.int_repr() if tensor.is_quantized else tensor.detach()
        if not tensor.numel() or not tensor.untyped_storage().nbytes():
            tensor = torch.empty(0, dtype=torch.uint8)
        extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.as_strided((extent + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)
        self.device = flat.device if Readback.is_for(flat) else None
        self.whole: Any = flat if self.device else as_array(flat).data
        content = self.whole if isinstance(self.whole, memoryview) else None
        self.region = Region(flat.data_ptr(), flat.data_ptr() + len(flat), content)
        self._word = _WORDS.get(tensor.itemsize, torch.int64)
        self.samples = [self.whole]
        if (last := len(flat) - _SAMPLE_BYTES) > (_SAMPLES - 1) * _SAMPLE_BYTES:
            starts = (last * index // (_SAMPLES - 1) for index in range(_SAMPLES))
            self.samples = [self.whole[start : start + _SAMPLE_BYTES] for start in starts]

    def checksum(self, value: int) -> int:
        if isinstance(self.whole, memoryview):
            return crc32(self.whole, value)
        for chunk in self.whole.split(_CHUNK_BYTES):
            value = crc32(as_array(chunk.cpu()).data, value)
        return value

    def digest(self) -> list[torch.Tensor]:
        """For a tensor on a device, return wrapping sums of its words, and the words that are left over."""
        words = self.whole.view(self._word)
        rows = len(words) // _LANES if len(words) > 4 * _LANES else 0
        sums = [words[: rows * _LANES].view(rows, _LANES).sum(0, dtype=self._word)] if rows else []
        return [*sums, words[rows * _LANES :]]


class _Layout:
    """Views of tensors at known addresses. It must not be read once any of them has moved."""

    def __init__(
        self, groups: Groups, parts: list[Sequence[torch.Tensor]], known: Mapping[Any, _View]
    ) -> None:
        self.by_place: dict[tuple[int, int], _View] = {}
        self.views: dict[str, list[_View]] = {}
        for name, tensors in zip(groups, parts, strict=True):
            places = [(_address(tensor), _nbytes(tensor)) for tensor in tensors]
            views = [known.get(place) or _View(t) for place, t in zip(places, tensors, strict=True)]
            self.views[name] = views
            self.by_place.update(zip(places, views, strict=True))
        self.places = _places(parts)
        self.size = len(self.places[1]), sum(self.places[1])
        self.is_small = self.size[1] <= _ALWAYS_WHOLE_BYTES
        self.seed = crc32(repr([list(groups), self.places[1], list(_shard_places(groups))]).encode())
        self.samples: dict[torch.device | None, list[Any]] = {}
        for view in (view for views in self.views.values() for view in views):
            self.samples.setdefault(view.device, []).extend([view.whole] if self.is_small else view.samples)

    def sample(self, readback: Readback) -> Later[int]:
        value = crc32(b"".join(self.samples.get(None, ())), self.seed)
        rest = [readback.add(torch.cat(pieces)) for device, pieces in self.samples.items() if device]
        return lambda: _crc_of(rest, value)

    def checksums(self, readback: Readback) -> Later[dict[str, int]]:
        found = {}
        for name, views in self.views.items():
            value = 0
            for view in views:
                value = value if view.device else view.checksum(value)
            digests = (part for view in views if view.device for part in view.digest())
            found[name] = list(map(readback.add, digests)), value
        return lambda: {name: _crc_of(*parts) for name, parts in found.items()}


def _crc_of(tensors: list[Later[torch.Tensor]], value: int) -> int:
    for tensor in tensors:
        value = crc32(as_array(tensor()).data, value)
    return value


@dataclass(frozen=True)
class Fingerprint:
    """Tensors as they were at one moment. Their content is known once the readback has arrived."""

    _list: Callable[[], Groups]
    _layout: _Layout
    _versions: list[int]
    _sample: Later[int]
    _checksums: Later[dict[str, int]] | None

    @property
    def is_audit(self) -> bool:
        return self._checksums is not None

    @cached_property
    def parts(self) -> dict[str, int]:
        """After an audit, each group's checksum."""
        return self._checksums() if self._checksums else {}

    @property
    def value(self) -> int:
        """A checksum that is equal on ranks that hold the same shards with the same content."""
        return crc32(repr(self.parts).encode(), self._sample()) if self.is_audit else self._sample()

    @property
    def addresses(self) -> set[int]:
        return set(self._layout.places[0])

    @property
    def size(self) -> tuple[int, int]:
        """The number of tensors, and of their bytes."""
        return self._layout.size

    @property
    def host_bytes(self) -> int:
        """The tensors' bytes if none of them is on a device, and else 0."""
        return 0 if any(self._layout.samples) else self.size[1]

    def looks_unchanged(self, *, beside: bool = False) -> bool:
        """Compare versions, addresses and the sample. Another thread may call this `beside` a step."""
        with contextlib.ExitStack() as stack:
            for device in self._layout.samples if beside else ():
                if device and device.type == "cuda":
                    stack.enter_context(torch.cuda.device(device))
                    stack.enter_context(torch.cuda.stream(devices.side_stream(device)))
            return Readback.now(self._compare_sample)

    def is_unchanged(self, readback: Readback) -> Later[bool]:
        """As `looks_unchanged`, and after an audit by every byte."""
        if not self._is_in_place():
            return lambda: False
        layout, sample = self._layout, self._layout.sample(readback)
        checksums = layout.checksums(readback) if self.is_audit and not layout.is_small else None
        return lambda: sample() == self._sample() and (checksums is None or checksums() == self.parts)

    def _compare_sample(self, readback: Readback) -> Later[bool]:
        sample = self._layout.sample(readback) if self._is_in_place() else None
        return lambda: sample is not None and sample() == self._sample()

    def _is_in_place(self) -> bool:
        try:
            groups = self._list()
        except RuntimeError:  # A dict changed its size meanwhile.
            return False
        parts = _parts(groups)
        return _places(parts) == self._layout.places and _versions(groups, parts) == self._versions


class Fingerprinter:
    """Fingerprints the tensors that `list_tensors` names, over and over."""

    def __init__(self, list_tensors: Callable[[], Groups]) -> None:
        self._list = list_tensors
        self._layout = _Layout({}, [], {})

    def take(self, readback: Readback, *, audit: bool) -> Fingerprint:
        groups = self._list()
        parts = _parts(groups)
        if _places(parts) != self._layout.places or groups.keys() != self._layout.views.keys():
            self._layout = _Layout(groups, parts, self._layout.by_place)
            ALIASES.watch(view.region for view in self._layout.by_place.values())
        layout, versions = self._layout, _versions(groups, parts)
        checksums = layout.checksums(readback) if audit else None
        return Fingerprint(self._list, layout, versions, layout.sample(readback), checksums)


def _parts(groups: Groups) -> list[Sequence[torch.Tensor]]:
    return [
        tensors
        if _PLAIN.issuperset(map(type, tensors)) and _DENSE.issuperset(map(_layout, tensors))
        else [part for tensor in tensors for part in plain_parts(tensor)]
        for tensors in groups.values()
    ]


def _places(parts: list[Sequence[torch.Tensor]]) -> tuple[list[int], list[int]]:
    tensors = [tensor for group in parts for tensor in group]
    return list(map(_address, tensors)), list(map(_nbytes, tensors))


def _versions(groups: Groups, parts: list[Sequence[torch.Tensor]]) -> list[int]:
    """The count of in-place changes of each tensor and of its parts, and that of writes through aliases."""
    tensors = [tensor for group in groups.values() for tensor in group]
    for group, plain in zip(groups.values(), parts, strict=True):
        tensors += () if plain is group else plain
    try:
        versions = [tensor._version for tensor in tensors]
    except RuntimeError:  # Inference tensors keep none.
        versions = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
    return [*versions, ALIASES.writes()]


def _shard_places(groups: Groups) -> Iterator[list[int]]:
    """Where in its mesh each DTensor's shard lies. Shards of equal content are still no replicas."""
    for tensor in (tensor for tensors in groups.values() for tensor in tensors):
        if is_dtensor(tensor) and (place := tensor.device_mesh.get_coordinate()) is not None:
            yield [at for at, how in zip(place, tensor.placements, strict=True) if not how.is_replicate()]
