"""A teacher that learns from the source alone."""

from torch.nn import functional as F

from ..base import Batches, Method, Setup, Step, Stream, Trainable, class_weighted


class ERM(Method):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.settings, self.views, self.net = setup.settings.pretrain, setup.teacher, setup.teacher.net
        source, batch, evened = setup.data.source, self.settings.batch, self.settings.balance
        shares = setup.data.class_sizes ** (1 - evened)
        self.streams = {
            "source": class_weighted(source, batch, shares)
            if evened or source.domains is not None
            else Stream(source, batch)
        }

    def trainables(self) -> dict[str, Trainable]:
        return {"teacher": Trainable(self.settings, [self])}

    def update(self, batches: Batches, step: Step) -> None:
        source = batches["source"]
        step.descend("teacher", {"source": F.cross_entropy(self.net(self.views.source(source)), source.true_labels)})
