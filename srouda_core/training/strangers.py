"""Runs the search for strangers that suits the teacher."""

import logging

from torch import Tensor

from ..config.names import OWN_BACKBONES
from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..methods.base import Setup
from ..methods.strangers import OutlierExposure, far_from_every_class, odd_enough
from ..methods.views import FeatureViews, PixelViews, Views
from ..models.classifier import Architecture, Classifier
from ..progress import Progress
from .building import FROM_SCRATCH
from .loop import Loop

DETECTOR_STEPS, LARGEST_SIDE = 400, 64
FEWEST_STEPS = 20  # of a run from an earlier model, which is short by design
FEWEST, DOUBTED = 0.005, 0.03  # of the target
DETECTORS = 3


def note(strangeness: Tensor) -> str:
    share = float(strangeness.mean())
    return (
        f"Strangers: {share:.0%} of the target looks like no source class. The student learns to decline those images."
    )


def _by_detector(views: PixelViews, settings: Settings, data: TrainingData, progress: Progress) -> Tensor:
    """One detector can take a whole known cluster for outliers by chance, so a large find is put to others too."""
    side = min(views.classifier.architecture.resolution, data.input_shape[1], LARGEST_SIDE)
    quick = settings.model_copy(update={"pretrain": settings.pretrain.model_copy(update=FROM_SCRATCH)})

    def search(number: int) -> Tensor:
        detector = Classifier(Architecture("convnet", side, 0, (*data.classes, ""), data.input_shape))
        method, seed = OutlierExposure(Setup(quick, data, detector, views)), settings.seed + number
        Loop("strangers", method, DETECTOR_STEPS, seed, settings.precision, reporter=progress).run()
        return method.oddness()

    first = search(0)
    return odd_enough(first, *map(search, range(1, DETECTORS if odd_enough(first).mean() >= DOUBTED else 1)))


def find(views: Views, settings: Settings, data: TrainingData, progress: Progress) -> Tensor | None:
    """The strangeness of the first target images, or None where there are no strangers."""
    found, steps = None, max(settings.pretrain.steps, settings.self_train.steps)
    if not settings.self_train.strangers or data.source.labels is None:
        return None
    if isinstance(views, FeatureViews) and views.classifier.architecture.backbone not in OWN_BACKBONES:
        found = far_from_every_class(
            views.source_features, data.source.labels, views.target_features, len(data.classes)
        )
    elif isinstance(views, PixelViews) and (2 * steps >= DETECTOR_STEPS or (data.start and steps >= FEWEST_STEPS)):
        found = _by_detector(views, settings, data, progress)
    if found is None or found.mean() < FEWEST:
        return None
    progress.note(note(found), logging.INFO)
    return found
