"""The types of arguments and results, as a schema, C++ and Python each spell them."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass
from typing import Any

from endospore.opgen.document import YamlNode, suggestion
from endospore.tensors.dtypes import DTYPES


@dataclass(frozen=True)
class Type:
    name: str
    schema: str
    #: As a kernel takes it, and as a kernel returns it.
    cpp: str
    cpp_result: str | None
    annotation: str
    #: A Python expression that tests the value `{0}`.
    test: str
    #: The types that a default may have.
    literals: tuple[type, ...] = ()
    element: Type | None = None

    def holds(self, value: Any) -> bool:
        if self.element:
            return type(value) is tuple and all(map(self.element.holds, value))
        return type(value) in self.literals and (type(value) is not int or -(2**63) <= value < 2**63)


@dataclass(frozen=True)
class DTypeName:
    """A default such as `torch.float32`."""

    name: str

    def __repr__(self) -> str:
        return f"_torch.{self.name}"


_INT_TEST = "_type({0}) is _int or _runtime.is_int({0})"
TENSOR = Type("tensor", "Tensor", "const at::Tensor&", "at::Tensor", "Tensor", "_isinstance({0}, _Tensor)")
INT = Type("int", "SymInt", "int64_t", "int64_t", "int", _INT_TEST, (int,))
FLOAT = Type("float", "float", "double", "double", "float", "_isinstance({0}, _FLOAT)", (float,))
BOOL = Type("bool", "bool", "bool", "bool", "bool", "_isinstance({0}, _BOOL)", (bool,))
NUMBER = Type(
    "number",
    "Scalar",
    "const at::Scalar&",
    "at::Scalar",
    "float",
    "_isinstance({0}, _NUMBER)",
    (int, float, bool),
)
STR = Type("str", "str", "std::string_view", None, "str", "_isinstance({0}, _str)", (str,))
DTYPE = Type("dtype", "ScalarType", "at::ScalarType", None, "dtype", "_isinstance({0}, _dtype)", (DTypeName,))


def _sequence(element: Type, cpp: str, result: str | None = None) -> Type:
    test = f"_runtime.all_are({{0}}, {element.name!r})"
    annotation = f"Sequence[{element.annotation}]"
    return Type(
        f"tuple[{element.name}]", f"{element.schema}[]", cpp, result, annotation, test, element=element
    )


INTS = _sequence(INT, "at::IntArrayRef", "std::vector<int64_t>")
_SEQUENCES = [
    INTS,
    _sequence(FLOAT, "at::ArrayRef<double>"),
    _sequence(BOOL, "const c10::List<bool>&"),
    _sequence(NUMBER, "at::ArrayRef<at::Scalar>"),
    _sequence(TENSOR, "at::TensorList", "std::vector<at::Tensor>"),
]
TYPES = {
    **{kind.name: kind for kind in (TENSOR, INT, FLOAT, BOOL, NUMBER, STR, DTYPE, *_SEQUENCES)},
    **{kind.name.replace("tuple", "list"): kind for kind in _SEQUENCES},
    "TypeId": DTYPE,
    "type": DTYPE,
    "tuple": _SEQUENCES[3],
    "list": _SEQUENCES[3],
}

#: Handlers that only say which of torch's own types is meant.
RETYPING = {"str_to_enum": STR, "dtype_to_type_id": DTYPE}
#: Handlers that repeat one integer, with how often, and the length of a tuple whose first two they drop.
REPEATING = {
    "to_pair": (2, 0),
    "to_2d_paddings": (2, 0),
    "to_paddings": (4, 0),
    "to_3d_paddings": (6, 0),
    **dict.fromkeys(
        ("to_kernel_size", "to_strides", "to_rates", "to_dilations", "to_output_padding"), (2, 4)
    ),
    **dict.fromkeys(("to_3d_kernel_size", "to_3d_strides", "to_3d_dilations"), (3, 5)),
}

_WORDS: dict[str, Any] = {"none": None, "null": None, "~": None, "true": True, "false": False}
_WORDS |= {"inf": math.inf, ".inf": math.inf, "-inf": -math.inf, "-.inf": -math.inf}
_DTYPE_NAMES = {name for name, dtype in DTYPES.items() if dtype.kind != "opaque"}


def named(node: YamlNode, name: str | None = None) -> Type:
    name = "".join((node.text() if name is None else name).split())
    name = name if name in TYPES else name.lower()
    if name not in TYPES:
        raise node.error(f"unknown type {name!r:.80}. {suggestion(name, TYPES)}")
    return TYPES[name]


def conversion(source: Type, target: Type) -> str | None:
    """An expression that turns the value `{0}` of one type into the other, if there is a way."""
    if {source, target} & {STR, DTYPE}:
        return None
    if target is TENSOR:
        return None if source.element is TENSOR else "_torch.tensor({0})"
    if target.element is None:
        if source.element:
            return None
        value = "{0}.item()" if source is TENSOR else "{0}"
        return value if target is NUMBER else f"_runtime.to_{target.name}({value})"
    if source is TENSOR and target.element is not TENSOR:
        return "{0}.reshape(-1).tolist()"
    inner = source.element or source
    each = "{0}" if inner is target.element else conversion(inner, target.element)
    if each is None:
        return None
    return f"[{each.format('_item')} for _item in {{0}}]" if source.element else f"({each},)"


def literal(node: YamlNode, kind: Type) -> Any:
    """The value that a default spells. It is parsed as a literal and never evaluated."""
    if node.is_list:
        return tuple(_scalar(item, kind) for item in node.items())
    return _scalar(node, kind)


def _scalar(node: YamlNode, kind: Type) -> Any:
    text = node.text()
    if (
        kind is STR
        and text != "None"
        and (node.is_quoted or text not in ("null", "Null", "NULL", "~"))
        and text[:1] not in ("'", '"')
    ):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if BOOL in (kind, kind.element) and text.isalpha():
        return node.flag()
    if (name := text.rpartition(".")[2].removesuffix("_")) in _DTYPE_NAMES and kind is DTYPE:
        return DTypeName(name)
    try:
        value = ast.literal_eval(text if len(text) <= 1000 else "")
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise node.error(
            f"the default {text!r:.80} is not a plain value, such as 1.5, None or (1, 2)"
        ) from None
    return tuple(value) if type(value) is list else value


def source_of(value: Any) -> str:
    """A checked default as Python source."""
    if type(value) is tuple:
        return f"({', '.join(map(source_of, value))}{',' * (len(value) == 1)})"
    if type(value) is float and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"
    return ascii(value)
