"""The metrics of MindSpore that torchmetrics lacks, or defines otherwise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.functional import pairwise_cosine_similarity, pairwise_linear_similarity
from torchmetrics.text import BLEUScore
from torchmetrics.utilities import dim_zero_cat

from endospore.errors import UsageError
from endospore.train.checks import require_choice, require_count
from endospore.train.metrics.input_formats import IGNORED, NO_DATA, alike, as_float, classes_second

_NORMS = {"euclidean": 2.0, "chessboard": math.inf, "taxicab": 1.0}
_PAIRS_AT_ONCE = 1 << 24


def auc(x: Any, y: Any, reorder: bool = False) -> float:
    """The area under a curve, by the trapezoid rule. Unless it is to be reordered, `x` must be monotonic."""
    x, y = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in (x, y))
    if len(x) != len(y) or len(x) < 2:
        raise UsageError(f"a curve needs two points or more, not {len(x)} of x and {len(y)} of y.")
    if reorder:
        x, y = torch.tensor(sorted(zip(x.tolist(), y.tolist(), strict=True)), dtype=torch.float64).T
    rises, falls = bool((x.diff() > 0).any()), bool((x.diff() < 0).any())
    if rises and falls:
        raise UsageError("x neither rises nor falls throughout. Pass reorder=True.")
    return float(torch.trapezoid(y, x)) * (-1 if falls else 1)


class _SampleMean(Metric):
    """The mean of a score that each sample has by itself."""

    full_state_update = False
    total: torch.Tensor
    count: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(()), "sum")
        self.add_state("count", torch.zeros((), dtype=torch.long), "sum")

    def _add(self, scores: torch.Tensor) -> None:
        self.total, self.count = self.total + scores.sum().to(self.total.device), self.count + len(scores)

    def compute(self) -> torch.Tensor:
        if not self.count:
            raise UsageError(NO_DATA)
        return self.total / self.count


class SummedError(_SampleMean):
    """The mean over samples of `sum(abs(prediction - target) ** power)`: MindSpore's MAE and MSE."""

    def __init__(self, power: int) -> None:
        super().__init__()
        self._power = power

    def update(self, prediction: Any, target: Any) -> None:
        samples = len(torch.atleast_1d(torch.as_tensor(target)))
        errors = torch.sub(*alike(prediction, target)).abs().pow(self._power)
        self._add(errors.reshape(samples, -1).sum(1))


class Perplexity(_SampleMean):
    """Perplexity of scores whose last dimension is the classes.

    With `from_logits=None`, scores that all lie from 0 to 1 are taken for probabilities, and others for
    logits.
    """

    def __init__(self, ignore_label: int | None = None, *, from_logits: bool | None = None) -> None:
        super().__init__()
        self._ignored, self._from_logits = IGNORED if ignore_label is None else ignore_label, from_logits

    def update(self, prediction: Any, target: Any) -> None:
        scores, labels = as_float(prediction), torch.as_tensor(target).flatten().long()
        if scores.shape[:-1].numel() != len(labels):
            raise UsageError(f"scores of shape {tuple(scores.shape)} do not fit {len(labels)} labels.")
        kept = (labels != IGNORED) & (labels != self._ignored)
        scores, labels = scores.reshape(len(labels), -1)[kept], labels[kept]
        logits = self._from_logits
        if logits is None:
            logits = not ((scores >= 0) & (scores <= 1)).all() or not scores.any(1).all()
        logs = scores.log_softmax(1) if logits else scores.clamp(min=1e-10).log()
        self._add(functional.nll_loss(logs, labels, reduction="none"))

    def compute(self) -> torch.Tensor:
        return super().compute().exp()


class Bleu(BLEUScore):
    """BLEU as MindSpore smooths it: one is added to the unigram counts too, unlike in torchmetrics."""

    def compute(self) -> torch.Tensor:
        score = super().compute()
        if not self.smooth or not score:
            return score
        found, tried = self.numerator[0], self.denominator[0]
        smoothed: torch.Tensor = score * ((found + 1) / (tried + 1) * tried / found) ** (1 / self.n_gram)
        return smoothed


class Dice(_SampleMean):
    """The soft Dice coefficient of probabilities and a mask of the same shape."""

    def __init__(self, smooth: float = 1e-5) -> None:
        super().__init__()
        self._smooth = smooth

    def update(self, prediction: Any, target: Any) -> None:
        first, second = (values.reshape(len(values), -1) for values in alike(prediction, target))
        self._add(2 * (first * second).sum(1) / ((first.square() + second.square()).sum(1) + self._smooth))


