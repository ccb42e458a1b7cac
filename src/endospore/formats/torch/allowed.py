"""Turns a parsed pickle into a state tree. Calls on the allow-list become values, and others stay data."""

from __future__ import annotations

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from endospore.formats.torch import numpy_values
from endospore.formats.torch.pickled_modules import Modules
from endospore.formats.torch.pickles import DICT, RECONSTRUCTOR, Global, Persistent, PickleCall
from endospore.formats.torch.views import QUANTIZED, STORAGES, UNTYPED_STORAGE, StridedView
from endospore.tensors import tree
from endospore.tensors.dtypes import DTYPES, Array, DType
from endospore.tensors.tensor_source import TensorRef, is_valid_shape
from endospore.tensors.tree import ObjectNode, Symbol

_MAPPINGS: dict[str, type] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": dict,
    "argparse.Namespace": dict,
    "types.SimpleNamespace": dict,
}
_LIGHTNING_DICT = re.compile(r"(pytorch_)?lightning[\w.]*\.AttributeDict")
#: Functions that give their first argument, as far as its values go.
_WRAPPERS = {
    "torch.nn.parameter.Parameter",
    "torch.nn.parameter.Buffer",
    *(
        f"torch._utils._rebuild_{name}"
        for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
    ),
    *(f"torch.jit._pickle.build_{name}list" for name in ("int", "double", "bool", "tensor")),
    "torch.jit._pickle.restore_type_tag",
}
_FROM_NUMPY = ("torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_xla_tensor")
CONSTANT = re.compile(r"torch\.(per_(tensor|channel)_\w+|((cuda\.)?(sparse\.)?[A-Z][A-Za-z0-9]*)?Tensor)")
_STORAGE_TYPES: dict[str, tuple[DType, str | None]] = {
    UNTYPED_STORAGE: (DTYPES["uint8"], None),
    **{storage: (dtype, None) for storage, dtype in STORAGES.items()},
    **{storage: (dtype, name) for name, (storage, dtype) in QUANTIZED.items()},
}
_TENSORS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}


def _bytes(text: Any = "", encoding: Any = "latin1") -> bytes:
    """Older pickles have no bytes, and spell them as text."""
    if isinstance(text, bytes | bytearray):
        return bytes(text)
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes are spelled in an unknown way")
    return str.encode(text, "latin1")


def _device(kind: Any, index: Any = None) -> Symbol:
    return Symbol("device", kind + ("" if index is None else f":{index:d}"))


#: Values that are made from their arguments alone.
_VALUES: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "builtins.complex": complex,
    "_io.BytesIO": lambda data=b"", position=0, _=None: Symbol(
        "bytesio", "BytesIO", (_bytes(data), max(0, int(position)))
    ),
    "torch.Size": tuple,
    "torch.serialization._get_layout": lambda name: Symbol("constant", name.removeprefix("torch.")),
    "torch.device": _device,
    "torch.torch_version.TorchVersion": lambda text: "" + text,
    **{
        f"{module}.{pure}{system}Path": lambda *parts, kind=kind: str(kind(*parts))
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system, kind in (("Posix", PurePosixPath), ("Windows", PureWindowsPath))
    },
}


def _are_counts(values: Any) -> bool:
    return type(values) is tuple and all(type(value) is int and 0 <= value < 1 << 58 for value in values)


def symbol_dtype(node: Any) -> DType | None:
    name = node.name if isinstance(node, Global) else ""
    return DTYPES.get(name.removeprefix("torch.")) if name.startswith("torch.") else None


class StorageRef(NamedTuple):
    """A storage, as a pickle refers to it."""

    key: str
    dtype: DType
    elements: int
    #: The quantized type that its integers stand for.
    quantized: str | None


def storage_of(reference: Persistent) -> StorageRef:
    """Parse a pickle's reference to a storage. Raises `ValueError` if it is none, or of an unknown type."""
    match reference.id:
        case ("storage", Global(name), str(key), _, int(elements), *view) if not any(view):
            if found := _STORAGE_TYPES.get(name.replace(".cuda", "")):
                return StorageRef(key, found[0], elements, found[1])
    raise ValueError("a tensor's storage is described in an unknown way")


