"""Pieces that several methods share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def reverse_gradient(features: Tensor, weight: Tensor | float) -> Tensor:
    """The same values, with their gradient multiplied by −weight."""
    fixed = features.detach()
    return fixed - weight * (features - fixed)


def warm_up(progress: Tensor, steepness: float = 10) -> Tensor:
    """Rises from 0 towards 1 (Ganin et al. 2016)."""
    return 2 * (steepness * progress).sigmoid() - 1


def one_hot(labels: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter_(1, labels[:, None], 1)


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def confident_cross_entropy(logits: Tensor, guide: Tensor, confidence: float) -> Tensor:
    """For each image, against the class that the probabilities `guide` choose; zero where they are unsure."""
    certainty, labels = guide.max(1)
    return F.cross_entropy(logits, labels, reduction="none") * (certainty >= confidence)


def kl_divergence(natural_logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(natural ‖ other), as a mean over the batch."""
    return F.kl_div(other_logits.log_softmax(1), natural_logits.log_softmax(1), reduction="batchmean", log_target=True)


def gaussian_kernel(points: Tensor, widths: Sequence[float]) -> Tensor:
    """A sum of Gaussian kernels, each with a variance of its width times the mean squared distance."""
    norms = points.square().sum(1)
    distances = (norms[:, None] + norms - 2 * points @ points.T).clamp(min=0)
    scale = distances.detach().mean().clamp(min=1e-12)
    return torch.stack([(-distances / (2 * width * scale)).exp() for width in widths]).sum(0)


def mean_discrepancy(kernel: Tensor, n_source: int) -> Tensor:
    """The unbiased estimate of MMD², from the kernel matrix of the source's rows followed by the target's."""

    def within(block: Tensor) -> Tensor:
        return (block.sum() - block.diagonal().sum()) / (len(block) * (len(block) - 1))

    across = kernel[:n_source, n_source:].mean()
    return within(kernel[:n_source, :n_source]) + within(kernel[n_source:, n_source:]) - 2 * across


class DomainCritic(nn.Module):
    """A discriminator behind gradient reversal: it learns to tell two sets apart, and the features to fool it."""

    def __init__(self, width: int, hidden: int = 256) -> None:
        super().__init__()
        self.discriminator = perceptron(width, hidden, 1)

    def forward(self, first: Tensor, second: Tensor, weight: Tensor | float) -> Tensor:
        scores = self.discriminator(reverse_gradient(torch.cat([first, second]), weight))
        return (F.softplus(-scores[: len(first)]).mean() + F.softplus(scores[len(first) :]).mean()) / 2
