import csv
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from srouda_core.errors import UserError
from srouda_core.files import replacing

from .options import check_out
from .terminal import say, start_work


def predict(
    model: Annotated[Path, Argument(help="A checkpoint.")],
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    out: Annotated[Path, Option(help="A .csv file, with the columns path, label and confidence.")],
) -> None:
    """Label images. Files that cannot be read are named, and the rest still labelled."""
    for path in images:
        if not path.exists():
            raise UserError(f"{path} does not exist. Name image files or folders.")
    check_out(out, ".csv")
    progress = start_work()
    from srouda_core.data.folders import find_images
    from srouda_core.data.images import describe_failures
    from srouda_core.evaluation import prediction
    from srouda_core.models.checkpoint import load_model
    from srouda_core.reporting.tables import spreadsheet_text

    classifier, failures = load_model(model), []
    paths = [file for path in images for file in (find_images(path, progress) if path.is_dir() else [path])]
    with replacing(out) as draft:
        with (
            draft.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
            progress.task("predict", len(paths)) as advance,
        ):
            writer = csv.writer(file)
            writer.writerow(["path", "label", "confidence"])
            for path, answer in prediction.predict(classifier, paths):
                if isinstance(answer, Exception):
                    failures.append((path, answer))
                else:
                    writer.writerow([spreadsheet_text(str(path)), spreadsheet_text(answer[0]), f"{answer[1]:.4f}"])
                advance(1)
        if len(failures) == len(paths):  # an earlier file stays as it is
            raise UserError(f"No image could be read:\n{describe_failures(failures)}")
    say(f"Labelled {len(paths) - len(failures):,} image(s) in {out}")
    if failures:
        raise UserError(
            f"{len(failures):,} file(s) could not be read, and are not in {out}:\n{describe_failures(failures)}"
        )
