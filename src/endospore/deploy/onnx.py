"""ONNX files, written from an exported program and run by onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from endospore.deploy import external_weights
from endospore.errors import CorruptCheckpointError, UsageError
from endospore.storage.cipher import create_file
from endospore.storage.location import Location

try:
    import onnx
    import onnxruntime  # type: ignore[import-untyped]
    from onnxscript import ir
except ImportError as error:
    raise UsageError("ONNX needs more packages: pip install 'endospore[onnx]'") from error

#: Shape inference needs the values of small tensors, so they stay in the graph.
_INLINE_BYTES = 1024
_ALIGNMENT = 64
MAX_GRAPH_BYTES = 2 * 10**9


def write_onnx(
    program: ExportedProgram,
    location: Location,
    key: bytes | None,
    external_bytes: float,
    options: Mapping[str, Any],
) -> list[Location]:
    try:
        exported = torch.onnx.export(program, **{"dynamo": True, "verbose": False, **options})
    except Exception as error:
        raise UsageError(f"this model cannot be put into ONNX: {error!s:.2000}") from error
    assert exported is not None
    model = exported.model
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()  # stack traces, with this machine's paths and the model's source
    weights = [
        (value, value.const_value)
        for value in model.graph.initializers.values()
        if value.const_value is not None
    ]
    external = sum(tensor.nbytes for _, tensor in weights) > min(external_bytes, MAX_GRAPH_BYTES)
    with external_weights.replacing(location, "data") as beside:
        if external:
            with create_file(beside, key) as writer:
                offset = 0
                for value, tensor in weights:
                    if tensor.nbytes > _INLINE_BYTES:
                        padding = bytes(-tensor.nbytes % _ALIGNMENT)
                        writer.write([memoryview(tensor.tobytes()), memoryview(padding)])
                        value.const_value = ir.ExternalTensor(
                            beside.name,
                            offset,
                            tensor.nbytes,
                            tensor.dtype,
                            shape=ir.Shape(tensor.shape.numpy()),
                            name=str(value.name),
                        )
                        offset += tensor.nbytes + len(padding)
        with create_file(location, key) as writer:
            writer.write([memoryview(ir.to_proto(model).SerializeToString())])
    return [location, beside][: 1 + external]


class OnnxModule(nn.Module):
    """Takes tensors by position or by name, and returns one tensor or a tuple. `session` is onnxruntime's."""

    def __init__(self, data: bytearray, location: Location, key: bytes | None) -> None:
        super().__init__()
        try:
            graph = onnx.load_model_from_string(bytes(data)).graph
        except Exception as error:
            raise CorruptCheckpointError(
                "this is neither a torch.export archive nor ONNX", path=location
            ) from error
        names = sorted({e.value for t in graph.initializer for e in t.external_data if e.key == "location"})
        weights = [external_weights.read_all(external_weights.beside(location, name), key) for name in names]
        options = onnxruntime.SessionOptions()
        try:
            if names:  # from memory, so that no plain copy of encrypted weights reaches a disk
                options.add_external_initializers_from_files_in_memory(
                    names, weights, list(map(len, weights))
                )
            providers = [p for p in onnxruntime.get_available_providers() if p.startswith(("CUDA", "CPU"))]
            self.session = onnxruntime.InferenceSession(bytes(data), options, providers=providers)
        except Exception as error:
            raise CorruptCheckpointError(
                f"onnxruntime cannot load it: {error!s:.500}", path=location
            ) from error

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        names = [one.name for one in self.session.get_inputs()]
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            raise UsageError(f"the model takes {names}, and got {len(args)} by position and {list(kwargs)}")
        try:
            results = self.session.run(None, {name: t.detach().cpu().numpy() for name, t in given.items()})
        except Exception as error:
            raise UsageError(f"onnxruntime cannot run the model on these inputs: {error!s:.500}") from error
        return torch.from_numpy(results[0]) if len(results) == 1 else tuple(map(torch.from_numpy, results))
