"""What generated functions call. It is copied into each generated package, which then needs only torch."""

from __future__ import annotations

import functools
import importlib
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

NO_MATCH = object()
BOOL = (bool, torch.SymBool)
FLOAT = (float, torch.SymFloat)
NUMBER = (*FLOAT, int, torch.SymInt, torch.SymBool)
_ELEMENTS: dict[str, Any] = {"float": FLOAT, "bool": BOOL, "number": NUMBER, "tensor": torch.Tensor}

to_int, to_float, to_bool = torch.sym_int, torch.sym_float, bool


def is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def all_are(value: object, element: str) -> bool:
    return isinstance(value, (tuple, list)) and all(
        is_int(item) if element == "int" else isinstance(item, _ELEMENTS[element]) for item in value
    )


def repeated(value: Any, count: int, long: int) -> Any:
    """Expand an integer to `count` copies. A sequence of length `long` drops its first two entries."""
    if is_int(value):
        return (value,) * count
    return value[2:] if long and isinstance(value, (tuple, list)) and len(value) == long else value


def binds(
    count: int,
    given: Mapping[str, Any],
    positional: Sequence[str],
    keywords: Sequence[str],
    required: Sequence[str],
) -> bool:
    """Whether `count` positional arguments and these keywords suit a signature."""
    known = all(name in keywords or name in positional[count:] for name in given)
    return known and all(name in given or name in positional[:count] for name in required)


