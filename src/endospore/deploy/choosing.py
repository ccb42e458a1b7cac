"""Which tensors to scramble, and how: by pattern and count, or by one of MindSpore's two descriptions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from endospore.deploy.secret_file import Scramble, random_factors, random_order
from endospore.errors import UsageError
from endospore.tensors.dtypes import Array
from endospore.tensors.tensor_source import TensorInfo
from endospore.tensors.tree import join, prefixes

_SCALABLE = ("float16", "bfloat16", "float32", "float64")
_MAX_METADATA = 1 << 24

#: For each layer, what MindSpore does to its output: a torch function, and the key of its second argument.
OutputSteps: TypeAlias = dict[str, list[tuple[str, str]]]


@dataclass(frozen=True, kw_only=True)
class LayerSelection:
    """The options of `obfuscate` that decide what is done to which tensor."""

    layers: str | Sequence[str] | None = None
    count: int | None = None
    scale: float = 100
    permute: bool = True
    target_modules: Sequence[str] | None = None
    obf_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        ways = [self.layers is not None or self.count is not None, self.target_modules is not None]
        if sum(ways) + (self.obf_config is not None) > 1:
            raise UsageError(
                "choose layers in one way: by `layers` and `count`, target_modules or obf_config"
            )
        if self.count is not None and (type(self.count) is not int or self.count < 1):
            raise UsageError(f"the count of layers must be a whole number of at least 1, not {self.count!r}")
        if not isinstance(self.scale, int | float) or not 1 < self.scale <= 2**20:
            raise UsageError(f"scale must be more than 1 and at most {2**20}, not {self.scale!r}")
        if self.obf_config is not None and not self.permute:
            raise UsageError("obf_config says for itself whether to permute")

    def scrambles(self, tensors: Mapping[str, TensorInfo]) -> dict[str, Scramble]:
        """Draw a random scramble for each selected tensor. Raises if part of the selection matches none."""
        if self.obf_config is not None:
            return _configured(self.obf_config, tensors, self.scale)
        found = {}
        for layer in self._layers(_layers_among(tensors)):
            weight, bias = join(layer, "weight"), join(layer, "bias")
            rows = tensors[weight].shape[0]
            order, factors = self._draw(rows, tensors[weight])
            found[weight] = _by_rows(tensors[weight], order, factors)
            if bias in tensors and len(tensors[bias].shape) == 1 and tensors[bias].dtype.name in _SCALABLE:
                same = tensors[bias].shape == (rows,)  # Then undoing the layer's output undoes both.
                drawn = (order, factors) if same else self._draw(tensors[bias].shape[0], tensors[bias])
                found[bias] = _by_rows(tensors[bias], *drawn)
        return found

    def output_steps(self, tensors: Mapping[str, TensorInfo]) -> OutputSteps:
        """The operations by which MindSpore undoes this selection on each layer's output."""
        if self.obf_config is not None:
            return _configured_steps(self.obf_config, tensors)
        if self.target_modules is None:
            return {}
        by_block = len(self.target_modules) > 2
        return {
            layer: [("mul", f"obf_metadata_{block[1]}" if by_block and block else "obf_metadata")]
            for layer in self._layers(_layers_among(tensors))
            for block in [_block(layer)]
        }

    def _draw(self, rows: int, info: TensorInfo) -> tuple[Array | None, Array]:
        factors = random_factors((rows,), self.scale, narrow=info.dtype.name == "float16")
        return random_order(rows) if self.permute else None, factors

    def _layers(self, layers: list[str]) -> list[str]:
        count, tests = self.count, dict[str, Callable[[str], bool]]()
        if self.target_modules is not None:
            tests, count = _target_modules(self.target_modules)
        elif self.layers is not None:
            patterns = [self.layers] if isinstance(self.layers, str) else list(self.layers)
            tests = {pattern: _pattern(pattern) for pattern in patterns}
        elif any(_block(layer) for layer in layers):
            tests = {"repeated layers": lambda layer: bool(_block(layer))}
        else:
            tests = {"any layer": lambda _: True}
        if not tests:
            raise UsageError("no layer matches an empty list of patterns")
        if idle := [wanted for wanted, test in tests.items() if not any(map(test, layers))]:
            raise UsageError(
                f"no layer matches {idle[0]!r}. A layer has a floating-point `weight` of two dimensions or "
                f"more, and this checkpoint's are: {', '.join(layers) or 'none':.400}"
            )
        chosen = [layer for layer in layers if any(test(layer) for test in tests.values())]
        if count is None:
            return chosen
        blocks = sorted({block for layer in chosen if (block := _block(layer))})
        lists = {name: [block for block in blocks if block[0] == name] for name, _ in blocks}
        if count > (longest := max(map(len, lists.values()), default=0)):
            raise UsageError(
                f"{count} repeated layers were asked for, and the matching ones number {longest}"
            )
        kept = {block for numbered in lists.values() for block in numbered[:count]}
        return [layer for layer in chosen if _block(layer) in kept or not _block(layer)]


