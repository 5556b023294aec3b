"""Makes the untrained networks that the settings describe."""

from pathlib import Path

import torch

from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..data.table import matched
from ..errors import UserError
from ..hardware import pick_device
from ..methods.base import method_class
from ..methods.table import STUDENTS
from ..models.backbones import check_backbone, usable_resolution
from ..models.checkpoint import read_checkpoint
from ..models.classifier import Architecture, Classifier

# How a small network trains that only serves a measurement.
FROM_SCRATCH = {"batch": 64, "optimiser": "muon", "lr": 8e-3, "backbone_lr": 1, "schedule": "one-cycle", "balance": 1}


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
    check_backbone(settings.self_train.backbone or settings.model.backbone, "self_train.backbone")
    settings.check_budgets()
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
    if not for_teacher and settings.self_train.backbone:
        backbone, mirror = settings.self_train.backbone, False
    elif for_teacher and settings.pretrain.backbone not in ("same", backbone):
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
    if data.start and not weights and not (for_teacher and settings.pretrain.frozen):
        earlier = read_checkpoint(data.start).model
        if (earlier.architecture.backbone, earlier.architecture.resolution) == (backbone, architecture.resolution):
            return _continued(earlier, Classifier(architecture)).to(pick_device())
        if not for_teacher:
            raise UserError(
                f"--from: that model is {earlier.architecture.backbone} at {earlier.architecture.resolution} px, and "
                f"the settings ask for {backbone} at {architecture.resolution} px. Leave out one of the two."
            )
    return Classifier(architecture, weights or start).to(pick_device())


@torch.no_grad()
def _continued(earlier: Classifier, model: Classifier) -> Classifier:
    """With the earlier model's backbone, and its last layer's rows for the classes that both have."""
    model.network.backbone.load_state_dict(earlier.network.backbone.state_dict())
    if not (earlier.architecture.bottleneck or model.architecture.bottleneck):
        ours, theirs = model.network.head.linear, earlier.network.head.linear
        for name, row in matched(model.classes, earlier.classes, "--from").items():
            own = model.classes.index(name)
            ours.weight[own], ours.bias[own] = theirs.weight[row], theirs.bias[row]
    return model
