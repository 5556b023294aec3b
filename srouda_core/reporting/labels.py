"""The CSV file of `predict`."""

from collections.abc import Iterable
from pathlib import Path

from ..errors import UserError
from ..evaluation.prediction import Prediction
from ..files import spreadsheet
from ..outputs import LABEL_COLUMNS


def write_labels(rows: Iterable[tuple[Prediction, list[tuple[str, float]]]], top: int, path: Path) -> tuple[int, int]:
    """Counts all rows, and the declined ones. If `rows` end in an error, those before it are kept, if any."""
    count, declined, failure = 0, 0, None
    more = [f"{column}_{rank}" for rank in range(2, top + 1) for column in ("class", "confidence")]
    with spreadsheet(path, [*LABEL_COLUMNS, *more]) as write_row:
        try:
            for row, best in rows:
                others = [cell for name, share in best[1:] for cell in (name, f"{share:.4f}")]
                write_row([str(row.path), row.label, f"{row.confidence:.4f}", row.nearest, *others])
                count, declined = count + 1, declined + (not row.label)
        except UserError as error:
            if not count:
                raise
            failure = UserError(f"{error}\nThe other {count:,} are labelled in {path}.")
    if failure:
        raise failure
    return count, declined
