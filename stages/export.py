from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from srouda_core import outputs

from .terminal import say


def export(
    model: Annotated[Path, Argument(help="A checkpoint.")], out: Annotated[Path, Option(help="The .onnx file.")]
) -> None:
    """Write the model as ONNX: float32 N×C×H×W in [0, 1] to logits, with class names and the resize rule."""
    outputs.check_file(out, outputs.ONNX)
    from srouda_core.data.images import RESIZE_RULE
    from srouda_core.models.checkpoint import load_model
    from srouda_core.models.export import export_onnx

    export_onnx(load_model(model), out, RESIZE_RULE)
    say(f"Wrote {out}")
