from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from srouda_core import outputs
from srouda_core.errors import UserError, suggestion
from srouda_core.files import write_json

from .options import Device
from .terminal import Terminal, complain, say, show_table

OF_A_MODEL = ("strength", "verdicts", "autoattack")
GROUPS = ("attacks", "step", "runs", "prepare", "dial", "start-up", *OF_A_MODEL)
STRENGTH_IMAGES = 1000


def bench(
    context: Context,
    out: Annotated[Path | None, Option(help="Also write every figure to this .json file.")] = None,
    only: Annotated[list[str] | None, Option(help=f"{', '.join(GROUPS)}; repeats. Default: all but the last.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed rounds, after one to warm up.")] = 3,
    model: Annotated[list[Path] | None, Option(help="For the last three groups: a checkpoint; repeats.")] = None,
    target: Annotated[list[str] | None, Option(help="For each checkpoint: labelled images.")] = None,
    eps: Annotated[
        list[str] | None, Option(help="A budget; repeats. Default: 8/255 for strength, else one that breaks half.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="The size of the seeded sample.")] = None,
    device: Device = None,
) -> None:
    """Set our speed beside the peers' and, given a model, the strength of our attacks. Run nothing else meanwhile."""
    for group in only or ():
        if group not in GROUPS:
            raise UserError(f"--only: '{group}' is not a group. {suggestion(group, GROUPS)}")
    if len(model or ()) != len(target or ()) or (not model and {*OF_A_MODEL} & {*(only or ())}):
        raise UserError(f"The groups {', '.join(OF_A_MODEL)} need --model, and a --target for each.")
    if out:
        outputs.check_file(out, outputs.TIMINGS)
    from srouda_core.benchmark import strength, suite, timing, verdicts
    from srouda_core.config.names import parse_eps, show_eps
    from srouda_core.hardware import use_device

    context.with_resource(use_device(device))
    budgets, groups = [parse_eps(text) for text in eps or ()], only or GROUPS[:-1]
    pairs = list(zip(model or (), target or (), strict=True))
    machine, rate = timing.machine(), timing.matmul_rate()
    figures: dict[str, Any] = {"machine": machine, "matmul_operations_per_second": rate, "rounds": rounds, "rows": []}
    judged = (
        verdicts.verdict_rows(group, *pair, budgets, limit, rounds, Terminal())
        for group in OF_A_MODEL[1:]
        if group in groups
        for pair in pairs
    )
    for row in chain(suite.timed_rows(groups, rounds, Terminal()), *judged):
        complain(f"{row['work']}: {row['seconds']:.2f} s", style=None)
        figures["rows"].append(row)
    if figures["rows"]:
        header = ["work", "ours, s", "fastest peer", "ratio", "images/s", "peak MB, ours / peer", "of matmul rate"]
        counts = " or ".join(dict.fromkeys(str(len(row["timings"][timing.OURS]["seconds"])) for row in figures["rows"]))
        show_table("Speed", header, [_cells(row) for row in figures["rows"]])
        say(
            f"Medians of {counts} round(s) on {machine}, which multiplies matrices at {rate / 1e9:,.0f} GFLOP/s.", "dim"
        )
        if "runs" in groups:
            say("The rows for whole runs compare a better recipe with a longer schedule, not like work.", "dim")
        for row in (row for row in figures["rows"] if "standing" in row):
            say(f"{row['work']}: images left standing in each round, {row['standing']}", "dim")
    for file, name in pairs if "strength" in groups else ():
        rows = strength.strength_rows(file, name, budgets or [8 / 255], limit or STRENGTH_IMAGES, Terminal())
        figures.setdefault("strength", []).extend(rows)
        columns = ["clean", "ours", "peer"]
        cells = [[row["attack"], show_eps(row["eps"]), *(f"{100 * row[key]:.2f}" for key in columns)] for row in rows]
        show_table(f"{file} on {name}", ["attack", "ε", *columns], cells)
        say(f"Accuracy in % on {rows[0]['n']:,} images; lower is stronger.", "dim")
    if out:
        write_json(out, figures)


def _cells(row: dict[str, Any]) -> list[str]:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    peaks = [row["timings"][name]["peak_megabytes"] for name in ("srouda", row["peer"]) if name]
    return [
        row["work"],
        f"{row['seconds']:.2f}",
        row["peer"] or "",
        shown(row["ratio"], "{:.1f}×"),
        shown(row["images_per_second"], "{:,.1f}"),
        " / ".join(f"{peak:,.0f}" for peak in peaks if peak is not None),
        shown(row["matmul_share"], "{:.0%}"),
    ]
