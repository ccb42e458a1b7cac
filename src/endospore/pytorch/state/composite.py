"""Sparse, quantized and nested tensors as records of dense parts, and back. `docs/format.md` lists them."""

from __future__ import annotations

import math
from typing import Any

import torch

from endospore.errors import CorruptCheckpointError
from endospore.tensors.tree import ObjectNode

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_SPARSE = {
    str(layout).removeprefix("torch."): layout
    for layout in (torch.sparse_coo, torch.sparse_csc, torch.sparse_bsc, *_BY_ROW)
}
_QUANTIZED = ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")


def kind_of(tensor: torch.Tensor) -> str | None:
    """The kind of record that stores a tensor, or None if it needs none or has none."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if tensor.layout is not torch.strided:
        return "sparse" if tensor.layout in _SPARSE.values() and not tensor.is_meta else None
    return "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else None


def take_apart(tensor: torch.Tensor) -> ObjectNode:
    """The record of a tensor that has a `kind_of`, holding live tensors and plain values."""
    tensor = tensor.detach()
    items: dict[str, Any]
    if tensor.is_nested:
        items = {"values": tensor.values(), "sizes": tensor._nested_tensor_size()}
        return ObjectNode(
            "nested",
            items
            | {
                "strides": tensor._nested_tensor_strides(),
                "offsets": tensor._nested_tensor_storage_offsets(),
            },
        )
    size = tuple(tensor.shape)
    if tensor.is_quantized:
        items = {"dtype": str(tensor.dtype).removeprefix("torch."), "size": size, "values": tensor.int_repr()}
        if tensor.qscheme() == torch.per_tensor_affine:
            return ObjectNode(
                "quantized", items | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
            )
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return ObjectNode(
            "quantized",
            items | {"scale": scale, "zero_point": zero_point, "axis": tensor.q_per_channel_axis()},
        )
    items = {"layout": str(tensor.layout).removeprefix("torch."), "size": size}
    if tensor.layout is torch.sparse_coo:
        items |= {
            "indices": tensor._indices(),
            "values": tensor._values(),
            "coalesced": tensor.is_coalesced(),
        }
    else:
        by_row = tensor.layout in _BY_ROW
        items["compressed_indices"] = tensor.crow_indices() if by_row else tensor.ccol_indices()
        items["indices"] = tensor.col_indices() if by_row else tensor.row_indices()
        items["values"] = tensor.values()
    return ObjectNode("sparse", items)


def put_together(record: ObjectNode) -> torch.Tensor:
    """The tensor of a record that holds tensors. They come from a file, so every index is checked."""
    build = {"sparse": _sparse, "quantized": _quantized, "nested": _nested, "meta": _meta}[record.kind]
    try:
        return build(record)
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise CorruptCheckpointError(f"a {record.kind} tensor is malformed: {error!s:.300}") from error


def _sparse(record: ObjectNode) -> torch.Tensor:
    layout, parts = _SPARSE[record["layout"]], (record["indices"], record["values"], record["size"])
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=record["coalesced"], check_invariants=True)
    return torch.sparse_compressed_tensor(
        record["compressed_indices"], *parts, layout=layout, check_invariants=True
    )


def _quantized(record: ObjectNode) -> torch.Tensor:
    size, values = record["size"], record["values"].contiguous().reshape(-1).view(torch.uint8)
    if record["dtype"] not in _QUANTIZED or not 0 <= math.prod(size) <= 4 * len(values):
        raise ValueError("its type is unknown, or it has too few values")
    dtype, scale, zero_point = getattr(torch, record["dtype"]), record["scale"], record["zero_point"]
    if "axis" not in record:
        tensor = torch._empty_affine_quantized(size, scale=scale, zero_point=zero_point, dtype=dtype)
    elif record["axis"] >= 0 and scale.shape == zero_point.shape == (size[record["axis"]],):
        tensor = torch._empty_per_channel_affine_quantized(
            size, scales=scale, zero_points=zero_point, axis=record["axis"], dtype=dtype
        )
    else:
        raise ValueError("it does not have a scale for each channel")
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    if len(values) != len(memory) and "x" not in record["dtype"]:  # packed types may have padding
        raise ValueError("it has the wrong number of values")
    memory.zero_()[: len(values)] = values
    return tensor


def _nested(record: ObjectNode) -> torch.Tensor:
    values, sizes = record["values"].clone(), record["sizes"].tolist()  # so that its storage holds no more
    if sum(map(math.prod, sizes)) > values.numel():
        raise ValueError("it has too few values")
    places = zip(sizes, record["strides"].tolist(), record["offsets"].tolist(), strict=True)
    parts = [values.as_strided(*place) for place in places]
    return torch.nested.nested_tensor(parts, dtype=values.dtype)


def _meta(record: ObjectNode) -> torch.Tensor:
    return torch.empty(record["size"], dtype=record["dtype"], device="meta")


def describe(tensor: torch.Tensor) -> Any:
    """What must be equal for one such tensor to be copied into another."""
    shape = [tuple(part.shape) for part in tensor.unbind()] if tensor.is_nested else tuple(tensor.shape)
    layout = tensor.qscheme() if tensor.is_quantized else tensor.layout
    return f"{layout} {tensor.dtype} {shape}".replace("torch.", "")


def copy_into(live: torch.Tensor, value: torch.Tensor) -> None:
    """`copy_`, also where the two have different numbers of elements that are not zero."""
    with torch.no_grad():
        value = value.to(live.device)
        if live.layout not in (torch.strided, torch.sparse_coo):
            live.resize_as_sparse_(value)
        live.copy_(value)