class SurfaceDistance(_SampleMean):
    """A summary of the distances between the edges of two masks. It is infinite if only one is empty.

    `update(prediction, target, label)` takes one pair of label maps, of any number of dimensions. Without a
    label, maps of three dimensions or more are batches, and the prediction may be scores.

    Args:
        summarise: Gets the distances from the prediction's edge to the target's, and those back.
        crop: Drop each dimension in which the two masks together are one element thick.
    """

    def __init__(
        self,
        summarise: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        distance_metric: str = "euclidean",
        label: int = 1,
        *,
        crop: bool = False,
    ) -> None:
        super().__init__()
        require_choice("distance_metric", distance_metric, _NORMS)
        self._summarise, self._norm = summarise, _NORMS[distance_metric]
        self._label, self._crops = label, crop

    def update(self, prediction: Any, target: Any, label: float | None = None) -> None:
        prediction, target = torch.as_tensor(prediction), torch.as_tensor(target)
        if label is not None and prediction.shape != target.shape:
            shapes = f"{tuple(prediction.shape)} and {tuple(target.shape)}"
            raise UsageError(f"with a label, the inputs are two label maps of one shape, not {shapes}.")
        if prediction.shape != target.shape:
            prediction, target = classes_second(prediction, target)
            prediction = prediction.argmax(1)
        elif label is not None or target.ndim < 3:
            prediction, target = prediction[None], target[None]
        wanted = self._label if label is None else label
        masks = [maps if maps.dtype == torch.bool else maps == wanted for maps in (prediction, target)]
        if label is not None and not any(mask.any() for mask in masks):
            raise UsageError(f"the label {label!r} is in neither the prediction nor the target.")
        self._add(torch.tensor([self._score(*pair) for pair in zip(*masks, strict=True)]))

    def _score(self, first: torch.Tensor, second: torch.Tensor) -> float:
        if not (first.any() and second.any()):
            return math.inf if first.any() or second.any() else 0.0
        if self._crops:
            low, high = (first | second).nonzero().aminmax(dim=0)
            box = tuple(slice(start, last + 1) for start, last in zip(low, high, strict=True))
            first, second = (torch.atleast_1d(mask[box].squeeze()) for mask in (first, second))
        ours, theirs = _edge(first), _edge(second)
        return float(self._summarise(self._nearest(ours, theirs), self._nearest(theirs, ours)))

    def _nearest(self, points: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        parts = points.split(max(1, _PAIRS_AT_ONCE // len(others)))
        exact = "donot_use_mm_for_euclid_dist"
        return torch.cat([torch.cdist(part, others, self._norm, exact).amin(1) for part in parts])


def _edge(mask: torch.Tensor) -> torch.Tensor:
    """The coordinates of a mask's elements that have a neighbour outside it."""
    padded = functional.pad(mask, (1, 1) * mask.ndim)
    inner = padded.clone()
    for dim, shift in itertools.product(range(mask.ndim), (-1, 1)):
        inner &= padded.roll(shift, dim)
    return (padded & ~inner).nonzero().float()


class CosineSimilarity(Metric):
    """The similarities among all the rows that it has been given. It ignores any second input."""

    full_state_update = False
    rows: list[torch.Tensor]

    def __init__(
        self,
        similarity: Literal["cosine", "dot"] = "cosine",
        reduction: Literal["none", "sum", "mean"] = "none",
        zero_diagonal: bool = True,
    ) -> None:
        super().__init__()
        require_choice("similarity", similarity, ("cosine", "dot"))
        require_choice("reduction", reduction, ("none", "sum", "mean"))
        self._measure = pairwise_cosine_similarity if similarity == "cosine" else pairwise_linear_similarity
        self._reduction, self._zero_diagonal = reduction, zero_diagonal
        self.add_state("rows", [], "cat")

    def update(self, rows: Any, *_: Any) -> None:
        self.rows.append(as_float(rows))

    def compute(self) -> torch.Tensor:
        return self._measure(dim_zero_cat(self.rows), None, self._reduction, self._zero_diagonal)


class OcclusionSensitivity(Metric):
    """How far a class's score falls as each part of an image is hidden: `update(model, image, label)`.

    The image has a batch dimension of 1. The result has its other dimensions, less those of length 1.

    Args:
        margin: What is hidden begins this far before a place and ends just short of this far after it, in
            every dimension, the channels too. A list has a margin for each.
        b_box: The first and the last place to try in each dimension, with -1 for no limit.
    """

    full_state_update = False
    maps: list[torch.Tensor]

    def __init__(
        self,
        pad_val: float = 0.0,
        margin: int | Sequence[int] = 2,
        n_batch: int = 128,
        b_box: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self._margins = list(margin) if isinstance(margin, Sequence) else [margin]
        for one in self._margins:
            require_count("margin", one, least=1)
        require_count("n_batch", n_batch, least=1)
        self._fill, self._batch, self._box = pad_val, n_batch, b_box
        self.add_state("maps", [], "cat")

    @torch.no_grad()
    def update(self, model: Any, image: Any, label: Any = None) -> None:
        if not callable(model) or label is None:
            raise UsageError("occlusion_sensitivity takes a model, an image and a label. Call it yourself.")
        image, label = as_float(image), int(torch.as_tensor(label))
        if len(image) != 1 or len(self._margins) not in (1, image.ndim - 1):
            raise UsageError(
                f"expected a batch of one image, and one margin or one for each of its dimensions; got the "
                f"shape {tuple(image.shape)} and the margins {self._margins}."
            )
        ranges = self._ranges(image.shape[1:])
        places = list(itertools.product(*ranges))
        scores = [
            model(torch.cat([self._hidden(image, place) for place in places[at : at + self._batch]]))
            for at in range(0, len(places), self._batch)
        ]
        fall = model(image)[0, label] - torch.cat(scores)[:, label]
        self.maps.append(fall.reshape(1, *map(len, ranges)))

    def _ranges(self, shape: Sequence[int]) -> list[range]:
        box = [-1] * 2 * len(shape) if self._box is None else self._box
        ranges = [
            range(max(0, first), length if last < 0 else last + 1)
            for first, last, length in zip(box[::2], box[1::2], shape, strict=False)
            if last < length
        ]
        if len(box) != 2 * len(shape) or len(ranges) != len(shape) or not all(ranges):
            raise UsageError(f"b_box needs a first and a last place in each of {tuple(shape)}, not {box}.")
        return ranges

    def _hidden(self, image: torch.Tensor, place: Sequence[int]) -> torch.Tensor:
        image, margins = image.clone(), itertools.cycle(self._margins)
        window = [slice(max(0, at - by), at + by) for at, by in zip(place, margins, strict=False)]
        image[slice(None), *window] = self._fill
        return image

    def compute(self) -> torch.Tensor:
        if not len(self.maps):
            raise UsageError(NO_DATA)
        return dim_zero_cat(self.maps).mean(0).squeeze()
