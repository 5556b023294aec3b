from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from srouda_core import outputs
from srouda_core.config.names import named_domain, parse_floors

from .options import Assignments, Device, ParamsFile, RowName, SeedChoice, TaskName, load_params
from .project import locate, run_stage
from .terminal import say, show_metrics, working


def evaluate(
    model: Annotated[Path | None, Option(help="A checkpoint. Default: the pipeline's student.")] = None,
    target: Annotated[
        str | None, Option(help="A domain, folder or list file. Default: the model's test images.")
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option(help="fgsm, pgdN, cw (the margin loss under PGD), apgd-short, apgd, square, autoattack; repeats."),
    ] = None,
    norm: Annotated[str | None, Option(help="linf or l2. Default: the model's.")] = None,
    eps: Annotated[str | None, Option(help="The budget, such as 8/255 or 0.3. Default: the model's.")] = None,
    step: Annotated[float | None, Option(help="Step size of PGD and CW, as a share of eps.")] = None,
    restarts: Annotated[int | None, Option(help="Random starts for each image.")] = None,
    limit: Annotated[int | None, Option(help="Evaluate a seeded sample of this many images.")] = None,
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Exit with 1 if the model is worse than this one, beyond noise.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SHARE", help="Exit with 1 under this floor: clean=0.9, pgd20=85%, worst-case=0.8; repeats."
        ),
    ] = None,
    report: Annotated[Path | None, Option(help="Also write the report to this .html file.")] = None,
    out: Annotated[Path | None, Option(help="Also write the figures to this .json file.")] = None,
    task: TaskName = None,
    row: RowName = None,
    seed: SeedChoice = None,
    device: Device = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Measure accuracy under attack. With any option up to --out, or --set, it leaves the pipeline's outputs alone."""
    from srouda_core.config.grid import row_cells

    named = {"attacks": attack or None, "norm": norm, "eps": eps, "step": step, "restarts": restarts, "limit": limit}
    loaded = load_params(params, assignments, {f"evaluate.{key}": value for key, value in named.items()})
    if not assignments and all(
        value is None for value in (model, target, against, require or None, report, out, *named.values())
    ):
        for job, metrics in run_stage("evaluate", loaded, row_cells(loaded, task, row, seed), device):
            show_metrics(f"{job.cell.row}, seed {job.cell.seed}", metrics)
        return
    required = parse_floors(require or [])
    for path, kind, option in ((out, outputs.METRICS, "--out"), (report, outputs.REPORT, "--report")):
        if path:
            outputs.check_file(path, kind, [target] if target and not named_domain(target) else [], option)
    from srouda_core.evaluation.unseen import evaluate_checkpoint
    from srouda_core.pipeline import PREPARE, SELF_TRAIN

    if model:
        data = model.parent / "data"
    else:
        cells = row_cells(loaded, task, row, seed)
        cell = next(cell for name in ("srouda", cells[-1].row) for cell in cells if cell.row == name)
        model, data = locate(SELF_TRAIN, cell) / "model.safetensors", locate(PREPARE, cell)
    with working(device) as progress:
        judged = evaluate_checkpoint(model, target, data, loaded, progress, against, required, bool(report))
    for path, figures in ((against, judged.other), (model, judged.metrics)):
        if figures:
            show_metrics(f"{path} on {target or 'the test images'}", figures)
    if out:
        judged.metrics.write_json(out)
    if report and judged.evaluation:
        from srouda_core.reporting.page import write_report
        from srouda_core.reporting.results import Result

        write_report([Result("", judged.evaluation.metrics.setup.method, [judged.evaluation])], report)
        say(f"Report: {report}")
    for passed, text in judged.findings:
        say(f"{'Passed' if passed else 'FAILED'}. {text}", "green" if passed else "bold red")
    if not all(finding.passed for finding in judged.findings):
        raise Exit(1)
