"""The loss over a plane in weight space, drawn around the path that training took."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from endospore.api.loading import load
from endospore.errors import UsageError
from endospore.formats.untrusted import parse_json, read_document
from endospore.pytorch.data.batches import to_device
from endospore.pytorch.state.modules import name_cleaner
from endospore.storage.locate import locate
from endospore.tensors.dtypes import Array
from endospore.train.checks import needs, require_count
from endospore.train.data_parallel import is_parallel
from endospore.train.evaluation import evaluating, samples_in
from endospore.train.objective import Objective
from endospore.train.summary.record import SummaryRecord

_MARGIN = 0.25
_SETTINGS = "landscape/settings.json"


@dataclass(frozen=True)
class Landscape:
    """`loss[i, j]` is the loss at `x[j]`, `y[i]`. `path` has the place of each of `points` in that plane."""

    picture: Path
    x: Array
    y: Array
    loss: Array
    points: list[int]
    path: Array


class LandscapeSettings(msgspec.Struct, frozen=True):
    """The settings of `gen_landscapes`, as a collector keeps them beside the weights."""

    intervals: tuple[tuple[int, ...], ...] = ()
    landscape_size: int = 40
    num_samples: int = 2048
    train: bool = True
    result: bool = True

    def __post_init__(self) -> None:
        if type(self.landscape_size) is not int or not 3 <= self.landscape_size <= 256:
            raise UsageError(f"landscape_size must be from 3 to 256, not {self.landscape_size!r}.")
        require_count("num_samples", self.num_samples, least=1)

    def keep(self, summary_dir: Path) -> None:
        locate(summary_dir / _SETTINGS).write_bytes(msgspec.json.encode(self))


def weights_path(summary_dir: Path, point: int) -> Path:
    """Where `SummaryCollector` keeps the weights after a step or an epoch."""
    return summary_dir / "landscape" / f"weights-{point}.safetensors"


class SummaryLandscape:
    """Draws from the weights that a `SummaryCollector` with `collect_landscape` has kept in a folder."""

    def __init__(self, summary_dir: str | Path) -> None:
        self._folder = Path(summary_dir)

    def gen_landscapes(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        *,
        intervals: Sequence[Sequence[int]] | None = None,
        landscape_size: int = 40,
        num_samples: int = 2048,
        train: bool = True,
        result: bool = True,
    ) -> list[Landscape]:
        """Draw each landscape as a PNG file and as a summary. The model is left as it is.

        With `train`, each interval of three points or more gets the plane of its two principal directions;
        by default all points are one interval. With `result`, the last point gets a random plane, scaled
        to its filters. Each takes `landscape_size` squared passes over `num_samples` samples.
        """
        with needs("matplotlib", "a landscape"):
            import matplotlib  # noqa: F401 (found missing before the long work, not after it)
        LandscapeSettings(landscape_size=landscape_size, num_samples=num_samples)
        if is_parallel(model):
            raise UsageError(
                "a landscape is drawn by one process. Pass a model that is not wrapped or sharded."
            )
        kept = self._points()
        intervals = [sorted(set(points)) for points in intervals or [kept]] if train else []
        if not kept or any(len(points) < 3 or not {*points} <= {*kept} for points in intervals):
            raise UsageError(f"an interval needs three or more of the points kept in {self._folder}: {kept}.")
        found = []
        with evaluating(model, loader), SummaryRecord(self._folder) as record:
            record.listens = False
            surface = _Surface(model, Objective(loss_fn=loss_fn), loader, num_samples)
            for points in [*intervals, *[kept[-1:]] * result]:
                name = f"train-{points[0]}-{points[-1]}" if len(points) > 1 else "result"
                states = (load(weights_path(self._folder, point)) for point in points)
                x, y, loss, path = surface.survey(states, landscape_size)
                found.append(Landscape(self._folder / "landscape" / f"{name}.png", x, y, loss, points, path))
                record.add_value("image", f"landscape/{name}", _draw(found[-1]))
            record.record(kept[-1])
        return found

    def gen_collected(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
    ) -> list[Landscape]:
        """`gen_landscapes`, with the intervals and the settings that were in `collect_landscape`."""
        file, what = locate(self._folder / _SETTINGS), "landscape's settings"
        drawing = parse_json(read_document(file, what), LandscapeSettings, what, file)
        return self.gen_landscapes(model, loader, loss_fn, **msgspec.structs.asdict(drawing))

    def clean_ckpt(self) -> None:
        """Delete the weights and the settings that were kept. The pictures stay."""
        (self._folder / _SETTINGS).unlink(missing_ok=True)
        for point in self._points():
            weights_path(self._folder, point).unlink()

    def _points(self) -> list[int]:
        names = (path.name for path in (self._folder / "landscape").glob("*"))
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(r"weights-(\d+)\.safetensors", name)))


class _Surface:
    """Measures a model's loss on a fixed set of batches, at a grid of points in weight space."""

    def __init__(self, model: nn.Module, objective: Objective, loader: Iterable[Any], samples: int) -> None:
        self._model, self._objective, self._clean = model, objective, name_cleaner(model)
        self._parameters = dict(model.named_parameters())
        self._device = next(model.parameters()).device
        self._batches: list[Any] = []
        self._samples = 0
        for batch in itertools.takewhile(lambda _: self._samples < samples, loader):
            self._batches.append(to_device(batch, self._device))
            self._samples += samples_in(batch)
        if not self._batches:
            raise UsageError("the loader gave no batch to measure the loss with.")

    def survey(self, states: Iterable[dict[str, Any]], size: int) -> tuple[Array, Array, Array, Array]:
        """The axes, the losses and the path, in a plane through the last state."""
        points = []
        for last in states:
            points.append(parameters_to_vector(last[self._clean(name)].float() for name in self._parameters))
        centre, moves = points[-1], torch.stack(points) - points[-1]
        if len(points) > 1:
            directions = torch.linalg.svd(moves, full_matrices=False).Vh[:2]
            path = moves @ directions.T
            low, high = path.amin(0), path.amax(0)
            margin = (_MARGIN * (high - low)).clamp(min=1e-6)
            low, high = low - margin, high + margin
        else:
            directions, path = self._random_directions(centre), torch.zeros(1, 2)
            low, high = -torch.ones(2), torch.ones(2)
        x, y = (np.linspace(float(a), float(b), size) for a, b in zip(low, high, strict=True))
        buffers = {
            n: last[self._clean(n)].to(self._device)
            for n, _ in self._model.named_buffers()
            if self._clean(n) in last
        }
        centre, (across, up) = centre.to(self._device), directions.to(self._device)
        loss = [[self._loss(centre + a * across + b * up, buffers) for a in x.tolist()] for b in y.tolist()]
        return x, y, np.array(loss), path.numpy()

    def _random_directions(self, centre: torch.Tensor) -> torch.Tensor:
        """Each filter moves in proportion to its own size, and biases stay, so that models compare."""
        generator, parts = torch.Generator().manual_seed(0), []
        for weight in self._unflattened(centre).values():
            rows = weight.flatten(1).float() if weight.ndim > 1 else torch.zeros(1, weight.numel())
            draws = nn.functional.normalize(torch.randn(2, *rows.shape, generator=generator), dim=2)
            parts.append((draws * rows.norm(dim=1, keepdim=True)).flatten(1))
        return torch.cat(parts, 1)

    def _unflattened(self, vector: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = vector.split([parameter.numel() for parameter in self._parameters.values()])
        pairs = zip(self._parameters.items(), parts, strict=True)
        return {name: part.view(parameter.shape).to(parameter.dtype) for (name, parameter), part in pairs}

    def _loss(self, vector: torch.Tensor, buffers: dict[str, torch.Tensor]) -> float:
        state = self._unflattened(vector) | buffers

        def model(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self._model, state, args, kwargs)

        losses = (float(self._objective(model, batch).loss) * samples_in(batch) for batch in self._batches)
        return sum(losses) / self._samples


def _draw(landscape: Landscape) -> Array:
    """Write the picture, and return its pixels with the channels first."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    canvas: Any = FigureCanvasAgg(figure)
    flat = figure.add_subplot(1, 2, 1)
    solid: Any = figure.add_subplot(1, 2, 2, projection="3d")
    loss = np.ma.masked_invalid(landscape.loss)
    figure.colorbar(flat.contourf(landscape.x, landscape.y, loss, levels=30), label="loss")
    flat.plot(*landscape.path.T, "o-", color="white", markersize=4)
    for index in {0, len(landscape.points) - 1}:
        label = str(landscape.points[index])
        flat.annotate(label, landscape.path[index], (5, 5), textcoords="offset points", color="white")
    solid.plot_surface(*np.meshgrid(landscape.x, landscape.y), loss, cmap="viridis")
    solid.locator_params(nbins=4)
    kind = "principal" if len(landscape.points) > 1 else "random"
    flat.set(xlabel=f"first {kind} direction", ylabel=f"second {kind} direction")
    canvas.print_png(landscape.picture)
    return np.asarray(canvas.buffer_rgba())[..., :3].transpose(2, 0, 1)
