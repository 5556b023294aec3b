import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .options import Assignments, Device, ParamsFile, load_params
from .terminal import is_first_process, say, show_results, working


def run(
    source: Annotated[
        list[str], Option(help="Labelled images: a named domain, class folders or a list file; repeats.")
    ],
    target: Annotated[str, Option(help="The same, or any folder of unlabelled images.")],
    out: Annotated[Path, Option(help="The folder for the results and the resume state.")],
    target_test: Annotated[str | None, Option(help="Labelled target images to test on.")] = None,
    from_: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Start from an earlier model, in fewer steps.")
    ] = None,
    method: Annotated[
        str | None, Option(help="srouda, uda, source-at, at-uda, uda-at, rfa, dial, artuda, dart, tarot, certified.")
    ] = None,
    preset: Annotated[str | None, Option(help="fast or paper.")] = None,
    effort: Annotated[
        float | None, Option(help="Multiplies the training steps: more is slower, and more robust.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="The student's starting weights, in place of a download.")
    ] = None,
    teacher_weights: Annotated[
        str | None, Option(metavar="FILE", help="The same, for a teacher's own backbone.")
    ] = None,
    device: Device = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Run every stage for one task, without DVC or git. The same command resumes a run that was stopped."""
    from srouda_core.config.trees import parse_assignments

    load_params(params, assignments, {"self_train.method": method, "preset": preset, "effort": effort})  # before torch
    from srouda_core.run import adapt

    options: dict[str, Any] = {"method": method, "preset": preset, "effort": effort, "seed": seed, "params": params}
    options |= {"target_test": target_test, "from_": from_, "weights": weights, "teacher_weights": teacher_weights}
    with working(device) as progress:
        adapted = adapt(
            source, target, out, **options, settings=parse_assignments(assignments or []), progress=progress
        )
    if is_first_process():
        show_results([adapted.result])
        if not adapted.result.labelled:
            command = [
                "srouda",
                "evaluate",
                "--model",
                str(out / "model.safetensors"),
                "--target",
                str(out / "to-label"),
            ]
            say(f"To measure accuracy, sort {out / 'to-label'} into its folders, then:\n  {shlex.join(command)}")
        say(f"Model: {out / 'model.safetensors'}\nReport: {adapted.report}")
