from pathlib import Path
from typing import Annotated

from typer import Option

from srouda_core import outputs
from srouda_core.config.names import named_domain

from .options import Assignments, Device, ParamsFile, RowName, SeedChoice, TaskName, load_params
from .project import locate, run_stage
from .terminal import show_metrics, working


def evaluate(
    model: Annotated[Path | None, Option(help="A checkpoint. Default: the pipeline's student.")] = None,
    target: Annotated[
        str | None, Option(help="A domain, folder or list file. Default: the model's test images.")
    ] = None,
    attack: Annotated[
        list[str] | None, Option(help="fgsm, pgdN, cw (the margin loss under L∞ PGD), apgd or autoattack; repeats.")
    ] = None,
    eps: Annotated[str | None, Option(help="The L∞ budget, such as 8/255 or 0.3. Default: the model's.")] = None,
    step: Annotated[float | None, Option(help="Step size of PGD and CW, as a share of eps.")] = None,
    restarts: Annotated[int | None, Option(help="Random starts for each image.")] = None,
    limit: Annotated[int | None, Option(help="Evaluate a seeded sample of this many images.")] = None,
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

    named = {"attacks": attack or None, "eps": eps, "step": step, "restarts": restarts, "limit": limit}
    loaded = load_params(params, assignments, {f"evaluate.{key}": value for key, value in named.items()})
    if not assignments and all(value is None for value in (model, target, out, *named.values())):
        for job, metrics in run_stage("evaluate", loaded, row_cells(loaded, task, row, seed), device):
            show_metrics(f"{job.cell.row}, seed {job.cell.seed}", metrics)
        return
    if out:
        outputs.check_file(out, outputs.METRICS, [target] if target and not named_domain(target) else [])
    from srouda_core.evaluation.unseen import evaluate_checkpoint
    from srouda_core.pipeline import PREPARE, SELF_TRAIN

    if model:
        data = model.parent / "data"
    else:
        cells = row_cells(loaded, task, row, seed)
        cell = next(cell for name in ("srouda", cells[-1].row) for cell in cells if cell.row == name)
        model, data = locate(SELF_TRAIN, cell) / "model.safetensors", locate(PREPARE, cell)
    with working(device) as progress:
        metrics = evaluate_checkpoint(model, target, data, loaded, progress)
    show_metrics(f"{model} on {target or 'its test images'}", metrics)
    if out:
        metrics.write_json(out)
