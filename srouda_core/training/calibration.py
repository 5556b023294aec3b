"""Scales a student's logits, and chooses the confidence under which it declines. Neither needs a target label.

Both rest on target images that the student did not train on, with the teacher's labels.
"""

import torch
from torch import Tensor

from ..attacks.verdict import exact_logits
from ..data.shards import ImageSet
from ..hardware import chunk_size
from ..methods.student import Student
from ..models.classifier import evaluating

FEWEST_JUDGED = 384  # training images make up the number for the threshold, where too few were held back
SCALES = (-2.5, 2.5, 201)  # their logarithms; a unit normal prior steadies the fit on few images
USUAL_VARIANCE = 1 / 16  # of being right, which weighs the Brier score against that prior
STRANGERS_FROM = 0.08  # of the target; the search can find fewer where there are none, so they do not set the threshold
NEEDLESS = 0.01  # the share of other images that may be declined where there are no strangers


def fitted_scale(logits: Tensor, labels: Tensor) -> float:
    """Temperature scaling (Guo et al. 2017) of the best class's probability alone, against that which `labels` give it.

    Fitted over all classes, the little that soft labels give to far ones would keep the confidence too low.
    """
    right = labels.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def loss(logarithm: Tensor) -> Tensor:
        confidence = (logits * logarithm.exp()).softmax(1).amax(1)
        return (confidence - right).square().sum() / (2 * USUAL_VARIANCE) + logarithm**2 / 2

    logarithms = torch.linspace(*SCALES, device=logits.device)
    return float(logarithms[torch.stack([*map(loss, logarithms)]).argmin()].exp())


def best_threshold(confidence: Tensor, strangeness: Tensor, classes: int) -> float:
    """The one with the best H-score, if the teacher is right about the strangers."""
    if strangeness.mean() < STRANGERS_FROM:
        usual = confidence[strangeness < 0.5].quantile(NEEDLESS, interpolation="lower") - 1e-3
        return min(float(usual), 0.5) if usual > 1 / classes else 0
    candidates = torch.linspace(1 / classes, 0.99, 100, device=confidence.device)
    declined = ((candidates[:, None] - confidence) / 0.03).sigmoid()  # soft, so that it settles mid-way across a gap
    strangers, others = (
        declined @ strangeness / strangeness.sum(),
        (1 - declined) @ (1 - strangeness) / (1 - strangeness).sum(),
    )
    affordable = 1 - others <= strangeness.mean() + NEEDLESS  # a few strangers must not cost many known images
    scores = (strangers * others / (strangers + others)).nan_to_num() * affordable
    return float(candidates[scores.argmax()]) if scores.any() else 0


@torch.no_grad()
def calibrate(method: Student, target: ImageSet, strangeness: Tensor | None) -> None:
    """The scale goes into the last layer, so that every reader of the model gets calibrated logits."""
    student, held_back = method.student, method.held_back
    labels = method.teachers_labels(target, max(held_back, FEWEST_JUDGED))
    chunks = torch.arange(len(labels)).split(chunk_size(target.shards[0]))
    with evaluating(student):
        logits = torch.cat([exact_logits(student, target.batch(chunk, labels.device).images) for chunk in chunks])
    strangeness = logits.new_zeros(len(logits)) if strangeness is None else strangeness[: len(logits)]
    known = (strangeness[:held_back] < 0.5).nonzero().flatten()
    scale = fitted_scale(logits[known], labels[known]) if len(known) else 1
    for parameter in student.network.head.linear.parameters():
        parameter.mul_(scale)
    student.threshold = best_threshold((scale * logits).softmax(1).amax(1), strangeness, len(student.classes))
