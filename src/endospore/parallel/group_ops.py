"""Helpers over the default process group. They avoid the store, so that a replacement can replay them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from endospore.errors import EndosporeError, UsageError
from endospore.pytorch.comm.gather import all_gather_bytes
from endospore.pytorch.placing import sending_weights

T = TypeVar("T")

BUCKET_BYTES = 64 << 20

_made: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def default_device() -> torch.device:
    """The current GPU, unless there is none or the process group is gloo's."""
    if torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def once(key: Hashable, make: Callable[[], T]) -> T:
    """Make a mesh or a group the first time it is asked for, and keep it as long as the default group."""
    if not dist.is_initialized():
        raise UsageError(
            "there is no process group. Open an `endospore.Job` or call `init_process_group` first."
        )
    made = _made.setdefault(dist.group.WORLD, {})
    if key not in made:
        made[key] = make()
    found: T = made[key]
    return found


def own_groups(groups: Iterable[Iterable[int]]) -> dict[tuple[int, ...], dist.ProcessGroup | None]:
    """Create these groups, and return those that this rank is in. Every rank passes the same groups.

    The value is None for a group of all ranks or of one.
    """
    found: dict[tuple[int, ...], dist.ProcessGroup | None] = {}
    for ranks in sorted({tuple(sorted(group)) for group in groups}):
        group = once(ranks, lambda: dist.new_group(ranks)) if 1 < len(ranks) < world_size() else None  # noqa: B023
        if own_rank() in ranks:
            found[ranks] = group
    return found


def exchange(compute: Callable[[], T], kind: type[T]) -> list[T]:
    """Run `compute` on each rank and all-gather the results as JSON. If it raises on one rank, all raise."""
    if world_size() == 1:
        return [compute()]
    try:
        message = b"+" + msgspec.json.encode(compute())
    except Exception as error:
        all_gather_bytes(f"-{error}".encode(errors="replace"), default_device())
        raise
    messages = all_gather_bytes(message, default_device())
    for rank, message in enumerate(messages):
        if message[:1] != b"+":
            raise EndosporeError(f"rank {rank} failed: {message[1:].decode(errors='replace')}")
    return [msgspec.json.decode(message[1:], type=kind) for message in messages]


def together(work: Callable[[], None]) -> None:
    """Wait until every rank has done its work. If one fails, all raise."""
    exchange(work, type(None))


def buckets(items: Iterable[T], nbytes: Callable[[T], int], limit: float = BUCKET_BYTES) -> Iterator[list[T]]:
    """Split items into consecutive groups, ending each as soon as its bytes reach `limit`."""
    bucket: list[T] = []
    total = 0
    for item in items:
        bucket.append(item)
        total += nbytes(item)
        if total >= limit:
            yield bucket
            bucket, total = [], 0
    if bucket:
        yield bucket


@torch.no_grad()
def send_weights(tensors: Sequence[torch.Tensor], source: int, group: dist.ProcessGroup | None) -> None:
    """Broadcast the bits of many tensors, in few collectives."""
    widest_first = sorted(filter(torch.numel, tensors), key=lambda t: -t.element_size())  # keeps them aligned
    for bucket in buckets(widest_first, lambda tensor: tensor.nbytes):
        sizes = [tensor.nbytes for tensor in bucket]
        packed = torch.zeros(sum(sizes), dtype=torch.uint8, device=default_device())
        places = [p.view(t.dtype).view(t.shape) for p, t in zip(packed.split(sizes), bucket, strict=True)]
        for place, tensor in zip(places, bucket, strict=True) if own_rank() == source else ():
            place.copy_(tensor)
        with sending_weights():
            dist.broadcast(packed, source, group)
        for place, tensor in zip(places, bucket, strict=True) if own_rank() != source else ():
            tensor.copy_(place)
