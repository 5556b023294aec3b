"""The images and features that the report shows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..attacks.threat import Threat
from ..models.classifier import Classifier
from .robustness import EXAMPLES, Robustness
from .trial import Trial

THUMBNAIL = 128
GROUPS, MOST_GROUPED = 6, 512  # of declined images


def _thumbnails(images: Tensor) -> Tensor:
    if images.shape[-1] > THUMBNAIL:
        images = F.interpolate(images, THUMBNAIL, mode="nearest-exact")  # averaging would hide the perturbation
    return (images * 255).round().byte()


def _gallery(name: str, found: Robustness, rows: list[int]) -> dict[str, Tensor]:
    if not (rows := rows[:EXAMPLES]):
        return {}
    return {
        f"{name}.clean": _thumbnails(found.trial.pixels(torch.tensor(rows))),
        f"{name}.adversarial": _thumbnails(torch.stack([found.examples[row].adversarial for row in rows])),
        f"{name}.labels": found.trial.labels[rows],
        f"{name}.answers": torch.tensor([found.examples[row].answer for row in rows]),
    }


@torch.no_grad()
def _features(model: Classifier, images: Tensor) -> Tensor:
    return model.outputs(images).features


def _twins(model: Classifier, found: Robustness, threat: Threat, sample: int) -> dict[str, Tensor]:
    """Features of clean images and their fully attacked twins (the paper's Figure 3)."""
    trial, clean, adversarial = found.trial, [], []
    for rows in trial.chunks(trial.rows[:sample]):
        images, whole = trial.pixels(rows), found.worst_case[rows]  # on these, the attack took every step
        attacked = torch.empty_like(images)
        for place in whole.nonzero().flatten().tolist():
            attacked[place] = found.examples[int(rows[place])].adversarial
        attacked[~whole] = trial.attacked("pgd10", rows[~whole], threat, stop_early=False)
        clean.append(_features(model, images))
        adversarial.append(_features(model, attacked))
    return {"features.clean": torch.cat(clean), "features.adversarial": torch.cat(adversarial)}


def _declined(model: Classifier, trial: Trial) -> dict[str, Tensor]:
    """In groups of like images, the largest first. A group may be a class that the source lacks."""
    rows = (trial.confidence < model.threshold).nonzero().flatten()[:MOST_GROUPED]
    if not len(rows):
        return {}
    from scipy.cluster.hierarchy import fcluster, linkage

    features = F.normalize(torch.cat([_features(model, trial.pixels(chunk)) for chunk in trial.chunks(rows)])).cpu()
    count = min(GROUPS, len(rows) // (EXAMPLES // 2))
    groups = torch.tensor(fcluster(linkage(features.numpy(), "ward"), count, "maxclust")) if count > 1 else rows * 0
    members = sorted((rows[groups == group] for group in groups.unique()), key=len, reverse=True)
    shown = torch.cat([own[:EXAMPLES] for own in members])
    return {
        "declined.clean": _thumbnails(trial.pixels(shown)),
        "declined.labels": trial.predictions[shown],
        "declined.sizes": torch.tensor([len(own) for own in members for _ in own[:EXAMPLES]]),
        "declined.groups": torch.tensor([group for group, own in enumerate(members) for _ in own[:EXAMPLES]]),
    }


def exhibits_of(model: Classifier, found: Robustness, sample: int) -> dict[str, Tensor]:
    trial, unsure = found.trial, found.trial.confidence.argsort(stable=True)[: 2 * EXAMPLES]
    held = [row for row in found.examples if found.worst_case[row]]
    fell = [row for row, example in found.examples.items() if example.answer != trial.labels[row]]
    return {
        "labels": trial.labels.clone(),
        "predictions": trial.predictions,
        "worst_case": found.worst_case,
        "unsure.clean": _thumbnails(trial.pixels(unsure)),
        "unsure.labels": trial.predictions[unsure],
        "unsure.confidence": trial.confidence[unsure],
        **_twins(model, found, found.metrics.threat, sample),
        **_gallery("held", found, held),
        **_gallery("fell", found, fell),
        **_declined(model, trial),
    }
