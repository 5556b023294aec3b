from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from srouda_core import outputs

from .options import Device
from .terminal import say, working


def predict(
    model: Annotated[Path, Argument(help="A checkpoint.")],
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    out: Annotated[Path, Option(help="A .csv file, with the columns path, label and confidence.")],
    device: Device = None,
) -> None:
    """Label images. Files that cannot be read are named, and the rest still labelled."""
    outputs.check_file(out, outputs.LABELS, images)
    from srouda_core.evaluation import prediction
    from srouda_core.reporting.labels import write_labels

    with working(device) as progress:
        paths = list(prediction.each_image(images, progress))
        count = write_labels(progress.each("predict", prediction.predict(model, paths), len(paths)), out)
    say(f"Labelled {count:,} image(s) in {out}")
