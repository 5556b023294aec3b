"""Accuracy over training (the paper's Figure 4), computed afterwards from snapshots, so that labels never steer."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from ..attacks.verdict import exact_logits
from ..models.classifier import Classifier
from ..tensor_files import read_tensors, under
from .trial import Trial


def training_curves(
    trial: Trial, teacher: Classifier, snapshots: Path, eps: float, sample: int
) -> list[dict[str, Any]]:
    files = sorted(snapshots.glob("*.safetensors"))
    if not files or not trial.labelled:
        return []
    rows, student, teacher = trial.rows[:sample], deepcopy(trial.model), deepcopy(teacher)
    points, embeddings = [], None
    for file in files:
        tensors, record = read_tensors(file, "snapshot")
        student.load_state_dict(under("student.", tensors))
        teacher_state = under("teacher.", tensors)
        whole = "mean" in teacher_state  # of a frozen teacher, only the head is kept
        (teacher.network if whole else teacher.network.head).load_state_dict(teacher_state)
        with torch.no_grad():
            if whole or embeddings is None:
                chunks = trial.chunks(rows, None)
                embeddings = torch.cat([teacher.network.embed(teacher.pool(trial.pixels(chunk))) for chunk in chunks])
        pseudo_labels = exact_logits(teacher.network.head, embeddings).argmax(1).cpu()
        then = Trial(student, trial.images, trial.indices[rows], trial.device, trial.attacker.precision)
        outcomes = {
            "clean": then.correct,
            "robust": then.standing("pgd10", eps, then.correct),
            "pseudo_labels": pseudo_labels == then.labels,
        }
        points.append(
            {"step": record["step"]} | {name: float(value.float().mean()) for name, value in outcomes.items()}
        )
    return points
