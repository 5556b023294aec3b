"""A self-training step of the paper preset, beside the same step as a plain fp32 PyTorch loop."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config.params import Params
from ..config.schema import Settings
from ..data.augment import augment, mask_patches
from ..data.named import DIGITS
from ..data.prepared import TrainingData
from ..data.shards import ImageSet
from ..hardware import pick_device
from ..methods.base import Setup
from ..methods.students.srouda import SRoUDA
from ..methods.views import PixelViews
from ..models.classifier import Classifier
from ..training.building import new_model
from ..training.loop import Loop
from .timing import OURS, comparison, in_turn, operations_of

SHAPE = (1, 32, 32)
STEPS_A_ROUND = 4


class PlainLoop:
    """Algorithm 1 as one would first write it. It shares our network and our batched augmentation."""

    def __init__(self, model: Classifier, settings: Settings) -> None:
        layers = [*deepcopy(model.network.backbone).children(), deepcopy(model.network.head.linear)]
        self.student = nn.Sequential(*layers).to(memory_format=torch.contiguous_format)
        self.teacher, self.settings = deepcopy(self.student), settings
        self.student_optimiser = torch.optim.Adam(self.student.parameters(), settings.self_train.lr)
        self.teacher_optimiser = torch.optim.SGD(self.teacher.parameters(), settings.self_train.teacher_lr, 0.9)

    def attack(self, images: Tensor, labels: Tensor) -> Tensor:
        eps, adversarial = self.settings.eps, images.clone()
        for _ in range(self.settings.self_train.attack_steps):
            adversarial = adversarial.requires_grad_().clone()  # the operation counter cannot follow a leaf
            (gradient,) = torch.autograd.grad(F.cross_entropy(self.student(adversarial), labels), adversarial)
            adversarial = (
                (adversarial.detach() + eps / 4 * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
            )
        return adversarial

    def step(self, source: Tensor, labels: Tensor, target: Tensor) -> None:
        changes, pretrain = self.settings.self_train.augment, self.settings.pretrain
        masked = mask_patches(augment(target, changes), pretrain.rma, pretrain.rma_patch)
        logits = self.teacher(torch.cat([augment(source, changes), target, masked]))
        on_source, on_target, on_masked = logits.split([len(source), len(target), len(target)])
        certainty, pseudo_labels = on_target.detach().softmax(1).max(1)
        self.student.eval()
        adversarial = self.attack(augment(target, changes), pseudo_labels)
        with torch.no_grad():
            before = F.cross_entropy(self.student(source), labels)
        self.student_optimiser.zero_grad()
        F.cross_entropy(self.student.train()(adversarial), pseudo_labels).backward()
        self.student_optimiser.step()
        with torch.no_grad():
            improvement = before - F.cross_entropy(self.student.eval()(source), labels)
        consistency = F.cross_entropy(on_masked, pseudo_labels, reduction="none") * (certainty >= pretrain.confidence)
        self.teacher_optimiser.zero_grad()
        feedback = improvement * F.cross_entropy(on_target, pseudo_labels)
        (feedback + F.cross_entropy(on_source, labels) + consistency.mean()).backward()
        self.teacher_optimiser.step()


def step_row(rounds: int) -> dict[str, Any]:
    settings, device = Params.load(overrides={"preset": "paper"}).settings("digits"), pick_device()
    pixels, labels = torch.randint(256, (1024, *SHAPE), dtype=torch.uint8), torch.randint(10, (1024,))
    source, target = ImageSet.of(pixels, labels), ImageSet.of(pixels)
    data = TrainingData("digits", list(DIGITS), SHAPE, source, target, torch.empty(0))
    teacher = new_model(settings, data, for_teacher=True)
    plain = PlainLoop(teacher, settings)
    method = SRoUDA(Setup(settings, data, deepcopy(teacher), PixelViews(teacher, settings.pretrain)))
    loop = Loop("bench", method, settings.self_train.steps, settings.seed)

    def our_steps() -> None:
        with loop.running():
            for _ in range(STEPS_A_ROUND):
                loop.advance()

    def plain_steps() -> None:
        for _ in range(STEPS_A_ROUND):
            labelled = source.batch(torch.randint(len(source), (settings.self_train.source_batch,)), device)
            unlabelled = target.batch(torch.randint(len(target), (settings.self_train.batch,)), device)
            plain.step(labelled.images, labelled.true_labels, unlabelled.images)

    timings = in_turn({OURS: our_steps, "plain loop": plain_steps}, rounds)
    images = STEPS_A_ROUND * settings.self_train.batch
    return comparison(f"{STEPS_A_ROUND} self-training steps, paper preset", timings, images, operations_of(plain_steps))
