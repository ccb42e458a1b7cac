"""Checking a sample of a loop's steps for silent corruption."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from endospore.diagnostics.sdc import checksums, replica_check
from endospore.diagnostics.sdc.findings import Corruption, SdcConfig
from endospore.errors import UsageError
from endospore.pytorch.state import replicas
from endospore.pytorch.tracing import matmuls

_MOST_A_STEP = 8  # A broken device fails every product, and each failure is costly to examine.

_log = logging.getLogger("endospore")


def sdc_detect(model: nn.Module, *optimizers: Optimizer, config: SdcConfig | None = None) -> Detector:
    """Watch a plain training loop for silent corruption. A `Job` does so by `RecoveryConfig(sdc=...)`.

    Example:
        detector = sdc_detect(model, optimizer)
        for batch in loader:
            optimizer.zero_grad()
            with detector.step() as found:
                model(batch).backward()
            if found:
                raise SystemExit(str(found[0]))
            optimizer.step()
    """
    return Detector(model, *optimizers, config=config)


class Detector:
    """Checks steps, and changes none of their results.

    Attributes:
        findings: Everything that has been found, oldest first.
    """

    findings: list[Corruption]

    def __init__(self, model: nn.Module, *optimizers: Optimizer, config: SdcConfig | None = None) -> None:
        if not isinstance(model, nn.Module) or not all(isinstance(one, Optimizer) for one in optimizers):
            raise UsageError("a detector of corruption takes a module, and then its optimizers.")
        self.findings = []
        self._names, self._optimizers = replicas.plain_names(model), optimizers
        self._config = config or SdcConfig()
        self._steps = 0

    @contextlib.contextmanager
    def step(self) -> Iterator[list[Corruption]]:
        """Wrap a step's forward and backward passes, on every rank. Afterwards the list has its findings.

        Only the rank that computed a wrong product learns of it. All ranks learn of replicas that differ.
        """
        self._steps += 1
        due, found = self._steps % self._config.every == 0, list[Corruption]()
        with (
            watch_matmuls(self._names, found.append)
            if due and self._config.matmuls
            else contextlib.nullcontext()
        ):
            yield found
        if due and self._config.replicas:
            found += compare_replicas(self._names, self._optimizers, replicas.ddp_replicas(self._names))
        for finding in found:
            _log.error("endospore: silent corruption in step %d on %s", self._steps, finding)
        self.findings += found


def compare_replicas(
    names: Mapping[nn.Module, str], optimizers: Iterable[Optimizer], by_ddp: Mapping[int, tuple[int, ...]]
) -> list[Corruption]:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return []
    return replica_check.compare_replicas(replicas.replicated(names, optimizers, by_ddp))


def watch_matmuls(
    names: Mapping[nn.Module, str], report: Callable[[Corruption], object]
) -> contextlib.AbstractContextManager[None]:
    locator, left = matmuls.ModuleLocator(), _MOST_A_STEP

    def inspect(product: matmuls.Product) -> None:
        nonlocal left
        module, backward = locator.here()
        if not (left and (wrong := checksums.verify(product))):
            return
        left -= 1
        layer = "outside any module" if module is None else names.get(module) or type(module).__name__
        detail = (
            f"{product.name} in the {'backward' if backward else 'forward'} pass on {product.result.device} "
            f"gave {wrong.value:.6g} for {wrong.expected:.6g} at {list(wrong.place)}, and was "
            f"{'wrong again' if wrong.repeats else 'right'} when repeated"
        )
        report(Corruption(kind="matmul", ranks=(this_rank(),), layer=layer, detail=detail))

    return matmuls.watch(inspect)


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0
