"""Accuracy over training (the paper's Figure 4), computed afterwards from snapshots, so that labels never steer."""

from copy import deepcopy
from pathlib import Path

import torch

from ..attacks.threat import Threat
from ..attacks.verdict import exact_logits
from ..hardware import chunk_size, pick_precision, release_memory
from ..models.classifier import Classifier, computing_in
from ..records import under
from ..training.records import Snapshot
from .records import CurvePoint
from .trial import Trial


def training_curves(
    trial: Trial, teacher: Classifier, snapshots: Path, threat: Threat, sample: int
) -> list[CurvePoint]:
    files = sorted(snapshots.glob("*.safetensors"))
    if not files or not trial.labelled:
        return []
    rows, student, head = trial.rows[:sample], deepcopy(trial.model), deepcopy(teacher.network.head)
    points, embeddings = [], None
    for file in files:
        release_memory()
        snapshot, tensors = Snapshot.read(file)
        student.load_state_dict(under("student.", tensors))
        teacher_state = under("teacher.", tensors)
        whole = "mean" in teacher_state  # of a frozen teacher, only the head is kept
        if whole and embeddings is None:
            teacher = deepcopy(teacher)
            head = teacher.network.head
        (teacher.network if whole else head).load_state_dict(teacher_state)
        with torch.no_grad(), computing_in(teacher, pick_precision(trial.device, trial.attacker.precision)):
            if whole or embeddings is None:
                chunks = rows.split(chunk_size(trial.pixels(rows[:1])))
                embeddings = torch.cat([teacher.network.embed(teacher.pool(trial.pixels(chunk))) for chunk in chunks])
        pseudo_labels = exact_logits(head, embeddings).argmax(1).cpu()
        then = Trial(student, trial.images, trial.indices[rows], trial.device, trial.attacker.precision)
        outcomes = then.correct, then.robust("pgd10", threat, then.correct), pseudo_labels == then.labels
        clean, robust, teachers = (float(outcome.float().mean()) for outcome in outcomes)
        points.append(CurvePoint(step=snapshot.step, clean=clean, robust=robust, pseudo_labels=teachers))
        del then  # with its packed weights, before the next are made
    return points
