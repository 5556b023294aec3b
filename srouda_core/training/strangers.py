"""Runs the search for strangers that suits the teacher."""

import logging

from torch import Tensor

from ..config.names import OWN_BACKBONES
from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..methods.base import Setup
from ..methods.strangers import OutlierExposure, far_from_every_class
from ..methods.views import FeatureViews, PixelViews, Views
from ..models.classifier import Architecture, Classifier
from ..progress import Progress
from .building import FROM_SCRATCH
from .loop import Loop

DETECTOR_STEPS, LARGEST_SIDE = 400, 64
FEWEST_STEPS = 20  # of a run from an earlier model, which is short by design
FEWEST = 0.005  # of the target


def note(strangeness: Tensor) -> str:
    share = float(strangeness.mean())
    return (
        f"Strangers: {share:.0%} of the target looks like no source class. The student learns to decline those images."
    )


def _by_detector(views: PixelViews, settings: Settings, data: TrainingData, progress: Progress) -> Tensor:
    side = min(views.classifier.architecture.resolution, data.input_shape[1], LARGEST_SIDE)
    detector = Classifier(Architecture("convnet", side, 0, (*data.classes, ""), data.input_shape))
    quick = settings.model_copy(update={"pretrain": settings.pretrain.model_copy(update=FROM_SCRATCH)})
    method = OutlierExposure(Setup(quick, data, detector, views))
    Loop("strangers", method, DETECTOR_STEPS, settings.seed, settings.precision, reporter=progress).run()
    return method.strangeness()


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
