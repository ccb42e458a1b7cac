"""Fake tensors that pass for real ones: ordinary CPU tensors whose pages are never touched.

An operator on them is not run. PyTorch's `FakeTensorMode` works out the shapes of its results, and those are
allocated, which costs address space and no memory. Being plain tensors, they go wherever a `FakeTensor`
cannot: through DDP's reducer, `Module.to` and the `foreach` optimizers. Small tensors are really computed,
so that samplers, device meshes and step counters work.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import weakref
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from endospore.pytorch.comm import collectives
from endospore.pytorch.comm.collectives import Issued

_aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_MOST_REALS = 1 << 12  # The elements of a result that is still computed.
_MOST_INTEGERS = 1 << 25
_MADE_OF_OTHERS = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")
_UNMARKED_VIEWS = (
    _aten._unsafe_view,
    _aten.unsafe_split,
    _aten.unsafe_split_with_sizes,
    _aten.set_,
    _aten.is_pinned,
)
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Values(IntEnum):
    """Whether a storage holds real values, placeholders, or none at all because its pages are untouched."""

    REAL = 0
    GUESSED = 1  # They stand in for values that depend on the model or on other ranks.
    ABSENT = 2


class TensorObserver(Protocol):
    def resized(self, storage: int, nbytes: int) -> None:
        """A storage was made, has changed its size, or with -1, is gone."""

    def ran(self, operator: Any, args: Any, kwargs: Any, result: Any, inputs: Sequence[Tensor]) -> None: ...
    def issued(self, issued: Issued) -> None: ...
    def read(self) -> None:
        """Called when the script reads values that the dry run has made up."""


class _Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> _Shape:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def allocate(self) -> Tensor:
        try:
            return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=self.device)
        except RuntimeError:
            count = 1 + sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))
            storage = _unreserved(count * self.dtype.itemsize)
            return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.size, self.stride)


def _unreserved(nbytes: int) -> torch.UntypedStorage:
    """A storage of unreserved address space, which Linux grants even beyond the host's memory."""
    if not nbytes:
        return torch.UntypedStorage(0)
    space = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    return torch.frombuffer(space, dtype=torch.uint8).untyped_storage()


class _OutputSpec(NamedTuple):
    """An operator's results. Each is a `_Shape`, the index of an input that is returned, or `[value]`."""

    results: list[Any]
    structure: Any
    reshaped: dict[int, tuple[int, ...]]
    small: bool


def storage_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


