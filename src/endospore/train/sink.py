"""`DataSink`: prefetches batches to the device, and runs a function on several of them in each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVar

import msgspec
import torch

from endospore.errors import UnknownFormatError, UsageError
from endospore.pytorch.data.batches import tensors_in, to_device
from endospore.pytorch.data.carried import claim
from endospore.pytorch.state import generators
from endospore.recovery.job import require_loader
from endospore.recovery.runtime.data_position import BatchSource, Cursor, Prefetch
from endospore.train.checks import require_count

T = TypeVar("T")
#: The dtype and shape of each of a batch's tensors. None stands for a length that may change.
Signature: TypeAlias = Sequence[tuple[torch.dtype, Sequence[int | None]]]

_VERSION = 1


class SignatureError(UsageError, TypeError):
    """A batch does not have the types or shapes that were declared."""


class DataSink(Generic[T]):
    """Cycles through a loader for ever. Calling it runs the function on the next `sink_size` batches.

    It is also an iterator over the batches. Its state is the position after the last one handed out.

    Args:
        prefetch: How many batches a thread keeps ready on `device`, which by default is the GPU, if any.
        input_signature: The dtype and shape of each of a batch's tensors, with None for a length that may
            change. Any other batch is a `TypeError`.
    """

    sink_size: int
    device: torch.device

    def __init__(
        self,
        function: Callable[..., T],
        loader: Iterable[Any],
        sink_size: int = 1,
        *,
        prefetch: int = 4,
        device: torch.device | str | None = None,
        input_signature: Signature | None = None,
    ) -> None:
        require_loader(loader)
        require_count("sink_size", sink_size, least=1)
        require_count("prefetch", prefetch, least=0)
        self.sink_size = sink_size
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._function, self._signature = function, input_signature
        self._feed = BatchSource(
            loader,
            Cursor(),
            accumulate=1,
            track=claim,
            prefetch=Prefetch(prefetch, self.device) if prefetch else None,
        )
        self._position = self._feed.first

    @property
    def epoch(self) -> int:
        """The epoch of the batch that was handed out last, counted from 0."""
        return Cursor.decode(self._position).epoch

    def __call__(self) -> T:
        """Run the function on `sink_size` batches and return its last result. It raises loader errors."""
        for _ in range(self.sink_size):
            batch = next(self)
            if isinstance(batch, Mapping):
                result = self._function(**batch)
            else:
                result = self._function(*batch) if isinstance(batch, tuple | list) else self._function(batch)
        return result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        taken = self._feed.take(self._position)
        if self._signature is not None:
            _require_signature(taken.batches[0], self._signature)
        self._position = taken.after
        return to_device(taken.batches[0], self.device)

    def state_dict(self) -> dict[str, Any]:
        states = generators.capture(own := self._feed.generators)
        packed = msgspec.msgpack.encode(states[len(states) - len(own) :])
        return {"version": _VERSION, "position": self._position, "generators": packed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise UnknownFormatError(f"a newer release saved this data sink (version {state['version']}).")
        self._position = state["position"]
        own = msgspec.msgpack.decode(state["generators"])
        generators.restore([*generators.capture(), *own], self._feed.generators)

    def close(self) -> None:
        """End the thread and the loader's workers. A later call starts them again."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


data_sink = DataSink


def _require_signature(batch: Any, signature: Signature) -> None:
    found = [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors_in(batch)]
    fits = len(found) == len(signature) and all(
        dtype == wanted
        and len(shape) == len(lengths)
        and all(length in (None, actual) for length, actual in zip(lengths, shape, strict=True))
        for (dtype, shape), (wanted, lengths) in zip(found, signature, strict=True)
    )
    if not fits:
        raise SignatureError(f"the batch is {found}, but input_signature is {list(signature)}.")
