from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import check_out
from .terminal import say, working


def predict(
    model: Annotated[Path, Argument(help="A checkpoint.")],
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    out: Annotated[Path, Option(help="A .csv file, with the columns path, label and confidence.")],
) -> None:
    """Label images. Files that cannot be read are named, and the rest still labelled."""
    check_out(out, ".csv")
    from srouda_core.evaluation import prediction
    from srouda_core.reporting.tables import write_labels

    with working() as progress:
        paths = list(prediction.each_image(images, progress))
        count = write_labels(progress.each("predict", prediction.predict(model, paths), len(paths)), out)
    say(f"Labelled {count:,} image(s) in {out}")
