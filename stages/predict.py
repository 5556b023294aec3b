from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from srouda_core import outputs

from .options import Device
from .terminal import say, working


def predict(
    model: Annotated[Path, Argument(help="A checkpoint.")],
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    out: Annotated[Path, Option(help="A .csv file, with the columns path, label, confidence and nearest.")],
    top: Annotated[int, Option(min=1, help="Give this many best classes.")] = 1,
    device: Device = None,
) -> None:
    """Label images; a declined one gets an empty label. Unreadable files are named, and the rest still labelled."""
    outputs.check_file(out, outputs.LABELS, images)
    from srouda_core.evaluation import prediction
    from srouda_core.models.checkpoint import load_model
    from srouda_core.reporting.labels import write_labels

    with working(device) as progress:
        paths, loaded = list(prediction.each_image(images, progress)), load_model(model)
        top = min(top, len(loaded.classes))
        rows = progress.each("predict", prediction.ranked(loaded, paths, top), len(paths))
        count, declined = write_labels(rows, top, out)
    say(f"Labelled {count - declined:,} image(s){f' and declined {declined:,}' if declined else ''} in {out}")
