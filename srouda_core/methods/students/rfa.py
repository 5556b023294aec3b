"""Robust feature adaptation (Awais et al. 2021): MDD, with the similarities between images that a robust model sees."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.backbones import stage_outputs
from ..base import Batches, Setup, Step
from ..student import Student
from ..teachers.mdd import Disparity


def gram_matrix(activations: Tensor) -> Tensor:
    """The batch's Gram matrix, with rows of unit length."""
    flat = activations.float().flatten(1)
    return F.normalize(flat @ flat.T)


def gram_loss(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    return torch.stack([F.mse_loss(gram_matrix(a), gram_matrix(b)) for a, b in zip(ours, theirs, strict=True)]).sum()


@contextmanager
def recording(backbone: nn.Module) -> Iterator[list[Tensor]]:
    activations: list[Tensor] = []
    with ExitStack() as hooks:
        for stage in stage_outputs(backbone):
            hooks.enter_context(stage.register_forward_hook(lambda _stage, _inputs, output: activations.append(output)))
        yield activations


class RFA(Student):
    needs_robust_model = True
    defaults = {"likeness": 1000}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.robust is not None
        self.robust = setup.robust.network.requires_grad_(False)
        self.disparity = Disparity(self.width, self.classes)

    def review(self, batches: Batches, step: Step) -> None:
        """There is no training attack to overfit."""

    def update(self, batches: Batches, step: Step) -> None:
        views = self.view(batches["source"]), self.view(batches["target"])
        with recording(self.student.network.backbone) as ours, recording(self.robust.backbone) as theirs:
            source, target = self.outputs(*views)
            self.robust.eval().embed(torch.cat(views))
        losses = {
            "source": F.cross_entropy(source.logits, batches["source"].true_labels),
            "disparity": self.disparity(source, target, step.progress),
            "likeness": self.options["likeness"] * gram_loss(ours, theirs),
        }
        step.descend("student", losses)
