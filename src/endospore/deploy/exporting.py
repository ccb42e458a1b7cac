"""`export`, `load` and `convert`: a model's graph with its weights, to be run without its source."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.export import ExportedProgram

from endospore.api.converting import refuse_overwriting
from endospore.deploy import external_weights
from endospore.deploy.pt2 import ExportMetadata, is_archive, read_archive, write_archive
from endospore.errors import UnknownFormatError, UsageError
from endospore.formats.mindspore.detect import is_mindir
from endospore.formats.readers import HEAD_BYTES
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.pytorch.state.modules import unwrapped
from endospore.storage.cipher import check_key
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike

Format: TypeAlias = Literal["pt2", "onnx"]

EXTERNAL_BYTES = 10**9

_NO_MINDIR = (
    "MindIR and AIR describe MindSpore's own operators, so a torch model cannot be put into them, nor one of "
    "them run. Export to .pt2, a torch.export archive, or to .onnx. `endospore convert` reads the weights of "
    "a .mindir file, and writes weights as a .ckpt file that MindSpore loads."
)


def export(
    model: nn.Module | ExportedProgram,
    args: torch.Tensor | Sequence[Any],
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    format: str | None = None,
    key: bytes | None = None,
    external_bytes: float = EXTERNAL_BYTES,
    onnx_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Trace a model on example arguments, in evaluation mode, and write it as `.pt2` or `.onnx`.

    `dynamic_shapes` is `torch.export.export`'s, or True to let every dimension vary that can, which one of
    length 1 in the example cannot. Weights of more than `external_bytes` go into a second file. With a `key`,
    both files are encrypted. `onnx_options` go to `torch.onnx.export`. Returns the files' paths; they are
    durable, and replace an older export atomically.

        export(model, (tokens,), "gpt.onnx", dynamic_shapes=True)
    """
    location = locate(path)
    chosen = format_for(location, format, key, onnx_options)
    if isinstance(model, ExportedProgram):
        if len(args) or kwargs or dynamic_shapes is not None:
            raise UsageError("this program has been traced already. Pass () for its arguments.")
    else:
        model = trace(model, args, kwargs, dynamic_shapes)
    return write(model, location, chosen, key, external_bytes, onnx_options)


def load(
    path: PathLike, *, key: bytes | None = None, trust: bool = False, group: dist.ProcessGroup | None = None
) -> nn.Module:
    """An exported model, ready to be called. ONNX runs on onnxruntime.

    An archive is a program, and loading it can run any code. So it needs the `key` that it was encrypted
    with, which shows who made it, or else `trust=True`. One rank's part of a model that was cut by tensor
    runs in `group`, which is the default process group if none is given.
    """
    location = locate(path)
    data = _read(location, key)
    program, note = _archive(data, location, key, trust) if is_archive(data) else (None, ExportMetadata())
    if note.tensor_size > 1:
        from endospore.pytorch.placing import bind_group

        group = group or dist.group.WORLD
        if group is None or (group.rank(), group.size()) != (note.tensor_rank, note.tensor_size):
            raise UsageError(
                f"{location} is part {note.tensor_rank} of {note.tensor_size}. Load it on that rank of a "
                "process group of that size."
            )
        assert program is not None
        bind_group(program.graph, group)
    elif group is not None:
        raise UsageError(f"{location} runs by itself, and takes no group")
    if program is None:
        from endospore.deploy.onnx import OnnxModule

        return OnnxModule(data, location, key)
    module: nn.Module = program.module()
    for name in ("train", "eval"):  # torch's raise, and would in any model that this becomes a part of
        vars(module).pop(name, None)
    return module.eval().requires_grad_(False)


