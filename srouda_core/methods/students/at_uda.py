"""AT+UDA: MDD between adversarial source images and clean target images."""

from torch.nn import functional as F

from ..base import Batches, Setup, Step
from ..student import Student
from ..teachers.mdd import Disparity


class ATUDA(Student):
    reads = ("target", "source")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.disparity = Disparity(self.width, self.classes)

    def update(self, batches: Batches, step: Step) -> None:
        labels = batches["source"].true_labels
        adversarial = self.adversary(self.view(batches["source"]), labels, step)
        source, target = self.outputs(adversarial, self.view(batches["target"]))
        losses = {
            "adversarial": F.cross_entropy(source.logits, labels),
            "disparity": self.disparity(source, target, step.progress),
        }
        step.descend("student", losses)
