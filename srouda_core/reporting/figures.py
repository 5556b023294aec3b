"""The report's plots, as SVG text."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..evaluation.evidence import Evaluation
from .results import Result

BLUE, RED, GREY = "#2563eb", "#dc2626", "#64748b"
CONFUSION_CLASSES = 32
STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, in any script
    "svg.hashsalt": "srouda",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def _over_eps(axes: Any, evaluation: Evaluation) -> None:
    unit, label = (
        (255, "ε × 255") if evaluation.metrics.norm == "linf" else (1, f"ε in {evaluation.metrics.threat.symbol}")
    )
    for name, curve in evaluation.record.over_eps.items():
        points = zip(*((unit * eps, 100 * share) for eps, share in curve), strict=True)
        axes.plot(*points, "o-", color=BLUE if name == "student" else GREY, label=name, ms=3)
    axes.axvline(unit * evaluation.metrics.eps, color=RED, lw=0.8, ls=":", label="evaluation ε")
    measure = "Accuracy" if evaluation.metrics.clean is not None else "Unchanged answers"
    axes.set(title=f"{measure} over ε, under PGD-10", xlabel=label, ylabel="%", ylim=(-2, 102))
    axes.legend()


def _over_training(axes: Any, evaluation: Evaluation) -> None:
    points = evaluation.record.curves
    lines = (
        ("clean", "student, clean", BLUE),
        ("robust", "student, PGD-10", RED),
        ("pseudo_labels", "teacher's labels", GREY),
    )
    for key, label, colour in lines:
        axes.plot(
            [p.step for p in points], [100 * getattr(p, key) for p in points], "o-", color=colour, label=label, ms=3
        )
    axes.set(title="Accuracy during self-training", xlabel="step", ylabel="%")
    axes.legend()


def _reliability(axes: Any, evaluation: Evaluation) -> None:
    calibration = evaluation.metrics.calibration
    assert calibration is not None
    said, right, sizes = zip(*calibration.bins, strict=True)
    axes.plot([0, 1], [0, 1], color=GREY, lw=0.8, label="perfect")
    axes.scatter(said, right, [8 + 300 * size / sum(sizes) for size in sizes], BLUE, lw=0, label="area: images")
    if threshold := evaluation.metrics.threshold:
        axes.axvline(threshold, color=RED, lw=0.8, ls=":", label="declined below")
    axes.set(title=f"Calibration: expected error {calibration.error:.3f}", xlabel="confidence", ylabel="accuracy")
    axes.legend()


def _losses(stage: str, title: str) -> Callable[[Any, Evaluation], None]:
    def draw(axes: Any, evaluation: Evaluation) -> None:
        for name, points in evaluation.record.histories[stage].losses.items():
            axes.plot(*zip(*points, strict=True), label=name, lw=1.2)
        axes.set(title=title, xlabel="step", ylabel="loss")
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3)

    return draw


def _feature_map(axes: Any, evaluation: Evaluation) -> None:
    from sklearn.manifold import TSNE

    clean, adversarial = evaluation.tensors["features.clean"], evaluation.tensors["features.adversarial"]
    embedding = TSNE(perplexity=min(20, len(clean) / 2), max_iter=400, init="random", random_state=0)
    points = embedding.fit_transform(torch.cat([clean, adversarial]).numpy())
    axes.scatter(*points[: len(clean)].T, s=16, color=BLUE, label="clean", lw=0)
    axes.scatter(*points[len(clean) :].T, s=6, color=RED, label="adversarial", lw=0)
    distance = evaluation.metrics.feature_distance
    axes.set(title=f"Features by t-SNE; the attack moves them by {distance:.2f} (L2)", xticks=[], yticks=[])
    axes.legend()


def _confusion(axes: Any, evaluation: Evaluation) -> None:
    labels, predictions, classes = (
        evaluation.tensors["labels"],
        evaluation.tensors["predictions"],
        evaluation.record.classes,
    )
    wrong = labels != predictions
    mistakes = torch.cat([labels[wrong], predictions[wrong]]).bincount(minlength=len(classes))
    shown = mistakes.argsort(descending=True, stable=True)[:CONFUSION_CLASSES].sort().values
    counts = (labels[:, None] == shown).float().T @ (predictions[:, None] == shown).float()
    totals = labels.bincount(minlength=len(classes))[shown].clamp(min=1)
    axes.imshow((counts / totals[:, None]).sqrt().numpy(), cmap="Blues", vmin=0, vmax=1)
    size = 8 if len(shown) <= 12 else 6
    for true, given in counts.nonzero().tolist():
        colour = "white" if counts[true, given] > totals[true] / 2 else "black"
        axes.text(given, true, int(counts[true, given]), ha="center", va="center", fontsize=size - 1, color=colour)
    names = [classes[index][:16] for index in shown.tolist()]
    axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 2 else 0, fontsize=size)
    axes.set_yticks(range(len(names)), names, fontsize=size)
    part = f": the {len(shown)} most confused classes" if len(shown) < len(classes) else ""
    axes.set(title=f"Confusion on clean images{part}", xlabel="predicted", ylabel="true")


def _over_time(axes: Any, rows: Sequence[Result]) -> None:
    for row in rows:
        worst = row.figures["worst case"]
        point = (row.seconds / 60, 100 * worst.mean)
        axes.vlines(point[0], *(100 * end for end in worst.ci95), color=GREY, lw=0.8)
        axes.plot(*point, "o", color=BLUE, ms=4)
        axes.annotate(row.row, point, (4, -10), textcoords="offset points", fontsize=8)
    axes.set(title=f"{rows[0].task}: worst case over training time", xlabel="minutes", ylabel="%", xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")


def _svg(draw: Callable[[Any, Any], None], subject: Any, height: float = 3.3) -> str:
    with _styled():
        figure, text = Figure((5.2, height), layout="constrained"), io.StringIO()
        draw(figure.subplots(), subject)
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def time_figure(rows: Sequence[Result]) -> str:
    """The rows of one task, each with its 95% interval."""
    return _svg(_over_time, rows)


def figures_of(evaluation: Evaluation) -> dict[str, str]:
    """By file name, without the ending."""
    trained = {name for name, history in evaluation.record.histories.items() if history.losses}
    plots = {
        "accuracy-over-eps": (_over_eps, True),
        "accuracy-over-training": (_over_training, evaluation.record.curves),
        "calibration": (_reliability, evaluation.metrics.calibration),
        "pretraining-losses": (_losses("teacher", "Pre-training of the teacher"), "teacher" in trained),
        "self-training-losses": (_losses("student", "Self-training of the student"), "student" in trained),
        "features": (_feature_map, len(evaluation.tensors["features.clean"]) > 2),
        "confusion": (_confusion, evaluation.metrics.clean is not None),
    }
    return {
        name: _svg(draw, evaluation, 5 if name == "confusion" else 3.3)
        for name, (draw, wanted) in plots.items()
        if wanted
    }
