"""TAROT (CVPR 2025): adversarial training on pseudo-labels with a robust MDD, from robust weights."""

from ..base import Batches, Setup, Step
from ..teachers.mdd import Disparity
from .dart import AlignedSelfTraining


class TAROT(AlignedSelfTraining):
    starts_from_teacher = False
    needs_robust_model = True
    defaults = {"alpha": 0.5}

    def __init__(self, setup: Setup) -> None:
        assert setup.robust is not None
        setup.model.load_state_dict(setup.robust.state_dict())
        super().__init__(setup)
        self.disparity = Disparity(self.width, self.classes)

    def update(self, batches: Batches, step: Step) -> None:
        source, attacked, source_loss, target_loss = self.passes(batches, step)
        alpha, disparity = self.options["alpha"], self.disparity(source, attacked, step.progress)
        step.descend(
            "student", {"adversarial": target_loss, "source": alpha * source_loss, "disparity": alpha * disparity}
        )
