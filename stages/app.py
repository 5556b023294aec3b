"""The Typer app, and what becomes of errors."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from srouda_core.errors import DivergedError, UserError

from . import (
    ablate,
    bench,
    check,
    dial,
    evaluate,
    export,
    predict,
    prepare,
    pretrain,
    report,
    run,
    self_train,
    strength,
)
from .terminal import complain

app = typer.Typer(
    help="Robust unsupervised domain adaptation: a classifier for an unlabelled domain that stays right under attack.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**options: Any) -> None:
        try:
            command(**options)
        except (UserError, DivergedError) as error:
            complain(f"Error: {error}")
            raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            complain(
                f"Error: {where}{error.strerror or error}. Check the path, its permissions and the free disk space."
            )
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            complain("Stopped. The same command goes on from the last saved state.")
            raise typer.Exit(130) from None

    return guarded


_PANELS: dict[str, list[Callable[..., None]]] = {
    "Commands": [run.run, predict.predict, export.export, dial.dial, bench.bench, strength.strength],
    "Stages of `dvc repro`": [
        check.check,
        prepare.prepare,
        pretrain.pretrain,
        self_train.self_train,
        evaluate.evaluate,
        ablate.ablate,
        report.report,
    ],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        parser = dial.SpacedLists if _command is dial.dial else None
        app.command(rich_help_panel=_panel, cls=parser)(_with_plain_errors(_command))
app.command(hidden=True)(_with_plain_errors(check.watch))


def main() -> None:
    app()
