"""Meta self-training (Algorithm 1): the student learns from the teacher, and the teacher from how that went."""

from copy import deepcopy

import torch
from torch.nn import functional as F

from ...data.shards import Batch
from .. import meta
from ..base import Batches, Losses, Setup, Step, Stream, Trainable
from ..losses import confident_cross_entropy
from .uda_at import UDAAT


class SRoUDA(UDAAT):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.teacher, self.pretrain = self.views.net, setup.settings.pretrain
        self.anchor = deepcopy(self.teacher).requires_grad_(False) if self.settings.anchor else None
        self.streams["source"] = Stream(setup.data.source, self.settings.source_batch)

    def trainables(self) -> dict[str, Trainable]:
        teacher = self.pretrain.model_copy(update={"lr": self.settings.teacher_lr, "schedule": self.settings.schedule})
        student = [module for module in (self.student, self.projection) if module is not None]
        return {"student": Trainable(self.settings, student), "teacher": Trainable(teacher, [self.teacher])}

    def update(self, batches: Batches, step: Step) -> None:
        source, target, student = batches["source"], batches["target"], self.student.network
        adversarial, losses = self.adversarial_losses(batches, step)
        if self.settings.meta == "none" or step.index % self.settings.meta_every:
            step.descend("student", losses)
            return

        examples = (self.student.pooled(source.images), source.true_labels)
        on_target, teacher_losses = self.teacher_losses(source, target)
        if self.settings.meta == "exact":
            before = meta.weights_of(student)
            step.descend("student", losses)
            gradient = meta.label_gradient(student, before, adversarial, meta.source_loss(student, *examples))
            feedback = meta.exact_meta_loss(on_target, gradient)
        else:
            source_loss = torch.no_grad()(meta.source_loss)
            loss_before = source_loss(student, *examples)
            step.descend("student", losses)
            feedback = meta.scalar_meta_loss(on_target, loss_before - source_loss(student, *examples))
        step.descend("teacher", teacher_losses | {"meta": self.settings.meta_weight * feedback})

    def teacher_losses(self, source: Batch, target: Batch) -> tuple[torch.Tensor, Losses]:
        """The teacher's logits on the target, and what keeps it sound while the feedback moves it."""
        inputs = [self.views.source(source), self.views.target(target), self.views.masked(target)]
        on_source, plain, masked = self.teacher(torch.cat(inputs)).split([len(view) for view in inputs])
        guide = (plain if self.anchor is None else self.anchor.eval()(inputs[1])).detach().softmax(1)
        losses = {
            "source": F.cross_entropy(on_source, source.true_labels),
            "consistency": confident_cross_entropy(masked, guide, self.pretrain.confidence).mean(),
        }
        return plain, losses | ({} if self.anchor is None else {"anchor": F.cross_entropy(plain, guide)})
