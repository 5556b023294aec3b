"""What a teacher sees of a batch: fresh pixels, or features that a frozen encoder gave once."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..config.schema import Augment, Pretrain
from ..data.augment import augment, for_target, mask_patches
from ..data.shards import Batch
from ..models.classifier import Classifier, Head, Network


@dataclass(frozen=True)
class PixelViews:
    classifier: Classifier
    settings: Pretrain

    @property
    def net(self) -> Network:
        """The part of the teacher that trains, and that takes these views."""
        return self.classifier.network

    @cached_property
    def target_changes(self) -> Augment:
        return for_target(self.settings.augment, self.settings.target_augment, self.classifier.input_shape[0])

    def source(self, batch: Batch) -> Tensor:
        return augment(self.target(batch), self.settings.augment)

    def target(self, batch: Batch) -> Tensor:
        return self.classifier.pooled(batch.images)

    def masked(self, batch: Batch) -> Tensor:
        """Masks every other image, so that the teacher also learns from whole augmented ones."""
        images = augment(self.target(batch), self.target_changes)
        images[::2] = mask_patches(images[::2], self.settings.rma, self.settings.rma_patch)
        return images


@dataclass(frozen=True)
class FeatureViews:
    classifier: Classifier
    source_features: Tensor
    target_features: Tensor
    masked_features: Tensor

    @property
    def net(self) -> Head:
        return self.classifier.network.head

    def source(self, batch: Batch) -> Tensor:
        return self.source_features[batch.indices].float()

    def target(self, batch: Batch) -> Tensor:
        return self.target_features[batch.indices].float()

    def masked(self, batch: Batch) -> Tensor:
        return self.masked_features[batch.indices].float()


Views = PixelViews | FeatureViews