def wrong_type(function: str, name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{function}(): {name} must be {expected}, not {_kind(value)}")


def no_overload(
    function: str, signatures: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TypeError:
    given = ", ".join([*map(_kind, args), *(f"{name}={_kind(value)}" for name, value in kwargs.items())])
    choices = "".join(f"\n  {function}{signature}" for signature in signatures)
    return TypeError(f"{function}() cannot take ({given}). It takes:{choices}")


def _kind(value: object) -> str:
    if isinstance(value, (tuple, list)) and value:
        return f"{type(value).__name__}[{' | '.join(sorted({type(item).__name__ for item in value}))}]"
    return type(value).__name__


def install_methods(methods: Mapping[str, Callable[..., Any]]) -> None:
    if taken := [
        name for name, method in methods.items() if getattr(torch.Tensor, name, method) is not method
    ]:
        raise AttributeError(
            f"torch.Tensor already has {', '.join(taken)}, so no method was installed. Rename them, or take "
            "`tensor` out of their interface."
        )
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)


class Library:
    """Registers a package's operators. `built` names an operator that its native library must have."""

    def __init__(
        self, namespace: str, package: str, file: str, *, fallbacks: str | None, built: str | None
    ) -> None:
        self._namespace, self._ops = namespace, getattr(torch.ops, namespace)
        self._fallbacks = fallbacks or ".".join([*package.split(".")[:-1], "fallbacks"])
        self._library = torch.library.Library(namespace, "FRAGMENT")
        if built and not hasattr(self._ops, built):
            folder = Path(file).parent
            for library in sorted(p for p in folder.glob("_native.*") if p.suffix in (".so", ".pyd", ".dll"))[
                :1
            ]:
                torch.ops.load_library(str(library))
            if not hasattr(self._ops, built):
                raise ImportError(
                    f"the native library of {package} is missing, or was built from an older specification. "
                    "Run `endospore opgen` with --build and the kernels' sources, or with --python-only."
                )

    def define(
        self,
        schema: str,
        fallback: str,
        *,
        positional: Sequence[str],
        defaults: Mapping[str, Any],
        native: bool = False,
        fake: str | None = None,
        differentiable: bool = True,
    ) -> Any:
        name = schema.partition("(")[0]
        function, _, label = name.partition(".")
        silent = schema.endswith("-> ()")
        python = self._deferred(fallback, positional, defaults, silent)
        if not native:
            self._library.define(schema, tags=torch.Tag.pt2_compliant_tag)
            self._library.impl(
                name, python if differentiable else _detached(python), "CompositeImplicitAutograd"
            )
            return getattr(getattr(self._ops, function), label or "default")
        operator = getattr(getattr(self._ops, function), label or "default")
        self._library.impl(name, python, "CompositeExplicitAutograd")
        shapes = self._deferred(fake, positional, defaults, silent) if fake else python
        torch.library.register_fake(operator, shapes, lib=self._library)
        if not differentiable:
            twin = _detached(operator)
        else:  # Autograd can follow a change in place only through the fallback's own operations.
            twin = python if "!" in schema else functools.partial(_record, operator, python)
        self._library.define(f"_autograd_{schema}")
        self._library.impl(f"_autograd_{name}", twin, "CompositeImplicitAutograd")
        return operator

    def _deferred(
        self, path: str, positional: Sequence[str], defaults: Mapping[str, Any], silent: bool
    ) -> Callable[..., Any]:
        """Import a function at its first call. The dispatcher leaves out defaults, so put them back."""
        home, _, name = path.rpartition(".")
        keywords = {key: value for key, value in defaults.items() if key not in positional}

        @functools.cache
        def find() -> Any:
            try:
                return getattr(importlib.import_module(home or self._fallbacks), name)
            except (ImportError, AttributeError) as error:
                raise ImportError(
                    f"{self._namespace} needs the function {name} of {home or self._fallbacks}: {error}"
                ) from error

        def call(*args: Any, **kwargs: Any) -> Any:
            result = find()(
                *args, *(defaults[key] for key in positional[len(args) :]), **{**keywords, **kwargs}
            )
            return None if silent else result  # It is natural to return what was changed in place.

        return call


def _detached(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _fill((args, kwargs), iter([tensor.detach() for tensor in _tensors((args, kwargs))]))
        return function(*args, **kwargs)

    return call


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (tuple, list, dict)):
        return [
            tensor
            for item in (value.values() if isinstance(value, dict) else value)
            for tensor in _tensors(item)
        ]
    return [value] if isinstance(value, torch.Tensor) else []


def _fill(value: Any, tensors: Any) -> Any:
    """Rebuild nested lists, tuples and dicts, with each tensor replaced by the next of `tensors`."""
    if isinstance(value, dict):
        return {key: _fill(item, tensors) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(_fill(item, tensors) for item in value)
    return next(tensors) if isinstance(value, torch.Tensor) else value


def _record(operator: Any, fallback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = _tensors((args, kwargs))
    # Forward mode and torch.func's transforms see only torch's own operations.
    if any(
        forward_ad.unpack_dual(t).tangent is not None or torch.func.debug_unwrap(t) is not t for t in tensors
    ):
        return fallback(*args, **kwargs)
    outline = _fill((args, kwargs), itertools.repeat(_PLACE))
    results: list[Any] = []

    def run(function: Callable[..., Any], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        some, named = _fill(outline, iter(given))
        result = function(*some, **named)
        results[:] = [_fill(result, itertools.repeat(_PLACE))]
        return _tensors(result)

    forward, again = functools.partial(run, operator), functools.partial(run, fallback)
    outputs = _Recorded.apply(forward, again, *tensors)  # type: ignore[no-untyped-call]
    return _fill(results[0], iter(outputs))


_PLACE = torch.empty(0, device="meta")


class _Recorded(torch.autograd.Function):
    """The native kernel forward. Backward runs the fallback again, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, native: Any, fallback: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.fallback = fallback
        ctx.save_for_backward(*tensors)
        return tuple(native(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        again, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        with torch.enable_grad():
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]  # one may be passed twice
            pairs = [
                pair for pair in zip(ctx.fallback(inputs), gradients, strict=True) if pair[0].requires_grad
            ]
        if not pairs:
            return (None,) * (2 + len(inputs))
        outputs, seeds = zip(*pairs, strict=True)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=again, allow_unused=True))
        return (None, None, *(next(found) if need else None for need in needed))
