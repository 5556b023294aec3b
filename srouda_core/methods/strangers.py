"""Finds target images of no known class, without labels. Each gets a strangeness between 0 and 1.

Both ways judge an image together with its neighbours, and both stand down where the whole target looks foreign.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.appearance import uniform
from ..data.augment import augment
from ..data.shards import ImageSet
from ..hardware import chunk_size
from ..models.classifier import evaluating
from .base import Batches, Setup, Step
from .neighbours import CHUNK, MOST_IMAGES, Neighbours
from .teachers.erm import ERM

NEIGHBOURS = 10

# With pretrained features. Likeness to the nearest class is a share of that which the best tenth of the target has.
STRANGE_FROM_AFAR, SURELY_STRANGE, STRANGE_AMONG_MANY, SOFTNESS = 0.12, 0.3, 0.43, 0.03
OF_ITS_CLASS = 0.45  # from afar, a stranger is also under this share of the likeness that its nearest class reaches
STRAYS, MANY = 0.15, 0.25  # shares of the target that are surely strange; known classes alone can make the first
FAR, NEAR = 0.4, 0.45  # cosines between the domains' means; from afar, a known class too can be very unlike its source

# With a small network.
DETECTOR_BATCH = 48
CENSUS, MANY_IMAGES = 4096, 12_000  # neighbours cost the square of the images, so many get coarser features
FAMILIAR = 0.4  # the share of the target that the detector learns as known, so that its look is no sign
OUTLIER_WEIGHT = 0.5
ODD, SURELY_ODD, ALL_ODD = 0.38, 0.52, 0.3


def _ramp(values: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)


def far_from_every_class(source: Tensor, labels: Tensor, target: Tensor, classes: int) -> Tensor:
    """From the features of both domains."""
    source, target = F.normalize(source[:MOST_IMAGES].float()), target[:MOST_IMAGES].float()
    graph, target, labels = Neighbours(target, NEIGHBOURS), F.normalize(target), labels[:MOST_IMAGES].to(source.device)
    sizes = labels.bincount(minlength=classes)
    centroids = (source.new_zeros(classes, source.shape[1]).index_add_(0, labels, source) / sizes[:, None])[sizes > 0]

    def likeness(images: Tensor, centred: float) -> tuple[Tensor, Tensor]:
        ours, theirs = (
            F.normalize(images - centred * target.mean(0)),
            F.normalize(centroids - centred * centroids.mean(0)),
        )
        best = [(chunk @ theirs.T).max(1) for chunk in ours.split(CHUNK)]
        return torch.cat([part.values for part in best]), torch.cat([part.indices for part in best])

    # A domain's mean is its look only as far as it holds many classes.
    smooth = graph.spread(target)
    shares = likeness(smooth, 0)[1].bincount() / len(target)
    nearest, its_class = likeness(smooth, 1 - float(shares.square().sum()))
    nearest = (nearest / nearest.quantile(0.9).clamp(min=1e-6)).clamp(min=1e-6)
    # Each image weighs as its likeness, so that a class's best matches set its level.
    level = its_class.bincount(nearest.square())[its_class] / its_class.bincount(nearest)[its_class]
    from_afar = (OF_ITS_CLASS * level).clamp(max=STRANGE_FROM_AFAR)
    plenty = _ramp((nearest < SURELY_STRANGE).float().mean(), STRAYS, MANY)
    closeness = _ramp(F.cosine_similarity(target.mean(0), centroids.mean(0), 0), FAR, NEAR)
    limit = SURELY_STRANGE + plenty * (STRANGE_AMONG_MANY - SURELY_STRANGE)
    return _ramp(from_afar + closeness * (limit - from_afar) - nearest, -SOFTNESS, SOFTNESS)


def made_up_outliers(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Turned and mirrored images, and halves of two joined. Also which of them are not two of one class."""
    line, angle = torch.linspace(-1, 1, images.shape[-1], device=images.device), uniform(images, 0, math.tau)
    halves = (8 * (angle.cos() * line + angle.sin() * line[:, None] + uniform(images, -0.15, 0.15))).sigmoid()
    outliers, counts, size = images.lerp(images.roll(1, 0), halves), labels != labels.roll(1), len(images) // 8
    changed = (images.rot90(1, (2, 3)), images.rot90(3, (2, 3)), images.flip(2), images.flip(3), images.flip(2, 3))
    for number, each in enumerate(changed):
        part = slice(number * size, (number + 1) * size)
        outliers[part] = each[part]
        counts[part].fill_(True)
    return outliers, counts


