"""Spreads a teacher's predictions between target images whose features are close. Assumes no class balance."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Content order is random, so the first images are a fair sample; beyond it the cost would grow as the square.
MOST_IMAGES = 50_000
CHUNK = 1024
CENTROID_TEMPERATURE = 0.1
NEIGHBOUR_SHARE = 0.8
ROUNDS = 10


class Propagation(nn.Module):
    labels: Tensor

    def __init__(self, features: Tensor, neighbours: int, classes: int) -> None:
        super().__init__()
        self.features = features[:MOST_IMAGES].float()
        self.directions = F.normalize(self.features - self.features.mean(0))
        count = min(neighbours + 1, len(self.features))
        nearest = [(chunk @ self.directions.T).topk(count) for chunk in self.directions.split(CHUNK)]
        self.indices = torch.cat([chunk.indices for chunk in nearest])
        self.weights = F.normalize(torch.cat([chunk.values for chunk in nearest]).clamp(min=1e-3) ** 3, p=1)
        self.register_buffer("labels", self.features.new_zeros(len(self.features), classes))

    def spread(self, logits: Tensor) -> None:
        """From the teacher's logits for `features` to sharpened `labels`."""
        centroids = F.normalize(logits.softmax(1).square().T @ self.directions)
        seeds = labels = (logits + self.directions @ centroids.T / CENTROID_TEMPERATURE).softmax(1)
        for _ in range(ROUNDS):
            around = F.embedding_bag(self.indices, labels, per_sample_weights=self.weights, mode="sum")
            labels = seeds.lerp(around, NEIGHBOUR_SHARE)
        self.labels.copy_(F.normalize(labels.square(), p=1))

    def labels_of(self, indices: Tensor) -> Tensor:
        """All zeros, and so no loss, for images beyond the sample or before the first `spread`."""
        return self.labels[indices.clamp(max=len(self.labels) - 1)] * (indices < len(self.labels))[:, None]
