"""NumPy's arrays and scalars, from the calls that a pickle spells them as."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from endospore.formats.torch.pickles import PickleCall
from endospore.tensors.tensor_source import is_valid_shape

#: The function's own name is the one group.
FUNCTION = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(scalar|_reconstruct|_frombuffer)")


def numpy_value(call: PickleCall, function: str, as_bytes: Callable[[Any], bytes]) -> Any:
    """An array or a scalar of numbers, a `str` or a list of them, or None for any other type."""
    shape: Any
    axes, fortran = None, False
    if function == "scalar":
        shape, kind, data = (), call.args[0], call.args[1]
    elif function == "_reconstruct":
        _, shape, kind, fortran, data = call.state
    else:
        data, kind, shape, order, *rest = call.args
        fortran, axes = order == "F", rest[0] if order == "K" and rest else None
    code, order = kind.args[0], kind.state[1]
    if not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|U[1-9][0-9]{0,5}", code) or order not in (
        "<",
        ">",
        "|",
        "=",
    ):
        return None
    if (
        type(shape) is not tuple
        or not all(type(length) is int for length in shape)
        or not is_valid_shape(shape)
    ):
        raise ValueError("a NumPy array has an impossible shape")
    array = np.frombuffer(as_bytes(data), order + code)
    if array.size != math.prod(shape):
        raise ValueError("a NumPy array has the wrong number of elements")
    if array.dtype.kind == "U":
        if len(shape) > 1:
            return None
        codec = "utf-32-be" if order == ">" else "utf-32-le"
        texts = [item.tobytes().decode(codec).rstrip("\0") for item in array.view(f"V{array.itemsize}")]
        return texts if shape else texts[0]
    array = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(
        shape, order="F" if fortran else "C"
    )
    return array[()] if function == "scalar" else array if axes is None else array.transpose(axes)