def convert(
    source: PathLike,
    target: PathLike,
    *,
    key: bytes | None = None,
    trust: bool = False,
    format: str | None = None,
    target_key: bytes | None = None,
    external_bytes: float = EXTERNAL_BYTES,
    onnx_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write an archive again: as ONNX, with the same dynamic shapes, or as an archive under another key.

    `key` and `trust` are as for `load`, and `target_key` encrypts the result.

        convert("gpt.pt2", "gpt.onnx", trust=True)
    """
    origin, location = locate(source), locate(target)
    chosen = format_for(location, format, target_key, onnx_options)
    refuse_overwriting([origin], location)
    if not is_archive(data := _read(origin, key)):
        raise UnknownFormatError("only a torch.export archive can be converted", path=origin)
    program, note = _archive(data, origin, key, trust)
    part = ExportMetadata(tensor_rank=note.tensor_rank, tensor_size=note.tensor_size)
    return write(program, location, chosen, target_key, external_bytes, onnx_options, part)


def format_for(
    location: Location, format: str | None, key: bytes | None, onnx_options: Mapping[str, Any] | None
) -> Format:
    """Choose the format from `format` or the file name, and check the options before any slow tracing."""
    suffix = location.name.rpartition(".")[2].lower()
    name = suffix if format is None else str(format).lower()
    if {name, suffix} & {"mindir", "air"}:
        raise UsageError(_NO_MINDIR)
    if name not in ("pt2", "onnx") or suffix in {"pt2", "onnx"} - {name}:
        raise UsageError(f"cannot export {location.name!r} as {name!r}. End the name in .pt2 or in .onnx.")
    if key is not None:
        check_key(key)
    if name == "onnx":
        import endospore.deploy.onnx  # noqa: F401 (which says what to install)

        return "onnx"
    if onnx_options:
        raise UsageError("onnx_options are for ONNX, and this is an archive")
    return "pt2"


def trace(
    model: nn.Module,
    args: torch.Tensor | Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> ExportedProgram:
    model = unwrapped(model)
    if not isinstance(model, nn.Module):
        raise UsageError(f"expected a torch module to export, and got a {type(model).__name__}")
    if any(is_dtensor(parameter) or parameter.is_meta for parameter in model.parameters()):
        raise UsageError(
            "this model is sharded, or on the meta device. Load its checkpoint into a whole model, and give "
            "that to `export` or `export_split`."
        )
    if any("_scrambles" in vars(module) for module in model.modules()):
        raise UsageError("the export would hold this model's secret. Export the original model, with a key.")
    args, kwargs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    if dynamic_shapes is True:
        dynamic_shapes = torch.export.ShapesCollection()
        fx.node.map_aggregate((args, kwargs), lambda value: _let_vary(dynamic_shapes, value))
    modes = {module: module.training for module in model.modules()}
    try:
        with model.eval().register_forward_hook(lambda _, __, result: _plain(result)):
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes or None)
    except Exception as error:
        raise UsageError(f"torch.export cannot trace {type(model).__name__}: {error!s:.2000}") from error
    finally:
        for module, mode in modes.items():
            module.training = mode
    for graph in (part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # this machine's paths, and lines of the model's source
    return program


def _plain(result: Any) -> Any:
    """Convert a model's output to dicts, lists and tuples, so that loading it needs no other class."""
    if isinstance(result, Mapping):
        return {name: _plain(value) for name, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: _plain(getattr(result, field.name)) for field in dataclasses.fields(result)}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_plain, result))
    return result


def _let_vary(shapes: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        shapes[value] = dict.fromkeys(range(value.ndim), torch.export.Dim.AUTO)


def write(
    program: ExportedProgram,
    location: Location,
    format: Format,
    key: bytes | None,
    external_bytes: float,
    onnx_options: Mapping[str, Any] | None,
    note: ExportMetadata = ExportMetadata(),  # noqa: B008 (it is frozen)
) -> list[str]:
    if format == "pt2":
        return list(map(str, write_archive(program, location, key, external_bytes, note)))
    if note.tensor_size > 1:
        raise UsageError("ONNX has no collectives, so a model that is cut by tensor needs .pt2")
    from endospore.deploy.onnx import write_onnx

    return list(map(str, write_onnx(program, location, key, external_bytes, onnx_options or {})))


def _read(location: Location, key: bytes | None) -> bytearray:
    if key is not None:
        check_key(key)
    if location.name.lower().endswith((".mindir", ".air")):
        raise UnknownFormatError(_NO_MINDIR, path=location)
    data = external_weights.read_all(location, key)
    if is_mindir(bytes(data[:HEAD_BYTES])):
        raise UnknownFormatError(_NO_MINDIR, path=location)
    return data


def _archive(
    data: bytearray, location: Location, key: bytes | None, trust: bool
) -> tuple[ExportedProgram, ExportMetadata]:
    if key is None and not trust:
        raise UsageError(
            f"loading {location} can run any code in it, as unpickling does. Pass trust=True if you know "
            "who made it."
        )
    return read_archive(data, location, key)