class UnbackedTensorMode(TorchDispatchMode):
    """Runs operators on small tensors, and for large ones only allocates results without touching them."""

    def __init__(self, observer: TensorObserver) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer
        self._fake = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
        self._output_specs: dict[object, _OutputSpec | None] = {}
        self._values: dict[int, Values] = {}
        self._sizes: dict[int, int] = {}
        self._references: dict[int, object] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resize_and_tell(
            storage: torch.UntypedStorage, nbytes: int
        ) -> Any:  # As FSDP2 frees its parameters.
            try:
                resize(storage, nbytes)
            except RuntimeError:
                storage._swap_data_ptr_(_unreserved(nbytes))  # type: ignore[attr-defined]
            self._track(storage)
            return storage

        filled = torch._C._get_deterministic_fill_uninitialized_memory()
        torch._C._set_deterministic_fill_uninitialized_memory(False)
        try:
            with mock.patch.object(torch.UntypedStorage, "resize_", resize_and_tell), self:
                yield
        finally:
            torch._C._set_deterministic_fill_uninitialized_memory(filled)
            self._references.clear()

    def values(self, tensor: Tensor) -> Values:
        known = self._values.get(storage_of(tensor), Values.REAL)
        return max(known, Values.GUESSED) if tensor.requires_grad else known

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor works out its layouts on `FakeTensor`s, which are none of our business.
        if fake_tensor.FakeTensor in types or torch._C._get_dispatch_mode(
            torch._C._TorchDispatchModeKey.FAKE
        ):
            return operator(*args, **kwargs)
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # It comes back as operators on plain tensors.
        if _is_made_of_others(operator):
            return self._take_apart(operator, args, kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.layout is not torch.strided for tensor in inputs):
            return operator(*args, **kwargs)
        for tensor in inputs:
            self._track(tensor.untyped_storage())
        if _is_view(operator):
            result = operator(*args, **kwargs)
        else:
            result = self._run(operator, args, kwargs, inputs, self._output_spec(operator, leaves, structure))
        for tensor in _tensors(result):
            self._track(tensor.untyped_storage())
        self._observer.ran(operator, args, kwargs, result, inputs)
        return result

    def _take_apart(self, operator: Any, args: Any, kwargs: Any) -> Any:
        issued = operator in collectives.OPERATORS and collectives.from_operator(operator, args, kwargs)
        with self:
            result = operator.redispatch(_ON_CPU, *args, **kwargs)
        if issued:
            self._observer.issued(issued)
            self._mark(issued.outputs, Values.GUESSED)
            # The work of the fake backend has no result, which DDP needs.
            future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
            future.set_result(issued.outputs)
            internals: Any = torch._C._distributed_c10d
            work = internals._create_work_from_future(future).boxed()
            return (result[0], work) if isinstance(result, tuple) else None if result is None else work
        return result

    def _run(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], spec: _OutputSpec | None
    ) -> Any:
        values = max(map(self.values, inputs), default=Values.REAL)
        written = _written(operator, args, kwargs)
        if spec is None:  # The result, or its shape, depends on the values.
            if values:
                self._observer.read()
            stand_ins = pytree.tree_map_only(Tensor, self.stand_in, (args, kwargs))
            result = operator(*stand_ins[0], **stand_ins[1])
            self._mark(_tensors(result), min(values, Values.GUESSED))
            return result
        if spec.small and values < Values.ABSENT and all(map(_is_small, written)):
            try:
                result = operator(*args, **kwargs)
            except (RuntimeError, IndexError):
                if not values:
                    raise
            else:
                for tensor in (made := [*written, *_tensors(result)]):
                    if "empty" in operator._opname:
                        tensor.zero_()
                    elif values and tensor.is_floating_point():  # Or a script would take a guess for a fault.
                        tensor.nan_to_num_(1.0, 1.0, -1.0)
                self._mark(made, values)
                return result
        for index, size in spec.reshaped.items():
            inputs[index].resize_(size)
        for tensor in written:
            whole = tensor.untyped_storage().nbytes() <= _MOST_REALS * tensor.element_size()
            self._mark([tensor], Values.GUESSED if whole else Values.ABSENT)
        results = [
            self._make(operator, one)
            if isinstance(one, _Shape)
            else inputs[one]
            if isinstance(one, int)
            else one[0]
            for one in spec.results
        ]
        return pytree.tree_unflatten(results, spec.structure)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The tensor, or if it has no values, ones."""
        if self.values(tensor) < Values.ABSENT:
            return tensor
        return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)

    def _make(self, operator: Any, shape: _Shape) -> Tensor:
        """Allocate a result. A small one holds 1, which is safe to divide by, or False for `any`."""
        tensor = shape.allocate()
        if tensor.numel() <= _MOST_REALS:
            tensor.fill_(operator.overloadpacket is not _aten.any)
        self._mark([tensor], Values.GUESSED if tensor.numel() <= _MOST_REALS else Values.ABSENT)
        return tensor

    def _output_spec(self, operator: Any, leaves: list[Any], structure: Any) -> _OutputSpec | None:
        described = [_Shape.of(leaf) if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves]
        key = operator, structure, torch.get_default_dtype(), *described
        if key not in self._output_specs:
            with self._fake:
                fakes = [one.allocate() if isinstance(one, _Shape) else one[1] for one in described]
                args, kwargs = pytree.tree_unflatten(fakes, structure)
                try:
                    with _quiet():
                        result = operator(*args, **kwargs)
                except (*_NEEDS_VALUES, fake_tensor.UnsupportedOperatorException):
                    self._output_specs[key] = None
                else:
                    self._output_specs[key] = _describe(result, fakes, described)
        return self._output_specs[key]

    def _mark(self, tensors: Sequence[Tensor], values: Values) -> None:
        for tensor in tensors if values else ():
            self._track(storage := tensor.untyped_storage())
            if id(storage) in self._sizes:
                self._values[id(storage)] = max(values, self._values.get(id(storage), values))

    def _track(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if self._sizes.get(key) != storage.nbytes() and storage.device.type != "meta":
            if key not in self._sizes:
                self._references[key] = weakref.ref(storage, functools.partial(self._forget, key))
            self._sizes[key] = storage.nbytes()
            self._observer.resized(key, storage.nbytes())

    def _forget(self, key: int, _: object) -> None:
        self._values.pop(key, None)
        del self._sizes[key], self._references[key]
        self._observer.resized(key, -1)


def _describe(result: Any, fakes: list[Any], before: list[Any]) -> _OutputSpec:
    inputs = [(fake, shape) for fake, shape in zip(fakes, before, strict=True) if isinstance(fake, Tensor)]
    places = {id(fake): index for index, (fake, _) in enumerate(inputs)}
    leaves, structure = pytree.tree_flatten(result)
    return _OutputSpec(
        [places.get(id(leaf), _Shape.of(leaf)) if isinstance(leaf, Tensor) else [leaf] for leaf in leaves],
        structure,
        {index: tuple(fake.shape) for index, (fake, shape) in enumerate(inputs) if fake.shape != shape.size},
        all(map(_is_small, _tensors(result))),
    )


def _quiet() -> contextlib.AbstractContextManager[object]:
    """Silence `FakeTensorMode`'s logger, which would print a second traceback for each shape error."""
    return mock.patch.object(fake_tensor.log, "disabled", True)


def _is_small(tensor: Tensor) -> bool:
    is_data = tensor.dtype in (torch.int64, torch.int32, torch.uint8)
    return tensor.numel() <= (_MOST_INTEGERS if is_data else _MOST_REALS)


def _tensors(tree: Any) -> list[Tensor]:
    leaves = [tree] if isinstance(tree, Tensor) else pytree.tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout is torch.strided]


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not operator._schema.is_mutable:
        return []
    return [
        tensor
        for index, argument in enumerate(operator._schema.arguments)
        if argument.is_write
        for tensor in _tensors(args[index] if index < len(args) else kwargs.get(argument.name))
    ]


@functools.cache
def _is_view(operator: Any) -> bool:
    return bool(
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or operator.overloadpacket in _UNMARKED_VIEWS
    )


@functools.cache
def _is_made_of_others(operator: Any) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace in _MADE_OF_OTHERS or (has("CompositeImplicitAutograd") and not has("CPU"))