def _layers_among(tensors: Mapping[str, TensorInfo]) -> list[str]:
    return [
        name.rpartition(".")[0]
        for name, info in tensors.items()
        if name.rpartition(".")[2] == "weight"
        and len(info.shape) > 1
        and info.nbytes
        and info.dtype.name in _SCALABLE
    ]


def _by_rows(info: TensorInfo, order: Array | None, factors: Array) -> Scramble:
    scramble = Scramble.none(info.shape)
    scramble = scramble if order is None else scramble.permuted(0, order)
    return scramble.scaled(factors.reshape(-1, *[1] * (len(info.shape) - 1)))


def _block(layer: str) -> tuple[str, int] | None:
    """The first numbered part of a name, with its prefix: ("blocks.", 3) for "blocks.3.mlp". None if none."""
    match = re.match(r"((?:[^.]*\.)*?)([0-9]{1,9})(?:\.|$)", layer)
    return (match[1], int(match[2])) if match else None


def _pattern(pattern: str) -> Callable[[str], bool]:
    if not isinstance(pattern, str):
        raise UsageError(f"layers must be names or patterns, not {pattern!r}")
    return lambda layer: any(fnmatchcase(prefix, pattern) for prefix in prefixes(join(layer, "weight")))


def _target_modules(given: Sequence[str]) -> tuple[dict[str, Callable[[str], bool]], int | None]:
    shaped = isinstance(given, list | tuple) and len(given) > 1 and all(type(part) is str for part in given)
    rest = shaped and " ".join(given[2:] or ["obfuscate_layers:all"])
    if not rest or not (last := re.fullmatch(r"obfuscate_layers: *(all|0*[1-9][0-9]{0,8})", rest)):
        raise UsageError(
            f"target_modules is like ['a/b', 'c|d'], and may end in 'obfuscate_layers:2'; got {given!r:.200}"
        )
    tests: dict[str, Callable[[str], bool]] = {}
    for child in given[1].split("|"):
        parts = [re.escape(part.strip()) for part in (*given[0].split("/"), child) if part.strip()]
        through_lists = r"(?:\.[0-9]+)*".join(["", *(rf"\.{part}" for part in parts), ""])
        tests[f"{given[0]}/{child}"] = partial(_is_at, through_lists)
    return tests, None if last[1] == "all" else int(last[1])


def _is_at(path: str, layer: str) -> bool:
    return bool(re.fullmatch(path, f".{layer}"))


