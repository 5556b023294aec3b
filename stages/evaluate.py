from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from srouda_core.errors import UserError
from srouda_core.files import read_json, write_json

from .options import Assignments, ParamsFile, RowName, SeedChoice, TaskName, check_out, load_params
from .project import Project
from .terminal import show_metrics, start_work

if TYPE_CHECKING:
    from srouda_core.config.params import Params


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
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Measure accuracy under attack. With any option up to --out, or --set, it leaves the pipeline's outputs alone."""
    named = {"attacks": attack or None, "eps": eps, "step": step, "restarts": restarts, "limit": limit}
    if not assignments and all(value is None for value in (model, target, out, *named.values())):
        _run_stage(Project(params, None, task), row, seed)
        return

    loaded = load_params(params, assignments, {f"evaluate.{key}": value for key, value in named.items()})
    if out:
        check_out(out, ".json")
    if model:
        data = model.parent / "data"
    else:
        project = Project(params, assignments, task)
        rows = project.rows(row)
        chosen = next((each for each in rows if each.name == "srouda"), rows[-1])
        model = project.made(project.student_folder(chosen, project.seeds(seed)[0]) / "model.safetensors", "self-train")
        data = project.data
    metrics = _by_hand(loaded, model, target, data)
    show_metrics(f"{model} on {target or 'its test images'}", metrics)
    if out:
        write_json(out, metrics)


def _run_stage(project: Project, row: str | None, seed: int | None) -> None:
    cells = product(project.rows(row), project.seeds(seed))
    progress = start_work()
    from srouda_core.evaluation.evidence import gather_evidence

    for chosen, number in cells:
        teacher = project.made(project.teacher_folder(chosen.teacher, number), "pretrain")
        student = project.made(project.student_folder(chosen, number), "self-train")
        folder, settings = (
            project.evaluation_folder(chosen, number),
            project.settings(number, chosen.teacher, chosen.student),
        )
        gather_evidence(project.data, teacher, student, settings, folder, progress)
        show_metrics(f"{chosen.name}, seed {number}", read_json(folder / "metrics.json"))


def _by_hand(params: Params, file: Path, target: str | None, data: Path) -> dict[str, Any]:
    from srouda_core.config.names import check_domain

    if target is not None:
        check_domain(target, "--target")
    progress = start_work()
    from srouda_core.data.shards import ImageSet
    from srouda_core.evaluation.evidence import evaluate_model
    from srouda_core.evaluation.unseen import unseen_images
    from srouda_core.models.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(file)
    model = checkpoint.model
    settings = params.settings("digits" if model.input_shape[1] <= 64 else "photos")
    if checkpoint.eps is not None and "eps" not in params.overrides:
        settings = settings.model_copy(update={"eps": checkpoint.eps})
    with TemporaryDirectory() as scratch:
        if target is not None:
            images = unseen_images(checkpoint, target, Path(scratch), progress)
        else:
            task = read_json(data / "task.json") if (data / "task.json").is_file() else {}
            if (task.get("classes"), task.get("input_shape")) != (model.classes, list(model.input_shape)):
                raise UserError(f"--target is needed: no prepared test images of its own lie beside {file}.")
            images = ImageSet.open(data / f"{settings.evaluate.domain}_test")
        return evaluate_model(model, images, settings, progress)
