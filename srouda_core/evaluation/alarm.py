"""Warnings that adaptation has probably failed. All but the last need no target label, and none guesses an accuracy."""

from collections.abc import Iterator

from torch import Tensor

from ..data.table import some
from ..models.classifier import Classifier
from .statistics import measured, wilson
from .trial import Trial

WEAK_ON_SOURCE = 0.7
LOW_AGREEMENT = 0.8  # of student and teacher
# Of the teacher and its probe. A pretrained teacher is far stronger than its probe, so they agree less.
LOW_KAPPA, LOW_KAPPA_PRETRAINED = 0.6, 0.25
LOW_ACCEPTED = 0.4
OTHER_CLASSES = 0.05  # the share of images that are not given the commonest class
FEWEST_IMAGES = 5
SLACK = 0.1  # how far above a threshold an interval may reach
MISSED = 0.1  # of the test images

FAILED = "Adaptation has probably failed:"


def _is_below(outcomes: Tensor, share: float) -> bool:
    """With enough images to say so."""
    if len(outcomes) < FEWEST_IMAGES:
        return False
    found, (_, high) = measured(outcomes)
    return found < share and high < share + SLACK


def warnings_of(
    student: Trial,
    teacher: Trial,
    teacher_on_source: Trial,
    second_opinion: float | None,
    pretrained: bool,
    model: Classifier,
) -> Iterator[str]:
    classes, accepted = model.classes, student.confidence >= model.threshold
    if _is_below(right := teacher_on_source.correct, WEAK_ON_SOURCE):
        yield (
            f"{FAILED} the teacher is right on only {right.float().mean():.0%} of held-out source images. "
            "Check the source's labels, add source images, raise `effort`, or try another `data.kind`."
        )
    if second_opinion is not None and second_opinion < (LOW_KAPPA_PRETRAINED if pretrained else LOW_KAPPA):
        yield (
            f"{FAILED} the teacher and a probe that learnt from the source alone disagree widely on the target "
            f"(κ = {second_opinion:.2f}). Add source images like the target, or try another `data.kind`."
        )
    same = student.predictions[: len(teacher.rows)] == teacher.predictions
    if not student.labelled:  # the two need not agree on strangers
        same = same[accepted[: len(same)]]
    if _is_below(accepted, LOW_ACCEPTED):
        yield (
            f"The model declines {1 - accepted.float().mean():.0%} of the held-out target images"
            f"{' of known classes' * student.labelled}. If they belong to the classes, add source images like them."
        )
    if _is_below(same, LOW_AGREEMENT):
        yield (
            f"The student trails its teacher: they agree on only {same.float().mean():.0%} of held-out target images. "
            "Raise `effort`, add target images, or lower `eps`."
        )
    commonest = int(student.predictions.mode().values)
    if _is_below(others := student.predictions != commonest, OTHER_CLASSES):
        yield (
            f"{FAILED} {1 - others.float().mean():.0%} of the held-out target images are called {classes[commonest]}. "
            "Unless the target really is so, check that the report shows its images rightly."
        )
    sizes = student.labels.bincount()
    counts = zip(
        classes, student.labels[student.correct].bincount(minlength=len(sizes)).tolist(), sizes.tolist(), strict=False
    )
    missed = {name: size - hits for name, hits, size in counts if size and wilson(hits, size)[1] < 0.5}
    if sum(missed.values()) > MISSED * len(student.rows):
        yield f"Most clean images are classified wrongly in these classes: {some(missed)}."
