"""A rough forecast of training time, shown before it starts. No setting depends on it."""

import logging
from time import perf_counter

import torch

from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..hardware import channels_last, chunk_size, describe, pick_device, pick_precision, seeded
from ..models.classifier import computing_in
from ..progress import Progress, clock
from . import group
from .building import new_model
from .features import MASKED_IMAGES

# In passes without gradients, as measured on a CPU.
TRAINING_PASS, ATTACK_STEP = 4.0, 1.8


def _seconds_an_image(settings: Settings, data: TrainingData, for_teacher: bool) -> float:
    device = pick_device()
    with seeded(0, device), torch.no_grad():
        model = new_model(settings, data, for_teacher, weights="none").eval()
        one = model.pool(torch.rand(1, *data.input_shape, device=device))
        images, timings = channels_last(one.repeat(min(chunk_size(one), 64), 1, 1, 1)), []
        with computing_in(model, pick_precision(device, settings.precision)):
            for _ in range(3):
                started = perf_counter()
                model.network(images).sum().item()
                timings.append(perf_counter() - started)
    return min(timings) / len(images)


def _estimated_seconds(settings: Settings, data: TrainingData) -> float:
    pretrain, self_train = settings.pretrain, settings.self_train
    frozen_passes = len(data.source) + len(data.target) + min(len(data.target), MASKED_IMAGES)
    teacher_passes = frozen_passes if pretrain.frozen else pretrain.steps * 3 * pretrain.batch * TRAINING_PASS
    student_images = 0 if self_train.method == "uda" else self_train.steps * self_train.batch
    teacher_passes += 0 if pretrain.frozen else student_images
    student_passes = student_images * (TRAINING_PASS + ATTACK_STEP * self_train.attack_steps)
    teacher, student = (_seconds_an_image(settings, data, for_teacher) for for_teacher in (True, False))
    return (teacher * teacher_passes + student * student_passes) / group.size()


def announce(settings: Settings, data: TrainingData, progress: Progress) -> None:
    pretrain = settings.pretrain
    teacher = settings.model.backbone if pretrain.backbone == "same" else pretrain.backbone
    student = settings.self_train.backbone or settings.model.backbone
    plan = (
        f"Data: {len(data.source):,} source and {len(data.target):,} target images to train on, "
        f"{len(data.classes)} classes, at {'×'.join(map(str, data.input_shape))}.\n"
        f"Teacher: {'frozen ' if pretrain.frozen else ''}{teacher}, {pretrain.method}, {pretrain.steps:,} steps. "
        f"Student: {student}, {settings.self_train.method}, {settings.self_train.steps:,} steps.\n"
        f"Training should take about {clock(_estimated_seconds(settings, data))} on {describe(pick_device())}."
    )
    progress.note(plan, logging.INFO)
