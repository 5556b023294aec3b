from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from srouda_core import outputs
from srouda_core.errors import UserError, suggestion
from srouda_core.files import write_json

from .options import Device
from .terminal import Terminal, complain, say, show_table

GROUPS = ("attacks", "step", "runs", "prepare", "dial", "start-up", "strength")


def bench(
    context: Context,
    out: Annotated[Path | None, Option(help="Also write every figure to this .json file.")] = None,
    only: Annotated[list[str] | None, Option(help=f"One of {', '.join(GROUPS)}; repeats. Default: all.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed rounds, after one to warm up.")] = 3,
    model: Annotated[Path | None, Option(help="For strength: the checkpoint to attack.")] = None,
    target: Annotated[str | None, Option(help="For strength: a labelled domain, folder or list file.")] = None,
    eps: Annotated[list[str] | None, Option(help="For strength: a budget; repeats. Default: 8/255.")] = None,
    limit: Annotated[int, Option(min=1, help="For strength: the size of the seeded sample.")] = 1000,
    device: Device = None,
) -> None:
    """Set our speed beside the peers' and, given a model, the strength of our attacks. Run nothing else meanwhile."""
    for group in only or ():
        if group not in GROUPS:
            raise UserError(f"--only: '{group}' is not a group. {suggestion(group, GROUPS)}")
    if (model or target or "strength" in (only or ())) and not (model and target):
        raise UserError("The group strength needs --model and --target.")
    if out:
        outputs.check_file(out, outputs.TIMINGS)
    from srouda_core.benchmark import strength, suite, timing
    from srouda_core.config.names import parse_eps, show_eps
    from srouda_core.hardware import use_device

    context.with_resource(use_device(device))
    budgets, groups = [parse_eps(text) for text in eps or ["8/255"]], only or GROUPS
    machine, rate = timing.machine(), timing.matmul_rate()
    figures: dict[str, Any] = {"machine": machine, "matmul_operations_per_second": rate, "rounds": rounds, "rows": []}
    for row in suite.timed_rows(groups, rounds, Terminal()):
        complain(f"{row['work']}: {row['seconds']:.2f} s", style=None)
        figures["rows"].append(row)
    if figures["rows"]:
        header = ["work", "ours, s", "fastest peer", "ratio", "images/s", "peak MB, ours / peer", "of matmul rate"]
        show_table("Speed", header, [_cells(row) for row in figures["rows"]])
        say(
            f"Medians of {rounds} round(s) on {machine}, which multiplies matrices at {rate / 1e9:,.0f} GFLOP/s.", "dim"
        )
        say("The rows for whole runs compare a better recipe with a longer schedule, not like work.", "dim")
    if model and target and "strength" in groups:
        rows = figures["strength"] = strength.strength_rows(model, target, budgets, limit, Terminal())
        columns = ["clean", "ours", "peer"]
        cells = [[row["attack"], show_eps(row["eps"]), *(f"{100 * row[key]:.2f}" for key in columns)] for row in rows]
        show_table(f"{model} on {target}", ["attack", "ε", *columns], cells)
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
