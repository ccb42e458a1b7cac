"""Operator files: each operator's arguments, results and kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from endospore.opgen import value_types
from endospore.opgen.document import YamlNode, is_import_path, suggestion
from endospore.opgen.value_types import Type

#: MindSpore's names for devices and torch's, and the dispatch key of each.
DEVICES = {"CPU": "CPU", "GPU": "CUDA", "CUDA": "CUDA", "Ascend": "PrivateUse1", "PrivateUse1": "PrivateUse1"}
REQUIRED: Any = object()

#: Keys that steer MindSpore's graph compiler and its primitive classes, of which torch has neither.
_FOREIGN = ("class", "labels", "bprop_expander", "graph_view", "composite", "gen_opapi")
_FOREIGN_DISPATCH = ("is_comm_op", "InternalOpAscend", "meta")
_FOREIGN_ARGUMENT = ("prim_init", "disable_tensor_to_scalar")
_OPERATOR_KEYS = (
    "args",
    "returns",
    "args_signature",
    "dispatch",
    "function",
    "view",
    "non-differentiable",
    *_FOREIGN,
)


@dataclass(frozen=True)
class Argument:
    name: str
    type: Type
    #: Other types that a caller may pass.
    casts: tuple[Type, ...]
    #: A key of `types.REPEATING`, or the dotted path of a function.
    handler: str | None
    default: Any
    mutated: bool = False

    @property
    def optional(self) -> bool:
        return self.default is None


@dataclass(frozen=True)
class Result:
    type: Type
    #: The argument that is returned, having been changed in place.
    inplace: str | None


@dataclass(frozen=True)
class OperatorSpec:
    name: str
    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    is_view: bool
    differentiable: bool
    #: `dispatch.enable`, if the file says.
    has_kernels: bool | None
    #: Kernels that have a name of their own, by dispatch key.
    kernels: dict[str, str]
    #: The dispatch keys for which the file says `None`.
    without_kernel: frozenset[str]
    #: The name of its function if no API file uses it, or None for no function.
    function: str | None
    node: YamlNode

    @property
    def returned(self) -> list[Type]:
        """The kernel's result types. In-place results are left out, as torch.compile requires."""
        return [result.type for result in self.results if result.inplace is None]

    @property
    def can_be_native(self) -> bool:
        """Whether it can have a C++ kernel: it must take a tensor to dispatch on, and not be a view."""
        return not self.is_view and any(
            value_types.TENSOR in (a.type, a.type.element) for a in self.arguments
        )

    @property
    def is_deprecated(self) -> bool:
        """Whether it is from a `_method` file, where MindSpore keeps a method's former signature."""
        return self.node.path.stem.endswith("_method")

    def kernel(self, device: str) -> str:
        return self.kernels.get(device, f"{self.name}_{device.lower()}")


def parse_operator(name: str, node: YamlNode) -> OperatorSpec:
    fields = node.fields(_OPERATOR_KEYS, required=("args", "returns"))
    arguments = {key: _argument(key, value) for key, value in fields["args"].entries().items()}

    def mutate(place: YamlNode, key: str) -> str:
        if key not in arguments or value_types.TENSOR not in (
            arguments[key].type,
            arguments[key].type.element,
        ):
            raise place.error(f"{key!r:.80} is not among the operator's tensor arguments")
        arguments[key] = replace(arguments[key], mutated=True, casts=())
        return key

    results = []
    for value in fields["returns"].entries().values():
        result = value.fields(("dtype", "inplace", "type_cast"), required=("dtype",))
        if (kind := value_types.named(result["dtype"])).cpp_result is None:
            raise result["dtype"].error(f"an operator cannot return a {kind.name}")
        results.append(
            Result(kind, mutate(place, place.text()) if (place := result.get("inplace")) else None)
        )
    signature = _fields(fields, "args_signature", "rw_write", "rw_read", "rw_ref", "dtype_group")
    for key in signature["rw_write"].words() if "rw_write" in signature else ():
        mutate(signature["rw_write"], key)
    dispatch = _fields(fields, "dispatch", "enable", *_FOREIGN_DISPATCH, *DEVICES)
    function = _fields(fields, "function", "name", "disable")
    is_view = _flag(fields, "view")
    if is_view and (
        not arguments or next(iter(arguments.values())).type is not value_types.TENSOR or len(results) != 1
    ):
        raise fields["view"].error("a view takes a tensor as its first argument, and has one result")
    return OperatorSpec(
        name=node.name(name),
        arguments=tuple(arguments.values()),
        results=tuple(results),
        is_view=is_view,
        differentiable=not _flag(fields, "non-differentiable"),
        has_kernels=dispatch["enable"].flag() if "enable" in dispatch else None,
        kernels={DEVICES[k]: v.name() for k, v in dispatch.items() if k in DEVICES and v.text() != "None"},
        without_kernel=frozenset(
            DEVICES[k] for k, v in dispatch.items() if k in DEVICES and v.text() == "None"
        ),
        function=None
        if _flag(function, "disable")
        else function["name"].name()
        if "name" in function
        else name,
        node=node,
    )


def _fields(fields: dict[str, YamlNode], key: str, *allowed: str) -> dict[str, YamlNode]:
    return fields[key].fields(allowed) if key in fields else {}


def _flag(fields: dict[str, YamlNode], key: str) -> bool:
    return key in fields and fields[key].flag()


def _argument(name: str, node: YamlNode) -> Argument:
    fields = node.fields(
        ("dtype", "default", "type_cast", "arg_handler", *_FOREIGN_ARGUMENT), required=("dtype",)
    )
    kind, handler = value_types.named(fields["dtype"]), None
    if place := fields.get("arg_handler"):
        handler = place.text()
        if handler in value_types.RETYPING:
            kind, handler = value_types.RETYPING[handler], None
        elif handler in value_types.REPEATING and kind is not value_types.INTS:
            raise place.error(f"{handler} gives a tuple[int], and {name!r:.80} is a {kind.name}")
        elif handler not in value_types.REPEATING and not ("." in handler and is_import_path(handler)):
            hint = suggestion(handler, [*value_types.RETYPING, *value_types.REPEATING])
            raise place.error(f"unknown handler {handler!r:.80}. {hint} One of your own needs a dotted path.")
    casts: dict[Type, None] = {}
    for word in fields["type_cast"].words() if "type_cast" in fields else ():
        if (source := value_types.named(fields["type_cast"], word)) is not kind:
            if value_types.conversion(source, kind) is None:
                raise fields["type_cast"].error(f"a {source.name} cannot be cast to a {kind.name}")
            casts[source] = None
    argument = Argument(node.name(name), kind, tuple(casts), handler, REQUIRED)
    return (
        replace(argument, default=_default(fields["default"], argument)) if "default" in fields else argument
    )


def _default(node: YamlNode, argument: Argument) -> Any:
    """A default as a caller would pass it: before any cast or handler."""
    kind, own_handler = argument.type, argument.handler not in (None, *value_types.REPEATING)
    value = value_types.literal(node, kind)
    if not argument.handler and value_types.FLOAT in (kind, kind.element):
        items = [
            float(v) if value_types.INT.holds(v) else v for v in (value if type(value) is tuple else [value])
        ]
        value = tuple(items) if type(value) is tuple else items[0]
    accepted = [kind, *argument.casts, *[value_types.INT] * (argument.handler in value_types.REPEATING)]
    if value is None or any(
        one.holds(value) for one in (value_types.TYPES.values() if own_handler else accepted)
    ):
        return value
    raise node.error(f"the default {value!r:.80} does not suit {argument.name!r}, which is a {kind.name}")
