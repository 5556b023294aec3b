"""Labels for a target from frozen features: a linear classifier of the source, refined by centroids and neighbours.

They are computed once. A teacher that learnt from its own early guesses would give a cluster to a class that the target
lacks. Nothing here assumes that the target's classes are balanced.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

# Content order is random, so the first images are a fair sample; beyond it the cost would grow as the square.
MOST_IMAGES = 50_000
CHUNK = 1024
PENALTY, FIT_STEPS, SHARPNESS = 1e-4, 40, 2  # of the linear classifier
CENTROID_TEMPERATURE, CENTROID_ROUNDS = 0.1, 4
PLAIN_ROUNDS, SHRINKAGE = 2, 0.5  # before the labels are good enough to tell how images vary within a class
SHARE_WEIGHT, LEAST_SHARE = 0.5, 1e-3  # of the classes' estimated shares; at full weight, rare classes die out
PRIOR_IMAGES = 3  # the weight of the source's centroid, which is all that a class has if the target lacks it
NEIGHBOUR_SHARE, NEIGHBOUR_ROUNDS = 0.8, 10


class Neighbours:
    """Each image's nearest others, by direction from their mean."""

    def __init__(self, features: Tensor, count: int) -> None:
        self.directions = F.normalize(features - features.mean(0))
        nearest = [
            (chunk @ self.directions.T).topk(min(count + 1, len(features))) for chunk in self.directions.split(CHUNK)
        ]
        self.indices = torch.cat([chunk.indices for chunk in nearest])
        self.weights = F.normalize(torch.cat([chunk.values for chunk in nearest]).clamp(min=1e-3) ** 3, p=1)

    def spread(self, seeds: Tensor, share: float = NEIGHBOUR_SHARE, rounds: int = NEIGHBOUR_ROUNDS) -> Tensor:
        """A row an image, of which this share comes from its neighbours' rows."""
        values = seeds
        for _ in range(rounds):
            values = seeds.lerp(
                F.embedding_bag(self.indices, values, per_sample_weights=self.weights, mode="sum"), share
            )
        return values


def _source_logits(source: Tensor, labels: Tensor, emphasis: Tensor, target: Tensor, classes: int) -> Tensor:
    """For the target, by logistic regression in which each class of the source weighs the same."""
    source = F.normalize(source)
    weights = source.new_zeros(source.shape[1], classes, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=FIT_STEPS, line_search_fn="strong_wolfe")
    evened = F.normalize(emphasis / labels.bincount(emphasis)[labels], p=1, dim=0).float()

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = evened @ F.cross_entropy(source @ weights, labels, reduction="none") + PENALTY * weights.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return SHARPNESS * F.normalize(target) @ weights.detach()


def _within_class_whitening(directions: Tensor, labels: Tensor) -> Tensor:
    """A matrix that damps what varies within classes, such as pose and style, as in discriminant analysis."""
    residuals = directions - labels @ (F.normalize(labels, p=1, dim=0).T @ directions)
    scatter = residuals.T @ residuals
    scatter /= scatter.diagonal().mean().clamp(min=1e-12)
    shrunk = scatter.cpu().lerp(torch.eye(len(scatter)), SHRINKAGE)  # not every device has these routines
    factor: Tensor = torch.linalg.cholesky(shrunk)
    return factor.inverse().T.to(directions.device)


def target_labels(
    source: Tensor, known: Tensor, target: Tensor, classes: int, neighbours: int, emphasis: Tensor | None = None
) -> Tensor:
    """Sharpened class probabilities for the first target images, from the features of both and the source's labels."""
    source, target, known = (
        source[:MOST_IMAGES].float(),
        target[:MOST_IMAGES].float(),
        known[:MOST_IMAGES].to(source.device),
    )
    emphasis = source.new_ones(len(source)) if emphasis is None else emphasis[:MOST_IMAGES].to(source.device)
    logits, graph = _source_logits(source, known, emphasis, target, classes), Neighbours(target, neighbours)
    directions = graph.directions
    priors = F.normalize(F.one_hot(known, classes).float().T @ F.normalize(source - source.mean(0)))
    labels = logits.softmax(1)
    for done in range(CENTROID_ROUNDS):
        centroids = F.normalize(labels.square().T @ directions + PRIOR_IMAGES * priors)
        points = directions
        if done >= PLAIN_ROUNDS:
            whitening = _within_class_whitening(directions, labels)
            points, centroids = F.normalize(directions @ whitening), F.normalize(centroids @ whitening)
        # Without the shares, a class that the target seldom shows would take half of a common one.
        shares = SHARE_WEIGHT * (labels.mean(0) + LEAST_SHARE).log()
        seeds = (logits + points @ centroids.T / CENTROID_TEMPERATURE + shares).softmax(1)
        labels = F.normalize(graph.spread(seeds).square(), p=1)
    return labels


def labels_of(labels: Tensor, indices: Tensor) -> Tensor:
    """All zeros, and so no loss, for images beyond the sample."""
    return labels[indices.clamp(max=len(labels) - 1)] * (indices < len(labels))[:, None]
