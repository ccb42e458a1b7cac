"""Verifying a matrix product against its operands with a checksum.

For a vector r of random signs, (A B) r must equal A (B r). That costs three passes over memory and no
product, and a wrong element shifts its row's sum by its whole error. The screen is tight, since a row that
fails it is only a suspect: it is computed again in float64, and held to what rounding can explain.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from endospore.pytorch.tracing.matmuls import Product, uses_short_floats

_CHUNK_ELEMENTS = 1 << 22  # What is widened at a time.
_FLOAT32_TINY = torch.finfo(torch.float32).tiny


class WrongElement(NamedTuple):
    """The first wrong element of a product, and whether the kernel gets the product wrong a second time."""

    place: tuple[int, ...]
    value: float
    expected: float
    repeats: bool = False


class _Precision(NamedTuple):
    wide: torch.dtype  # What kernels add up in.
    fine: float  # Its rounding step.
    coarse: float  # That of the operands and the result, if they are shorter.


def verify(product: Product) -> WrongElement | None:
    """Return the first element of a product that rounding cannot explain, or None if there is none."""
    wrong = _find_wrong(product)
    return wrong and wrong._replace(repeats=_find_wrong(product._replace(result=product.again())) is not None)


def _find_wrong(product: Product) -> WrongElement | None:
    precision = _precision(product.result)
    excess = _screen(product, precision)
    # A huge element makes its row's norm infinite, and a NaN fails both comparisons.
    least, most = torch.aminmax(excess)
    if most.item() <= 0 and least.item() > -math.inf:
        return None
    suspects = ~((excess <= 0) & excess.isfinite())
    for batch in [()] if excess.dim() == 1 else map(tuple, suspects.any(1).nonzero().tolist()):
        rows = suspects[batch].nonzero()[:, 0]
        for some in rows.split(max(1, _CHUNK_ELEMENTS // max(product.right.shape[-2:]))):
            if wrong := _examine(product, precision, batch, some):
                return wrong
    return None


def _precision(result: Tensor) -> _Precision:
    if result.dtype is torch.float64:
        return _Precision(torch.float64, 2.0**-52, 0.0)
    coarse = (
        uses_short_floats(result.device) if result.dtype is torch.float32 else torch.finfo(result.dtype).eps
    )
    return _Precision(torch.float32, 2.0**-23, coarse)


def _screen(product: Product, precision: _Precision) -> Tensor:
    """By how much each row's checksum is further off than rounding usually leaves it."""
    _, left, right, bias, alpha, beta, result, _ = product
    signs = _signs(result.shape[-1], precision.wide, result.device)
    error = _times(result, signs).sub_(_times(left, _times(right, signs)), alpha=alpha)
    if bias is not None:
        whole = bias if bias.shape[-1:] == signs.shape else bias.expand(*bias.shape[:-1], len(signs))
        error.sub_(_times(whole, signs), alpha=beta)
    usual = precision.coarse + precision.fine * (32 + 4 * math.sqrt(left.shape[-1]))
    return error.abs_().sub_(_row_norms(result, precision.wide), alpha=usual)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Each matrix of a batch times its vector, in the vector's precision."""
    if vector.dim() == 2:
        return torch.linalg.vecdot(matrix.to(vector.dtype), vector.unsqueeze(1))  # type: ignore[no-any-return]
    if matrix.dtype is vector.dtype:
        return matrix @ vector
    if matrix.numel() <= _CHUNK_ELEMENTS or matrix.dim() == 1:
        return matrix.to(vector.dtype) @ vector
    return torch.cat([part.to(vector.dtype) @ vector for part in _chunks(matrix)])


def _row_norms(matrix: Tensor, wide: torch.dtype) -> Tensor:
    if matrix.dtype is wide or matrix.numel() <= _CHUNK_ELEMENTS:
        return torch.linalg.vector_norm(matrix.to(wide), dim=-1)  # type: ignore[no-any-return]
    return torch.cat([torch.linalg.vector_norm(part.to(wide), dim=-1) for part in _chunks(matrix)])


def _chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, _CHUNK_ELEMENTS // matrix[0].numel()))  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(count), device="cpu")
    return (2 * bits - 1).to(device, dtype)


def _examine(
    product: Product, precision: _Precision, batch: tuple[int, ...], rows: Tensor
) -> WrongElement | None:
    left, right, depth = product.left[batch][rows].double(), product.right[batch], product.left.shape[-1]
    limits = torch.finfo(product.result.dtype)
    relative = precision.coarse + 4 * math.sqrt(depth) * precision.fine
    flushed = _FLOAT32_TINY / relative  # Kernels may take subnormal operands for zero.
    products, magnitudes = [], []
    for columns in right.split(max(1, _CHUNK_ELEMENTS // depth), dim=1):
        products.append(left @ (columns := columns.double()))
        magnitudes.append((left.abs() + flushed) @ (columns.abs() + flushed))
    expected, magnitude = (
        product.alpha * torch.cat(products, 1),
        abs(product.alpha) * torch.cat(magnitudes, 1),
    )
    if product.bias is not None:
        bias = product.beta * product.bias.expand_as(product.result)[batch][rows].double()
        expected, magnitude = expected + bias, magnitude + bias.abs()
    # Rounding errors mostly cancel, but they pile up in a sum of terms that are all alike.
    allowed = relative * magnitude + depth * precision.fine / 4 * expected.abs()
    allowed += depth * _FLOAT32_TINY + limits.tiny * limits.eps
    found = product.result[batch][rows].double()
    # Operands that are not finite, or that may overflow, excuse any result. That is the data's doing.
    wrong = ~((found - expected).abs() <= allowed) & (magnitude + allowed < limits.max)
    if not wrong.any():
        return None
    row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    return WrongElement(
        (*batch, int(rows[row]), column), float(found[row, column]), float(expected[row, column])
    )
