"""How many target images look like no source class. Needs no target label."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.prepared import TrainingData
from ..data.shards import ImageSet
from ..hardware import chunk_size
from ..methods.views import FeatureViews, Views
from ..models.classifier import evaluating

MOST_IMAGES = 2000


def unfamiliar_share(source: Tensor, labels: Tensor, target: Tensor) -> float:
    """The share of `target` that is further from every class than most source images are from a wrong one."""
    source, target = F.normalize(source.float()), F.normalize(target.float())
    present, labels = labels.unique(return_inverse=True)
    centroids = F.normalize(source.new_zeros(len(present), source.shape[1]).index_add_(0, labels, source))
    nearest_wrong = (source[:MOST_IMAGES] @ centroids.T).scatter(1, labels[:MOST_IMAGES, None], -1).amax(1)
    return float(((target[:MOST_IMAGES] @ centroids.T).amax(1) < nearest_wrong.median()).float().mean())


def teachers_unfamiliar_share(views: Views, data: TrainingData) -> float:
    teacher = views.classifier
    device = teacher.network.mean.device

    def embed(images: ImageSet) -> Tensor:
        chunks = torch.arange(min(len(images), MOST_IMAGES)).split(chunk_size(images.shards[0]))
        with torch.no_grad(), evaluating(teacher):
            return torch.cat(
                [teacher.network.embed(teacher.pool(images.batch(part, device).images)) for part in chunks]
            )

    frozen = isinstance(views, FeatureViews) and (views.source_features, views.target_features)
    source, target = frozen or (embed(data.source), embed(data.target))
    assert data.source.labels is not None
    return unfamiliar_share(source, data.source.labels[: len(source)].to(device), target)