class TreeBuilder:
    """Turns one pickle into a tree, and collects its tensors under their names in that tree."""

    def __init__(self, pickle_bytes: int, modules: Modules | None = None) -> None:
        self.tensors: dict[str, StridedView | Array] = {}
        self._modules = modules or Modules()
        self._tied: dict[StridedView, TensorRef] = {}
        # A pickle can use one value many times over, and so describe far more than its size suggests.
        self._budget = 100_000 + 8 * pickle_bytes
        #: Foreign objects may refer to each other in circles. A reference back is left empty, and so is a
        #: repeated one once half of the budget is spent.
        self._reserve = self._budget // 2
        self._opened: set[int] = set()
        self._path: set[int] = set()
        self._in_foreign = False

    def tree(self, root: Any, name: str = "") -> Any:
        """The state tree for what `read_pickle` returned. Raises `ValueError` if that is malformed."""
        try:
            return self._build(root, name, 0)
        except (TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ValueError(f"an object has arguments that do not fit it ({error!s:.100})") from error

    def _spend(self, amount: int = 1) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise ValueError("it repeats its values so often that it is past the size limit")

    def _build(self, node: Any, name: str, depth: int) -> Any:
        self._spend()
        if type(node) in tree.SCALARS:
            return node
        if depth > tree.MAX_DEPTH:
            raise ValueError(f"it is nested more than {tree.MAX_DEPTH} deep, which is the limit")
        if not self._in_foreign or not isinstance(node, list | PickleCall):
            return self._value(node, name, depth)
        if id(node) in self._path or depth > tree.MAX_DEPTH - 8:
            return ObjectNode("foreign", {}, node.name if isinstance(node, PickleCall) else "builtins.list")
        self._path.add(id(node))
        value = self._value(node, name, depth)
        self._path.discard(id(node))
        return value

    def _value(self, node: Any, name: str, depth: int) -> Any:
        match node:
            case list() | tuple():
                return type(node)(self._build(v, tree.join(name, i), depth + 1) for i, v in enumerate(node))
            case Global():
                return _global(node.name)
            case Persistent() if node.is_class:
                return self._build(node.id[1], name, depth + 1)
            case Persistent():
                stored = storage_of(node)
                return self._view(StridedView(stored.key, stored.dtype, 0, (stored.elements,), (1,)), name)
            case PickleCall():
                return self._call(node, name, depth + 1)
        return node

    def _call(self, call: PickleCall, name: str, depth: int) -> Any:
        function = call.name
        if function in _TENSORS:
            return self._tensor(call, name, depth)
        if function in _WRAPPERS and call.args:
            return self._build(call.args[0], name, depth)
        if function in _MAPPINGS or _LIGHTNING_DICT.fullmatch(function):
            return self._mapping(call, name, depth)
        if function in _COMPOSITES:
            return _COMPOSITES[function](self, name, depth, *call.args)
        if function in _FROM_NUMPY:
            return TensorRef(self._build(call.args[0], name, depth).name)
        if function == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or a subclass
            if call.args[0] == Global("torch._utils._rebuild_wrapper_subclass"):
                return self._foreign(call, name, depth, PickleCall(call.args[1], state=call.args[3]))
            return self._build(PickleCall(call.args[0], call.args[2]), name, depth)
        if function in ("builtins.set", "builtins.frozenset", "collections.deque"):
            items = self._build([*(call.args[0] if call.args else ()), *call.items], name, depth - 1)
            if function == "collections.deque":
                return deque(items, *call.args[1:])
            if not all(map(_is_key, items)):
                return ObjectNode("foreign", {"items": items}, function)
            return frozenset(items) if "frozen" in function else set(items)
        if (match := numpy_values.FUNCTION.fullmatch(function)) and (
            value := self._numpy(call, match[1], name, depth)
        ) is not None:
            return value
        if function in _VALUES:
            args = call.state if function == "_io.BytesIO" and call.state else call.args
            self._spend(sum(len(arg) for arg in args if isinstance(arg, str | bytes | bytearray)))
            return _VALUES[function](*self._build(args, name, depth - 1))
        match call:
            case PickleCall(Global("builtins.getattr"), (Global(owner), str(attribute))):
                return _global(f"{owner}.{attribute}")
        if self._modules.is_module(call):
            return self._module(call, name, depth)
        return self._foreign(call, name, depth)

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], name: str, depth: int) -> dict[Any, Any] | None:
        """Build a dict from pairs, or return None if some key is an object that cannot be a key."""
        pairs = list(pairs)
        keys = [self._build(key, name, depth) for key, _ in pairs]
        if not all(map(_is_key, keys)):
            return None
        items = {}
        for key, (_, value) in zip(keys, pairs, strict=True):
            child = tree.join(name, key)
            self._spend(len(child) // 64)
            items[key] = self._build(value, child, depth)
        return items

    def _mapping(self, call: PickleCall, name: str, depth: int) -> Any:
        pairs = call.pairs
        if call.name.endswith("Namespace"):
            pairs = call.state.pairs if call.state else []
        elif call.args and call.name != "collections.defaultdict":
            pairs = [*(call.args[0] if type(call.args[0]) is list else call.args[0].pairs), *pairs]
        if (items := self._pairs(pairs, name, depth)) is None:
            return ObjectNode(
                "foreign", {"items": self._build(pairs, tree.join(name, "items"), depth)}, call.name
            )
        return _MAPPINGS.get(call.name, dict)(items)

    def _module(self, call: PickleCall, name: str, depth: int) -> Any:
        return OrderedDict(self._pairs(self._modules.weights(call, self._spend), name, depth) or {})

    def _foreign(
        self, call: PickleCall, name: str, depth: int, shown: PickleCall | None = None
    ) -> ObjectNode:
        """An object's arguments, attributes and items. `shown` says where they are, if not in `call`."""
        shown = shown or call
        if id(call) in self._opened and self._budget < self._reserve:
            return ObjectNode("foreign", {}, shown.name)
        self._opened.add(id(call))
        states = shown.state if type(shown.state) is tuple and len(shown.state) == 2 else (shown.state,)
        parts = {
            "args": shown.args if shown.function != RECONSTRUCTOR else shown.args[2:3],
            "items": shown.items,
        }
        pairs = [(key, value) for key, value in parts.items() if value and value != (None,)]
        if all(
            state is None or (isinstance(state, PickleCall) and state.function == DICT) for state in states
        ):
            pairs += [pair for state in states if state for pair in state.pairs]  # `__dict__`, and slots
        else:
            pairs.append(("state", shown.state))
        own = {
            key for key, _ in shown.pairs if type(key) is str
        }  # some dicts repeat their items as attributes
        pairs = [pair for pair in pairs if type(pair[0]) is not str or pair[0] not in own] + shown.pairs
        before, self._in_foreign = self._in_foreign, True
        self._path.add(id(call))
        items = self._pairs(pairs, name, depth)
        if items is None:
            items = {"items": self._build(pairs, tree.join(name, "items"), depth)}
        self._in_foreign = before
        self._path.discard(id(call))
        return ObjectNode("foreign", items, shown.name)

    def _tensor(self, call: PickleCall, name: str, depth: int) -> TensorRef | ObjectNode:
        reference, offset, shape, strides, *rest = call.args
        stored = storage_of(reference)
        dtype, flags = (
            (symbol_dtype(rest[2]), rest[3:]) if call.name.endswith("_v3") else (stored.dtype, rest[2:])
        )
        lazy = {key for flag in flags if flag for key, value in flag.pairs if value}
        if dtype is None or (lazy and not lazy <= _lazy_operations(dtype)):
            return self._foreign(call, name, depth)
        return self._view(
            StridedView(stored.key, dtype, offset, shape, tuple(strides), "conj" in lazy, "neg" in lazy), name
        )

    def _view(self, view: StridedView, name: str) -> TensorRef:
        if not (
            type(view.shape) is tuple
            and _are_counts((*view.shape, view.offset, *view.strides))
            and is_valid_shape(view.shape)
        ):
            raise ValueError(f"{name!r:.200} has an impossible shape")
        if len(view.shape) != len(view.strides):
            raise ValueError(f"{name!r:.200} has impossible strides")
        if view not in self._tied:
            self._tied[view] = TensorRef(self._register(name, view))
        return self._tied[view]

    def _register(self, name: str, tensor: StridedView | Array) -> str:
        name = tree.unique(name, self.tensors)
        self.tensors[name] = tensor
        return name

    def _numpy(self, call: PickleCall, function: str, name: str, depth: int) -> Any:
        def as_bytes(data: Any) -> bytes:
            self._spend(len(data := _bytes(self._build(data, name, depth))))
            return bytes(data)

        value = numpy_values.numpy_value(call, function, as_bytes)
        return TensorRef(self._register(name, value), "array") if isinstance(value, np.ndarray) else value

    def _record(self, kind: str, name: str, depth: int, **parts: Any) -> ObjectNode:
        return ObjectNode(kind, self._pairs(parts.items(), name, depth) or {})

    def _sparse(self, name: str, depth: int, layout: PickleCall, data: tuple[Any, ...]) -> ObjectNode:
        layout_name = layout.args[0].removeprefix("torch.")
        if layout_name == "sparse_coo":
            indices, values, size, coalesced = (*data, False)[:4]
            parts = {"indices": indices, "values": values, "coalesced": bool(coalesced)}
        else:
            compressed, indices, values, size = data
            parts = {"compressed_indices": compressed, "indices": indices, "values": values}
        return self._record("sparse", name, depth, layout=layout_name, size=size, **parts)

    def _quantized(self, name: str, depth: int, reference: Persistent, *arguments: Any) -> ObjectNode:
        offset, size, strides, (_, *numbers), *_ = arguments
        stored = storage_of(reference)
        if stored.quantized is None or not _are_counts(size):
            raise ValueError(f"{name!r:.200} is not quantized as it says")
        view = StridedView(stored.key, stored.dtype, offset, size, tuple(strides))
        if "x" in stored.quantized:  # several elements to a byte
            view = StridedView(stored.key, stored.dtype, offset, (stored.elements - offset,), (1,))
        values = self._view(view, tree.join(name, "values"))
        parts = dict(zip(("scale", "zero_point", "axis"), numbers, strict=False))
        return self._record(
            "quantized", name, depth, dtype=stored.quantized, size=size, values=values, **parts
        )

    def _nested(self, name: str, depth: int, *parts: Any) -> ObjectNode:
        return self._record(
            "nested", name, depth, **dict(zip(("values", "sizes", "strides", "offsets"), parts, strict=True))
        )

    def _meta(self, name: str, depth: int, dtype: Global, size: Any, *_: Any) -> ObjectNode:
        return self._record("meta", name, depth, dtype=dtype, size=size)


_COMPOSITES: dict[str, Callable[..., ObjectNode]] = {
    "torch._utils._rebuild_sparse_tensor": TreeBuilder._sparse,
    "torch._utils._rebuild_qtensor": TreeBuilder._quantized,
    "torch._utils._rebuild_nested_tensor": TreeBuilder._nested,
    "torch._utils._rebuild_meta_tensor_no_storage": TreeBuilder._meta,
}


def _global(name: str) -> Symbol | ObjectNode:
    short = name.removeprefix("torch.")
    if short != name and (short in DTYPES or short in QUANTIZED):
        return Symbol("dtype", short)
    return Symbol("constant", short) if CONSTANT.fullmatch(name) else ObjectNode("foreign", {}, name)


def _lazy_operations(dtype: DType) -> set[str]:
    """Which of torch's lazy flags, "conj" and "neg", can be applied to this type as it is read."""
    if dtype.kind == "complex":
        return {"conj", "neg"} if dtype.carrier.kind == "c" else set()
    return {"neg"} if dtype.kind == "int" or (dtype.kind == "float" and dtype.numpy.kind != "u") else set()


def _is_key(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_key, value))
    is_symbol = type(value) is Symbol and value.kind != "bytesio"
    return type(value) in tree.SCALARS or is_symbol or isinstance(value, np.generic)
