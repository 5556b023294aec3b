"""Progress, tables and messages. Results go to standard output, all else to standard error."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

from srouda_core.progress import SILENT, Advance, Progress

if TYPE_CHECKING:
    from rich.console import Console

    from srouda_core.reporting.results import Result

LINE_SECONDS = 10
UNWRAPPED = 200


def _console(errors: bool = False) -> Console:
    from rich.console import Console

    width = None if (sys.stderr if errors else sys.stdout).isatty() else UNWRAPPED
    return Console(stderr=errors, markup=False, highlight=False, emoji=False, width=width)


def _printable(text: str) -> str:
    """File and class names must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str, style: str | None = None) -> None:
    _console().print(_printable(text), style=style, soft_wrap=True)


def complain(text: str, style: str | None = "bold red") -> None:
    _console(errors=True).print(_printable(text), style=style, soft_wrap=True)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


class Terminal(Progress):
    def note(self, text: str) -> None:
        complain(text, style="yellow")

    @contextmanager
    def task(self, name: str, total: int, done: int = 0) -> Iterator[Advance]:
        drawn = self._bar if sys.stderr.isatty() else self._lines
        with (drawn if total > done else super().task)(_printable(name), total, done) as advance:
            yield advance

    @contextmanager
    def _bar(self, name: str, total: int, done: int) -> Iterator[Advance]:
        from rich import progress

        columns = [
            progress.TextColumn("{task.description:<16}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
        ]
        left = progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True)
        with progress.Progress(*columns, left, console=_console(errors=True), refresh_per_second=2) as bar:
            task = bar.add_task(name, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)

    @contextmanager
    def _lines(self, name: str, total: int, done: int) -> Iterator[Advance]:
        started = shown = monotonic()
        count = done

        def advance(amount: int) -> None:
            nonlocal count, shown
            count, now = count + amount, monotonic()
            if now - shown > LINE_SECONDS and done < count < total:
                shown, left = now, (now - started) / (count - done) * (total - count)
                print(f"{name}: {count}/{total}, {clock(left)} left", file=sys.stderr, flush=True)

        yield advance
        print(f"{name}: {total}/{total} in {clock(monotonic() - started)}", file=sys.stderr, flush=True)


def start_work() -> Progress:
    """Loads torch, tunes the process, and gives the progress display; under torchrun only the first process draws."""
    from srouda_core.hardware import tune_process

    tune_process()
    return Terminal() if os.environ.get("RANK", "0") == "0" else SILENT


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Column, Table

    columns = [Column(_printable(name), overflow="fold") for name in header]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(_printable, row))
    say(f"\n{title}", style="bold")
    _console().print(table)


def show_metrics(title: str, metrics: dict[str, Any]) -> None:
    from srouda_core.config.names import show_eps
    from srouda_core.reporting.results import Figure, failed_checks, shares

    measure = "accuracy" if metrics["clean"] is not None else "no labels: answers unchanged"
    names = {"cw": "cw (margin loss, L∞)"}
    rows = [[names.get(name, name), str(Figure.of([share], metrics["n"]))] for name, share in shares(metrics).items()]
    show_table(title, ["attack", f"{measure}, % [95% interval]"], rows)
    left_out = f", a seeded sample that leaves out {metrics['left_out']:,}" if metrics["left_out"] else ""
    say(f"{metrics['n']:,} images{left_out}; ε = {show_eps(metrics['eps'])}.")
    for failure in failed_checks(metrics):
        complain(f"CHECK FAILED. {failure}")
    if not failed_checks(metrics):
        say(f"All {len(metrics['checks'])} checks against false robustness passed.")


def show_results(results: Sequence[Result]) -> None:
    from srouda_core.reporting.tables import tables_of

    for table in tables_of(results):
        if len(table.rows) == 1:  # upright, it fits any terminal
            show_table(table.title, ["", table.rows[0][0]], list(zip(table.header[1:], table.rows[0][1:], strict=True)))
        else:
            show_table(table.title, table.header, table.rows)
        say(table.caption, style="dim")
    for result in results:
        for warning in result.warnings:
            complain(f"Warning, {result.row}: {warning}", style="yellow")
        for failure in result.failures:
            complain(f"CHECK FAILED, {result.row}. {failure}")
