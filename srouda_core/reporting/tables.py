"""A table for each task, as rows of text, and as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.names import OWN_BACKBONES, show_eps
from ..files import spreadsheet_text, write_json, write_text
from .published import published
from .results import Result, by_task, main_result

PAPERS_EPS = 8 / 255


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]


def _row_name(result: Result) -> str:
    setup = result.metrics.setup
    if setup.method in ("rfa", "tarot"):
        return f"{result.row} (robust model: {setup.robust_weights or 'source-at'})"
    return result.row


def _published(result: Result) -> str:
    setup = result.metrics.setup
    comparable = (
        abs(result.metrics.eps - PAPERS_EPS) < 1e-4 and result.metrics.norm == "linf" and setup.tested_on == "target"
    )
    pair = published(setup.source, setup.target, result.row) if comparable else None
    return f"{pair[0]:.2f} / {pair[1]:.2f}" if pair else ""


def _caption(results: Sequence[Result]) -> str:
    def listed(values: Iterable[Any]) -> str:
        return " or ".join(dict.fromkeys(map(str, values)))

    setups, threats = [each.metrics.setup for each in results], [each.metrics.threat for each in results]

    def of(key: str) -> str:
        return listed(getattr(setup, key) for setup in setups)

    starts = listed("no" if s.weights == "pretrained" and s.backbone in OWN_BACKBONES else s.weights for s in setups)
    what = (
        "Accuracy"
        if results[0].labelled
        else "The target has no labels, so this is not accuracy: answers unchanged by the attack,"
    )
    counts = listed(format(result.metrics.n, ",") for result in results)
    left_out = max(result.metrics.left_out for result in results)
    return (
        f"{what} in % with its 95% interval, on {counts} {of('tested_on')} test images"
        f"{f' (a seeded sample that leaves out {left_out:,})' if left_out else ''}"
        f"{f'; mean ± standard deviation of {len(results[0].seeds)} seeds' if len(results[0].seeds) > 1 else ''}. "
        f"{listed(threat.symbol for threat in threats)} attacks "
        f"at ε = {listed(show_eps(threat.eps) for threat in threats)}. "
        f"Protocol: {of('protocol')}, {of('checkpoint')} checkpoint. Preset: {of('preset')}. "
        f"Backbone: {of('backbone')} at {of('resolution')} px, with {starts.replace('none', 'no')} starting weights. "
        f"Teacher: {of('teacher_backbone')}, pre-trained by {of('pretraining')}."
    )


def tables_of(results: Sequence[Result]) -> list[Table]:
    tables = []
    for rows in by_task(results):
        reference, setup = main_result(rows), rows[0].metrics.setup
        names = sorted(
            dict.fromkeys(name for row in rows for name in row.figures),
            key=lambda name: (name == "certified", name == "worst case"),
        )
        columns = {"row": [_row_name(row) for row in rows]}
        if len({row.metrics.eps for row in rows}) > 1:
            columns["ε"] = [show_eps(row.metrics.eps) for row in rows]
        for name in names:
            title = name if reference.labelled else f"unchanged, {name}"
            columns[title] = [str(row.figures.get(name, "")) for row in rows]
        columns["mean over classes, clean / worst case"] = [row.class_means for row in rows]
        columns[f"worst case against {reference.row}"] = [row.against(reference) for row in rows]
        columns["published clean / pgd20"] = [_published(row) for row in rows]
        columns["training"] = [f"{row.seconds:.0f} s" if row.seconds else "" for row in rows]
        columns["checks"] = ["FAILED" if row.failures else "passed" for row in rows]
        kept = {title: cells for title, cells in columns.items() if any(cells)}
        cells = [list(row) for row in zip(*kept.values(), strict=True)]
        tables.append(Table(f"{setup.source} → {setup.target}", _caption(rows), list(kept), cells))
    return tables


def overview(results: Sequence[Result]) -> list[Table]:
    """Methods against tasks, where there are several of both."""
    tasks, rows = by_task(results), dict.fromkeys(result.row for result in results)
    if len(tasks) < 2 or len(rows) < 2 or not all(result.labelled for result in results):
        return []

    def cell(result: Result) -> str:
        pair = (result.figures[name] for name in ("clean", "worst case"))
        ours = " / ".join(str(figure).partition(" [")[0] for figure in pair) + " FAILED" * bool(result.failures)
        return f"{ours} ({theirs})" if (theirs := _published(result)) else ours

    cells = {(result.row, result.task): cell(result) for result in results}
    names, seeds = [own[0].task for own in tasks], len(results[0].seeds)
    sizes = ", ".join(f"{own[0].task} {own[0].metrics.n:,}" for own in tasks)
    caption = (
        f"Clean / worst-case accuracy in %{f', mean ± standard deviation of {seeds} seeds' * (seeds > 1)}. "
        f"In brackets, the published clean / PGD-20. Test images: {sizes}."
    )
    return [
        Table(
            "Methods against tasks",
            caption,
            ["row", *names],
            [[row, *(cells.get((row, name), "") for name in names)] for row in rows],
        )
    ]


def as_markdown(table: Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_|<>&$]|\](?=\())", r"\\\1", cell)

    lines = [[*map(text, table.header)], ["---"] * len(table.header), *([*map(text, row)] for row in table.rows)]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"### {text(table.title)}\n\n{body}\n\n{text(table.caption)}\n"


LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}
    | {"→": r"$\to$", "ε": r"$\epsilon$", "±": r"$\pm$", "∞": r"$_\infty$"}
)


def as_latex(table: Table) -> str:
    header, *rows = (
        " & ".join(cell.translate(LATEX) for cell in line) + r" \\" for line in [table.header, *table.rows]
    )
    caption = f"{table.title}. {table.caption}".translate(LATEX)
    lines = [r"\begin{table}", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"]
    return "\n".join([*lines, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def as_csv(results: Sequence[Result]) -> str:
    """One line for each figure, as plain numbers."""
    text = io.StringIO()
    writer = csv.writer(text)
    setup_keys = ["protocol", "checkpoint", "backbone", "teacher_backbone", "pretraining"]
    writer.writerow(
        ["task", "row", "attack", "measure", "mean", "sd", "low", "high", "n", "seeds", "eps", "published", *setup_keys]
    )
    for result in results:
        paper = dict(zip(("clean", "pgd20"), _published(result).split(" / "), strict=False))
        for name, figure in result.figures.items():
            numbers = [
                None if value is None else round(100 * value, 2) for value in (figure.mean, figure.spread, *figure.ci95)
            ]
            cells = [result.task, _row_name(result), name, "accuracy" if result.labelled else "unchanged", *numbers]
            cells += [result.metrics.n, len(result.seeds), result.metrics.eps, paper.get(name)]
            cells += [getattr(result.metrics.setup, key) for key in setup_keys]
            writer.writerow(map(spreadsheet_text, cells))
    return text.getvalue()


def write_tables(results: Sequence[Result], folder: Path) -> None:
    tables = [*overview(results), *tables_of(results)]
    write_text(folder / "results.md", "\n".join(map(as_markdown, tables)))
    write_text(folder / "results.tex", "\n".join(map(as_latex, tables)))
    write_text(folder / "results.csv", as_csv(results))
    summary: dict[str, Any] = {}
    for result in results:
        prefix = "" if result.labelled else "unchanged_"
        means = {prefix + name.replace(" ", "_"): round(figure.mean, 4) for name, figure in result.figures.items()}
        summary.setdefault(result.task, {})[result.row] = means
    write_json(folder / "summary.json", summary)
