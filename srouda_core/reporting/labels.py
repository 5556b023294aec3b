"""The CSV file of `predict`."""

from collections.abc import Iterable
from pathlib import Path

from ..errors import UserError
from ..evaluation.prediction import Prediction
from ..files import spreadsheet
from ..outputs import LABEL_COLUMNS


def write_labels(rows: Iterable[Prediction], path: Path) -> int:
    """Counts the rows. If `rows` end in an error, those before it are kept, if any."""
    count, failure = 0, None
    with spreadsheet(path, LABEL_COLUMNS) as write_row:
        try:
            for row in rows:
                write_row([str(row.path), row.label, f"{row.confidence:.4f}"])
                count += 1
        except UserError as error:
            if not count:
                raise
            failure = UserError(f"{error}\nThe other {count:,} are labelled in {path}.")
    if failure:
        raise failure
    return count
