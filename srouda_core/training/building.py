"""Makes the untrained networks that the settings describe."""

from pathlib import Path

from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..errors import UserError
from ..hardware import pick_device
from ..methods.base import method_class
from ..methods.table import STUDENTS
from ..models.backbones import check_backbone, usable_resolution
from ..models.classifier import Architecture, Classifier


def weight_files(settings: Settings) -> dict[str, Path]:
    named = {
        "model.weights": settings.model.weights,
        "pretrain.weights": settings.pretrain.weights,
        "self_train.robust_weights": settings.self_train.robust_weights,
    }
    return {key: Path(name).expanduser() for key, name in named.items() if name and name not in ("pretrained", "none")}


def check_trainable(settings: Settings) -> None:
    """The checks that need torch or timm."""
    check_backbone(settings.model.backbone, "model.backbone")
    if settings.pretrain.backbone != "same":
        check_backbone(settings.pretrain.backbone, "pretrain.backbone")
    for key, path in weight_files(settings).items():
        if not path.is_file():
            raise UserError(f"{key}: {path} is not a file. Name one, or write `pretrained` or `none`.")
    if entry := STUDENTS[settings.self_train.method]:
        method_class(entry).checked_options(settings.self_train.options)


def new_model(settings: Settings, data: TrainingData, for_teacher: bool, weights: str | None = None) -> Classifier:
    side, mirror = data.input_shape[1], settings.model.mirror
    backbone, resolution, start = settings.model.backbone, settings.model.resolution, settings.model.weights
    if for_teacher and settings.pretrain.backbone not in ("same", backbone):
        backbone, start, mirror = settings.pretrain.backbone, settings.pretrain.weights, False
        resolution = settings.pretrain.resolution or side
    elif for_teacher and settings.pretrain.weights != "pretrained":
        start = settings.pretrain.weights
    bottleneck = settings.pretrain.bottleneck if for_teacher else 0
    architecture = Architecture(
        backbone,
        usable_resolution(backbone, resolution, side),
        bottleneck,
        tuple(data.classes),
        data.input_shape,
        mirror,
    )
    return Classifier(architecture, weights or start).to(pick_device())
