"""report.html: one file that needs no network."""

import io
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image
from torch import Tensor

from ..config.names import show_eps
from ..evaluation.alarm import FAILED
from ..evaluation.evidence import Evaluation
from ..files import write_text
from .figures import figures_of, time_figure
from .results import Figure, Result, by_task, main_result
from .tables import tables_of

CLASS_ROWS = 1000
PLOTTED_ROWS = 3  # the fewest that make a plot over time
PICTURED_ROWS = 12  # beyond these, only each task's main row shows images
USEFUL_OVER_GUESSING = 0.25  # of the way from always giving the commonest class to always being right


def _address(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def _drawing(svg: str) -> str:
    return _address("image/svg+xml", svg.encode(errors="replace"))


def _picture(pixels: Tensor) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(file, "PNG")
    return _address("image/png", file.getvalue())


def _gallery(evaluation: Evaluation, name: str) -> list[dict[str, Any]]:
    tensors, classes = evaluation.tensors, evaluation.record.classes
    shown: dict[str, Any] = {
        "clean": _picture,
        "adversarial": _picture,
        "confidence": float,
        "groups": int,
        "sizes": int,
    }
    shown |= dict.fromkeys(("labels", "answers"), classes.__getitem__)
    columns = {
        part: [show(value) for value in tensors[f"{name}.{part}"]]
        for part, show in shown.items()
        if f"{name}.{part}" in tensors
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _classes(evaluation: Evaluation) -> list[dict[str, Any]]:
    """The weakest first or, without labels, the most often predicted."""
    tensors, classes = evaluation.tensors, evaluation.record.classes
    labels = tensors["labels"]
    groups = (labels, labels[labels == tensors["predictions"]], labels[tensors["worst_case"]])
    counts = zip(classes, *(group.bincount(minlength=len(classes)).tolist() for group in groups), strict=True)
    rows = [
        {
            "name": name,
            "n": n,
            "share": n / len(labels),
            "clean": Figure.of([clean / n], n),
            "worst": Figure.of([worst / n], n),
        }
        for name, n, clean, worst in counts
        if n
    ]
    labelled = evaluation.metrics.clean is not None
    return sorted(rows, key=lambda row: row["worst"].mean if labelled else -row["n"])[:CLASS_ROWS]


def verdict_of(result: Result) -> tuple[str, str]:
    """A level (good, unsure or bad) and a sentence."""
    if result.failures:
        return "bad", "Do not trust these figures: a check failed."
    if any(warning.startswith(FAILED) for warning in result.warnings):
        return "bad", "Do not use this model before you have checked it on labelled target images."
    if not result.labelled:
        return (
            "unsure",
            "The checks passed. The target has no labels, so its accuracy is unknown.",
        )
    labels = result.seeds[0].tensors["labels"]
    guessing = float(labels.bincount().max() / len(labels))
    if result.figures["worst case"].mean < guessing + USEFUL_OVER_GUESSING * (1 - guessing):
        return "bad", f"The model is not robust: always giving the commonest class would score {guessing:.0%}."
    if (strangers := result.metrics.strangers) and strangers.clean.declined.ci95[1] < 0.5:
        return "unsure", "The checks passed, but the model gives a label to most images of unknown classes."
    if result.warnings:
        return "unsure", "The checks passed, with a warning."
    return "good", f"All {len(result.metrics.checks)} checks against false robustness passed."


def write_report(results: Sequence[Result], path: Path, figure_folder: Path | None = None) -> None:
    """Details show each row's first seed. The plots are also written as files, if they are given a folder."""

    def keep(name: str, svg: str) -> None:
        if figure_folder:
            write_text(figure_folder / f"{name}.svg", svg)

    tasks = by_task(results)
    mains, details = [main_result(rows) for rows in tasks], []
    for result in sorted(results, key=lambda result: not any(result is main for main in mains)):
        evaluation, is_main = result.seeds[0], any(result is main for main in mains)
        figures = figures_of(evaluation)
        for name, svg in figures.items():
            keep(f"{result.task}.{result.row}.{name}" if len(results) > 1 else name, svg)
        pictured = is_main or len(results) <= PICTURED_ROWS
        details.append(
            {
                "result": result,
                "figures": {name: _drawing(svg) for name, svg in figures.items()},
                "classes": _classes(evaluation),
                "notes": [note for history in evaluation.record.histories.values() for note in history.notes],
            }
            | {name: _gallery(evaluation, name) if pictured else [] for name in ("held", "fell", "unsure", "declined")}
        )
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"percent": lambda share: f"{100 * share:.1f}", "eps": show_eps}
    summaries = []
    for rows, main, table in zip(tasks, mains, tables_of(results), strict=True):
        if svg := time_figure(rows) if len(rows) >= PLOTTED_ROWS else "":
            keep(f"{main.task}.robustness-over-time", svg)
        summaries.append((main, verdict_of(main), table, svg and _drawing(svg)))
    write_text(path, templates.get_template("report.html.jinja").render(summaries=summaries, details=details))