class _Layered(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    layers: list[int] | None = None

    def expansions(self) -> Iterator[Callable[[str], str]]:
        """For each layer, a function that puts its number into a text."""
        if not self.layers:
            yield str
        for number in self.layers or ():
            yield partial(re.sub, r"\$\{layer\}|\$layer\b", str(number))


class _Metadata(_Layered):
    name: str
    shape: tuple[int, ...]
    type: Literal["random", "rearrange"] = "random"
    # What MindSpore keeps for undoing the scrambling. Our secret always has all that is needed.
    save_metadata: bool = True
    metadata_op: Literal["invert"] | None = None


class _ObfuscationOp(msgspec.Struct, forbid_unknown_fields=True):
    name: Literal["mul", "matmul", "permuate", "permute"]
    input_x: str
    input_y: str = ""
    transpose_a: bool = False
    transpose_b: bool = False


class _Weight(_Layered):
    target: str
    weight_obf_ops: list[_ObfuscationOp]


class _Network(_Layered):
    module: str
    target: str
    insert_new_input: list[dict[str, str]] = []
    insert_ops: list[_ObfuscationOp] = []


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    obf_metadata_config: list[_Metadata]
    weight_obf_config: list[_Weight]
    network_obf_config: list[_Network] = []


def _configured(
    given: Mapping[str, Any], tensors: Mapping[str, TensorInfo], scale: float
) -> dict[str, Scramble]:
    try:
        config = msgspec.convert(given, _Config)
    except msgspec.ValidationError as error:
        raise UsageError(f"obf_config is malformed: {error}") from error
    narrow = any(info.dtype.name == "float16" for info in tensors.values())
    metadata = {
        expand(entry.name): (entry, _drawn(entry, scale, narrow))
        for entry in config.obf_metadata_config
        for expand in entry.expansions()
    }
    found: dict[str, Scramble] = {}
    for weight in config.weight_obf_config:
        for expand in weight.expansions():
            name = _dotted(expand(weight.target))
            if name not in tensors or tensors[name].dtype.name not in _SCALABLE or not tensors[name].shape:
                raise UsageError(f"obf_config targets {name!r}, and the checkpoint has no such float tensor")
            for operation in weight.weight_obf_ops:
                try:
                    before = found.get(name) or Scramble.none(tensors[name].shape)
                    found[name] = _apply(before, operation, expand, metadata)
                except ValueError as error:
                    raise UsageError(f"obf_config cannot {operation.name} {name!r}: {error}") from error
    if not found:
        raise UsageError("obf_config scrambles no weight")
    covered = {prefix for name in found for prefix in prefixes(name)}
    for network in config.network_obf_config:
        for expand in network.expansions():
            if (layer := _dotted(expand(f"{network.module}/{network.target}"))) not in covered:
                raise UsageError(f"network_obf_config undoes {layer!r}, whose weights nothing scrambles")
    return found


def _configured_steps(given: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> OutputSteps:
    """Only the network's part is read, since whoever runs the model need not be given the rest."""
    try:
        networks = msgspec.convert(dict(given).get("network_obf_config", []), list[_Network])
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise UsageError(f"obf_config is malformed: {error}") from error
    layers = {prefix for name in tensors for prefix in prefixes(name) if prefix != name}
    steps: OutputSteps = {}
    for network in networks:
        for expand in network.expansions():
            if (layer := _dotted(expand(f"{network.module}/{network.target}"))) not in layers:
                raise UsageError(f"network_obf_config undoes {layer!r}, and the network has no such layer")
            if odd := [step.name for step in network.insert_ops if step.name not in ("mul", "matmul")]:
                raise UsageError(f"insert_ops are 'mul' or 'matmul', not {odd[0]!r}")
            steps[layer] = [(step.name, expand(step.input_y)) for step in network.insert_ops]
    return steps


def _dotted(path: str) -> str:
    return ".".join(filter(None, path.split("/")))


def _drawn(entry: _Metadata, scale: float, narrow: bool) -> Array:
    shape = entry.shape
    if entry.type == "rearrange" and (len(shape) > 2 or len(set(shape)) != 1):
        raise UsageError(
            f"the rearrangement {entry.name!r} must have the shape [n] or [n, n], not {list(shape)}"
        )
    size = shape[0] if entry.type == "rearrange" else np.prod(shape, dtype=float)
    if min(shape, default=0) < 1 or size > _MAX_METADATA:
        raise UsageError(
            f"{entry.name!r} must have from 1 to {_MAX_METADATA} values, and has the shape {list(shape)}"
        )
    return (
        random_order(shape[0]) if entry.type == "rearrange" else random_factors(shape, scale, narrow=narrow)
    )


def _apply(
    scramble: Scramble,
    operation: _ObfuscationOp,
    expand: Callable[[str], str],
    metadata: Mapping[str, tuple[_Metadata, Array]],
) -> Scramble:
    names = [expand(operation.input_x), expand(operation.input_y)]
    if len(sides := [side for side, name in enumerate(names) if name in metadata]) != 1:
        raise ValueError(f"just one of {names} must be in obf_metadata_config")
    (entry, drawn), transposes = metadata[names[sides[0]]], (operation.transpose_a, operation.transpose_b)
    if (operation.name == "mul") != (entry.type == "random"):
        raise ValueError(
            "'mul' takes 'random' metadata, and the others 'rearrange': nothing else inverts exactly"
        )
    if transposes[1 - sides[0]] or (any(transposes) and operation.name != "matmul"):
        raise ValueError("only the metadata of a 'matmul' can be transposed")
    if operation.name == "mul":
        return scramble.scaled(drawn)
    if operation.name != "matmul":
        return scramble.permuted(0, drawn)
    # The matrix is the identity's columns in the order drawn.
    on_the_right = sides[0] == 1
    order = drawn if on_the_right != any(transposes) else np.argsort(drawn)
    return scramble.permuted(len(scramble.shape) - (1 if on_the_right else 2), order)
