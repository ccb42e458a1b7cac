"""Testing a device's arithmetic on computations whose answers are known.

The operands of the products are small whole numbers, so that every order of adding gives exactly the same,
and the answers come from NumPy's integer arithmetic, which uses other circuits.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from endospore.diagnostics.doctor.health import Faulty

_DEPTH = 256
_SIDE = 128
_GPU_TILES = 32
# The largest operand that the type, and TF32 in place of float32, adds up 256 products of without rounding.
_LARGEST = {torch.float64: 1 << 22, torch.float32: 255, torch.bfloat16: 1, torch.float16: 2}
_FUNCTIONS = ("exp", "log", "sqrt", "tanh", "sin", "reciprocal")


class _KnownAnswer(NamedTuple):
    name: str
    work: Callable[[], torch.Tensor]
    answer: torch.Tensor
    rtol: float = 0.0


def check_compute(device: torch.device, seconds: float) -> str:
    """Repeat the computations for about `seconds`. Returns a summary, or raises `Faulty` if one is wrong."""
    sums, began, rounds = list(_sums(device)), time.monotonic(), 0
    while rounds < 2 or time.monotonic() - began < seconds:
        for index, one in enumerate(sums):
            result = one.work()
            if not torch.equal(result, one.answer):
                _require_close(one, result)
                sums[index] = one._replace(answer=result, rtol=0.0)  # From now on, the same to the bit.
        rounds += 1
    return f"{rounds * len(sums):,} known answers"


def _require_close(one: _KnownAnswer, result: torch.Tensor) -> None:
    found, answer = result.double().flatten(), one.answer.double().flatten()
    wrong = (~torch.isclose(found, answer, rtol=one.rtol, atol=one.rtol)).nonzero()[:, 0]
    if len(wrong):
        more = f", and {len(wrong) - 1:,} more wrong elements" * (len(wrong) > 1)
        raise Faulty(f"{one.name} gave {found[wrong[0]].item()!r} for {answer[wrong[0]].item()!r}{more}")


def _sums(device: torch.device) -> Iterator[_KnownAnswer]:
    tiles = 1 if device.type == "cpu" else _GPU_TILES
    for dtype, largest in _LARGEST.items():
        if dtype is torch.float16 and device.type == "cpu":
            continue  # Most CPUs only imitate it.
        left, right, answer = (torch.tensor(part, device=device).to(dtype) for part in _product(largest))
        work = functools.partial(torch.mm, left.repeat(tiles, 1), right.repeat(1, tiles))
        name = f"a {str(dtype).removeprefix('torch.')} product"
        yield _KnownAnswer(name, work, answer.repeat(tiles, tiles))

    def placed(values: Any) -> torch.Tensor:
        return torch.tensor(values, device=device).repeat(tiles * tiles)

    draw = np.random.default_rng(0)
    reals, whole = draw.uniform(0.1, 4, 1 << 14).astype(np.float32), draw.integers(1 << 31, size=1 << 14)
    for name in _FUNCTIONS:
        answer = placed(getattr(np, name)(reals.astype(np.float64)).astype(np.float32))
        yield _KnownAnswer(name, functools.partial(getattr(torch, name), placed(reals)), answer, rtol=1e-5)
    integers = placed(whole)
    yield _KnownAnswer(
        "integer arithmetic", lambda: (integers * integers) % 65521, placed(whole * whole % 65521)
    )


@functools.cache
def _product(largest: int) -> tuple[Any, Any, Any]:
    left, right = np.random.default_rng(largest).integers(-largest, largest + 1, size=(2, _SIDE, _DEPTH))
    return left, np.ascontiguousarray(right.T), left @ right.T
