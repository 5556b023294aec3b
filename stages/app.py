"""The Typer app, and what becomes of errors."""

import sys
import traceback
from collections.abc import Callable
from functools import wraps
from io import TextIOWrapper
from typing import Annotated, Any

import typer

from srouda_core import __version__
from srouda_core.errors import DivergedError, UserError, plain_os_errors

from . import ablate, bench, check, dial, evaluate, export, predict, prepare, pretrain, report, run, self_train
from .terminal import complain, say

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
            with plain_os_errors():
                command(**options)
        except (UserError, DivergedError) as error:
            complain(f"Error: {error}")
            raise typer.Exit(2 if isinstance(error, UserError) else 3) from None
        except KeyboardInterrupt:
            complain("Stopped. The same command goes on from the last saved state.")
            raise typer.Exit(130) from None
        except typer.Exit, typer.TyperException:
            raise
        except BrokenPipeError:  # Typer would make it a 1, which means a failed gate
            raise typer.Exit(3) from None
        except Exception:
            traceback.print_exc()
            raise typer.Exit(3) from None

    return guarded


def _show_version(asked: bool) -> None:
    if asked:
        say(f"srouda {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    pass


_STAGES = [check.check, prepare.prepare, pretrain.pretrain, self_train.self_train, evaluate.evaluate, ablate.ablate]
_PANELS: dict[str, list[Any]] = {
    "Commands": [run.run, predict.predict, export.export, dial.dial, bench.bench],
    "Stages of `dvc repro`": [*_STAGES, report.report],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        parser = dial.SpacedLists if _command is dial.dial else None
        app.command(rich_help_panel=_panel, cls=parser)(_with_plain_errors(_command))
app.command(hidden=True)(_with_plain_errors(check.watch))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # whatever the locale: a log that is piped on Windows has no ε or →
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    app()
