"""Where a command may write. It is asked before any work, so that a slip of the hand costs the user nothing."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from .errors import UserError
from .files import RUN_MARKER

LABEL_COLUMNS = ("path", "label", "confidence", "nearest")
ENDS = 1 << 22  # bytes at each end of a file, in which its mark lies


class Kind(NamedTuple):
    ending: str
    mark: bytes  # a pattern that only our files of this kind match


LABELS = Kind(".csv", rb"\Apath,label,confidence(,nearest(,class_\d+,confidence_\d+)*)?\r\n")
METRICS = Kind(".json", rb'(?s)\A\{\n  "format": \d+,\n  "n": (?!.*\n  "setup": )')
TIMINGS = Kind(".json", rb'\A\{\n  "machine": .*\n  "matmul_operations_per_second": ')
ONNX = Kind(".onnx", rb"With Pillow: Image\.draft")
REPORT = Kind(".html", rb"<title>SRoUDA: ")


def refuse_inside(out: Path, inputs: Iterable[str | PathLike[str]]) -> None:
    for name in inputs:
        if (path := Path(name).expanduser()).exists() and out.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"--out: {out} lies in the input {path}, which is never written to. Name a place outside it."
            )


def refuse_other_kind(path: Path, kind: Kind) -> None:
    if path.exists() and (size := path.stat().st_size):
        with path.open("rb") as file:
            start = file.read(ENDS)
            file.seek(max(len(start), size - ENDS))
            if not re.search(kind.mark, start + file.read()):
                raise UserError(f"{path} exists, and this command did not write it. Move it, or write elsewhere.")


def check_file(path: Path, kind: Kind, inputs: Iterable[str | PathLike[str]] = (), option: str = "--out") -> None:
    if path.suffix.lower() != kind.ending or path.is_dir():
        raise UserError(f"{option}: {path} must name a file that ends in {kind.ending}.")
    refuse_inside(path, inputs)
    if (path.parent / RUN_MARKER).exists() and path.name in ("report.html", "metrics.json"):
        raise UserError(f"{option}: {path} belongs to a run's results. Choose another name.")
    refuse_other_kind(path, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.parent).close()


def check_grid_folder(folder: Path) -> None:
    """DVC deletes a stage's outputs before it runs, whoever wrote them."""
    if (folder / RUN_MARKER).exists():
        raise UserError(f"{folder} holds the results of a `run`, and the stages would write there. Rename it first.")
    refuse_other_kind(folder / "report.html", REPORT)