class OutlierExposure(ERM):
    """A network with one more class, for made-up outliers. A teacher that has adapted takes strangers for its own."""

    familiar: Tensor
    familiar_labels: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model, self.data = setup.model, setup.data
        self.net, self.streams = (
            setup.model.network,
            {"source": self.streams["source"]._replace(batch=2 * DETECTOR_BATCH)},
        )
        self.familiar = self.familiar_labels = torch.empty(0)

    def _passes(self, images: ImageSet, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """For the first images: the chance of an outlier, the best known class, and features that keep the shape."""
        parts, network = [], self.model.network
        stages = list(network.backbone.children())
        middle = [place for place, layer in enumerate(stages) if isinstance(layer, nn.ReLU)][-2] + 1
        with torch.no_grad(), evaluating(self.net):
            for chunk in torch.arange(min(most, len(images))).split(chunk_size(images.shards[0])):
                maps = nn.Sequential(*stages[:middle])(
                    network.normalise(self.model.pooled(images.batch(chunk, network.mean.device).images))
                )
                logits = network.head(nn.Sequential(*stages[middle:])(maps))
                parts.append(
                    (
                        logits.softmax(1)[:, -1],
                        logits[:, :-1].argmax(1),
                        F.adaptive_avg_pool2d(maps, 4 if len(images) < MANY_IMAGES else 2).flatten(1),
                    )
                )
        odd, classes, features = map(torch.cat, zip(*parts, strict=True))
        return odd, classes, features

    def review(self, batches: Batches, step: Step) -> None:
        if step.index == step.steps // 2:
            odd = self._passes(self.data.target, CENSUS)[0]
            batch = self.data.target.batch(odd.argsort()[: math.ceil(FAMILIAR * len(odd))].cpu(), odd.device)
            with torch.no_grad(), evaluating(self.views.net):
                labels = torch.cat([self.views.net(part) for part in self.views.target(batch).split(DETECTOR_BATCH)])
            self.familiar, self.familiar_labels = self.model.pooled(batch.images), labels.argmax(1)

    def update(self, batches: Batches, step: Step) -> None:
        images, labels = self.model.pooled(batches["source"].images).clone(), batches["source"].true_labels.clone()
        if len(self.familiar):
            drawn = torch.randint(len(self.familiar), labels[::3].shape, device=labels.device)
            images[::3], labels[::3] = self.familiar[drawn], self.familiar_labels[drawn]
        half = len(labels) // 2
        outliers, counts = made_up_outliers(images[half:], labels[half:])
        logits = self.net(augment(torch.cat([images[:half], outliers]), self.settings.augment))
        unknown = -(logits[half:].log_softmax(1)[:, -1] * counts).mean()
        step.descend(
            "teacher", {"known": F.cross_entropy(logits[:half], labels[:half]), "outliers": OUTLIER_WEIGHT * unknown}
        )

    def oddness(self) -> Tensor:
        """For the first target images, the chance of an outlier among each one's neighbours."""
        odd, classes, features = self._passes(self.data.target, MOST_IMAGES)
        # A class that looks the same when turned is partly an outlier itself.
        of_source, its_classes, _ = self._passes(self.data.source, CENSUS // 4)
        usual = odd.new_zeros(len(self.data.classes)).scatter_reduce(
            0, its_classes, of_source, "mean", include_self=False
        )
        odd = (odd - usual[classes]) / (1 - usual[classes]).clamp(min=0.1)
        return Neighbours(features, NEIGHBOURS).spread(odd[:, None], share=0.95, rounds=20)[:, 0]


def odd_enough(*oddness: Tensor) -> Tensor:
    """The strangeness, by the mean of several detectors."""
    odd = torch.stack(oddness).mean(0)
    return _ramp(odd, ODD, SURELY_ODD) * (odd.quantile(0.1) < ALL_ODD)
