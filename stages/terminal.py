"""Progress, tables and messages. Results go to standard output, all else to standard error."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from srouda_core.progress import LOGGED, Advance, Progress, clock

if TYPE_CHECKING:
    from rich.console import Console

    from srouda_core.evaluation.records import Metrics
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


class Terminal(Progress):
    def note(self, text: str, level: int = logging.WARNING) -> None:
        complain(text, style="yellow" if level >= logging.WARNING else None)

    def _losses(self) -> str:
        return "".join(f"  {name.partition(' ')[2]} {loss:.3g}" for name, loss in self.losses.items())

    @contextmanager
    def task(self, name: str, total: int, done: int = 0) -> Iterator[Advance]:
        self.losses = {}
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
        losses = progress.TextColumn("{task.fields[losses]}", "dim", markup=False)
        with progress.Progress(*columns, left, losses, console=_console(errors=True), refresh_per_second=2) as bar:
            task = bar.add_task(name, total=total, completed=done, losses="")
            yield lambda amount: bar.update(task, advance=amount, losses=self._losses())

    @contextmanager
    def _lines(self, name: str, total: int, done: int) -> Iterator[Advance]:
        started = shown = monotonic()
        count = done

        def advance(amount: int) -> None:
            nonlocal count, shown
            count, now = count + amount, monotonic()
            if now - shown > LINE_SECONDS and done < count < total:
                shown, left = now, (now - started) / (count - done) * (total - count)
                print(f"{name}: {count}/{total}, {clock(left)} left{self._losses()}", file=sys.stderr, flush=True)

        yield advance
        print(f"{name}: {total}/{total} in {clock(monotonic() - started)}", file=sys.stderr, flush=True)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def working(device: str | None = None) -> Iterator[Progress]:
    """Loads torch, tunes the process, and gives the progress display; under torchrun only the first process draws."""
    from srouda_core.hardware import tuned

    logging.getLogger("srouda").disabled = not is_first_process()
    with tuned(device):
        yield Terminal() if is_first_process() else LOGGED


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Column, Table

    columns = [Column(_printable(name), overflow="fold") for name in header]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(_printable, row))
    say(f"\n{title}", style="bold")
    _console().print(table)


def show_metrics(title: str, metrics: Metrics) -> None:
    from srouda_core.config.names import show_eps
    from srouda_core.reporting.results import Figure

    measure = "accuracy" if metrics.clean is not None else "no labels: answers unchanged"
    names = {"cw": f"cw (margin loss, {metrics.threat.symbol})"}
    rows = [[names.get(name, name), str(Figure.of([share], metrics.n))] for name, share in metrics.shares.items()]
    show_table(title, ["attack", f"{measure}, % [95% interval]"], rows)
    left_out = f", a seeded sample that leaves out {metrics.left_out:,}" if metrics.left_out else ""
    say(f"{metrics.n:,} images{left_out}; ε = {show_eps(metrics.eps)}.")
    for remark in metrics.remarks:
        say(remark)
    for failure in metrics.failures:
        complain(f"CHECK FAILED. {failure}")
    if not metrics.failures:
        say(f"All {len(metrics.checks)} checks against false robustness passed.")


def show_results(results: Sequence[Result]) -> None:
    from srouda_core.reporting.tables import overview, tables_of

    for table in [*tables_of(results), *overview(results)]:
        if len(table.rows) == 1:  # upright, it fits any terminal
            show_table(table.title, ["", table.rows[0][0]], list(zip(table.header[1:], table.rows[0][1:], strict=True)))
        else:
            show_table(table.title, table.header, table.rows)
        say(table.caption, style="dim")
    for result in results:
        for remark in result.metrics.remarks if len(results) == 1 else ():
            say(remark)
        for warning in result.warnings:
            complain(f"Warning, {result.row}. {warning}")
        for failure in result.failures:
            complain(f"CHECK FAILED, {result.row}. {failure}")
