"""From a list of `path label` lines, or a CSV or TSV file, to the table of its images."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .images import SUFFIXES
from .locating import Locator, is_image_name, roots_of
from .table import SPLIT_WORDS, Row, Table, as_text, check_count, class_key, some, split_of

MAX_BYTES = 1 << 30
TRIED_LINES, MOST_COLUMNS = 40, 12
SEPARATORS = (",", ";", "\t", "|", " ")
LISTED = re.compile(rf"""(["']?)(.*?(?:{"|".join(map(re.escape, SUFFIXES))}))\1(?:\s+(.*))?""", re.IGNORECASE)
LABEL_TITLES = re.compile(
    r"(ground ?truth|gt|label|class|category|categories|target|species|breed|tag|y)(e?s)?( ?(name|id|index|idx))?"
)
SPLIT_TITLES = ("split", "set", "subset", "partition", "data set", "dataset", "usage", "phase")
PATH_TITLES = re.compile(r"(image|img|file|photo|picture)?s? ?(path|name|id|file)?s?")
NO_LABEL = ("", "NaN", "nan", "NA", "N/A", "#N/A", "<NA>", "NULL")


class Line(NamedTuple):
    number: int
    cells: list[str]

    def at(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


class Layout(NamedTuple):
    separator: str
    column: int  # of the paths
    root: Path


def _text_of(file: Path) -> str:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is larger than the limit of 1 GB for a label file. Is it the right file?")
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UserError(f"{file} is not a folder, or text in UTF-8 or UTF-16. Save it as CSV UTF-8.") from None


def _lines(text: str, separator: str) -> Iterator[Line]:
    """Without empty lines and comments."""
    stream = io.StringIO(text, newline=None)
    if separator == " ":
        matches = ((line, LISTED.fullmatch(line)) for line in map(str.strip, stream))
        rows = ([found[2], (found[3] or "").strip('"')] if found else line.split() for line, found in matches)
    else:
        rows = (row for row in csv.reader(stream, delimiter=separator, skipinitialspace=True))
    for number, row in enumerate(rows, start=1):
        # `predict` and spreadsheets guard a cell that looks like a formula with an apostrophe.
        cells = [re.sub(r"^'(?=[=+@-])", "", cell.strip()) for cell in row]
        if any(cells) and not (cells[0].startswith("#") and (separator == " " or not any(map(is_image_name, cells)))):
            yield Line(number, cells)


def _layout(file: Path, text: str, locator: Locator) -> Layout:
    """The separator, column and folder under which most of the first lines name images that exist."""
    samples = {separator: list(islice(_lines(text, separator), TRIED_LINES)) for separator in SEPARATORS}
    scores = {}
    for rank, roots in enumerate(roots_of(file)):
        for separator, lines in samples.items():
            for column in range(min(MOST_COLUMNS, max((len(line.cells) for line in lines), default=0))):
                cells = {line.at(column) for line in lines}
                titled = any(cell and PATH_TITLES.fullmatch(_title(cell)) for cell in cells)
                for root in roots:
                    found = len({locator.find(root, cell) for cell in cells} - {None})
                    named = split_of(file.stem) is not None and split_of(root.name) == split_of(file.stem)
                    scores[Layout(separator, column, root)] = (found, titled, -rank, named)
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or not scores[best][0]:
        raise _nothing_found(file, samples)
    if rivals := {layout.root for layout in scores if scores[layout] == scores[best]} - {best.root}:
        raise UserError(f"{file} could name images in {best.root} or in {some(rivals)}. Move it into the right one.")
    return best


def _nothing_found(file: Path, samples: dict[str, list[Line]]) -> UserError:
    names = [cell for lines in samples.values() for line in lines for cell in line.cells if is_image_name(cell)]
    if not names:
        return UserError(f"{file} names no image that lies near it. Write a line for each: its path, then its label.")
    if re.match(r"[A-Za-z]:|[/\\]", names[0]):
        return UserError(
            f"{file} holds absolute paths that do not exist here, perhaps of another machine: {names[0][:200]}. "
            "Write them from the file's own folder."
        )
    return UserError(
        f"{file} names images that are not found from its folder, such as {names[0][:200]}. Move it beside them."
    )


def _title(cell: str) -> str:
    return re.sub(r"[\W_]+", " ", cell).strip().lower()


def _columns(file: Path, header: Line, lines: Sequence[Line], paths: int) -> tuple[int | None, int | None]:
    """Those of the labels and of the splits."""
    used = sorted({column for line in lines for column, cell in enumerate(line.cells) if cell} - {paths})
    titles = {column: _title(header.at(column)) for column in used}

    def holds_splits(column: int) -> bool:
        words = {line.at(column).lower() for line in lines} - {""}
        if titles[column] in SPLIT_TITLES:
            return any(map(split_of, words))
        return len(words) > 1 and words <= SPLIT_WORDS.keys()

    def counts_rows(column: int) -> bool:  # as pandas writes its index
        cells = {line.at(column) for line in lines}
        return column < paths and len(cells) == len(lines) and all(map(str.isdecimal, cells))

    split = next(filter(holds_splits, used), None)
    titled = [column for column in used if column != split and LABEL_TITLES.fullmatch(titles[column])]
    left = titled or [column for column in used if column != split and not counts_rows(column)]
    groupings = {len({line.at(column) for line in lines}) for column in left}
    if len(left) > 1 and groupings != {len({tuple(map(line.at, left)) for line in lines})}:
        shown = some(header.at(column) or f"column {column + 1}" for column in left)
        raise UserError(f"{file}: any of {shown} could hold the classes. Give that column alone the title `label`.")
    # Columns that say the same, as numbers and as names: the names.
    return min(left, key=lambda column: lines[0].at(column).isdecimal(), default=None), split


def _parts(lines: list[Line], layout: Layout, locator: Locator) -> tuple[Line, list[Line]]:
    """The header, if any, and the lines of images. What comes before both is a title."""
    cells = (line.at(layout.column) for line in lines)
    first = next(index for index, cell in enumerate(cells) if is_image_name(cell) or locator.find(layout.root, cell))
    headers = [
        index for index in range(first) if any(LABEL_TITLES.fullmatch(_title(cell)) for cell in lines[index].cells)
    ]
    endings = is_image_name(lines[first].at(layout.column))
    start = headers[-1] + 1 if headers and not endings else first
    header = lines[headers[-1] if headers else first - 1] if first else Line(0, [])
    return header, [line for line in lines[start:] if line.cells != header.cells]


def _label(cell: str) -> str | None:
    """pandas writes whole numbers as 1.0 where one is missing."""
    label = re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(cell.split()))
    return None if label in NO_LABEL else unicodedata.normalize("NFC", label)


def _refuse_case_twins(file: Path, typed: set[str], labels: set[str]) -> None:
    """`A` and `a` are letters, and folders are distinct on purpose. Typed words that differ in case may be a slip."""
    twins = defaultdict(list)
    for label in sorted(labels):
        twins[class_key(label)].append(label)
    for key, names in twins.items():
        if len(names) > 1 and len(key) > 2 and typed.intersection(names):
            raise UserError(f"{file}: {' and '.join(names)} could be one class or several. Spell them alike, or apart.")


def _numbered(file: Path, rows: list[Row]) -> Table:
    """Where the labels are numbers and each has one folder, the folder names the class."""
    pairs = {(row.name, as_text(row.path.parent.name)) for row in rows if row.name is not None}
    labels, folders = ({pair[side] for pair in pairs} for side in (0, 1))
    if not labels or not all(label.isdecimal() and len(label) < 10 for label in labels):
        _refuse_case_twins(file, labels - {label for label, folder in pairs if label == folder}, labels)
        return Table(str(file), rows)
    names = (
        dict(pairs) if 1 < len(pairs) == len(labels) == len(folders) else {label: class_key(label) for label in labels}
    )
    rows = [row._replace(name=row.name and names[row.name]) for row in rows]
    return Table(str(file), rows, {name: int(label) for label, name in names.items()})


def file_table(file: Path) -> Table:
    text, locator = _text_of(file), Locator()
    check_count(text.count("\n") - TRIED_LINES, file)
    try:
        layout = _layout(file, text, locator)
        header, lines = _parts(list(_lines(text, layout.separator)), layout, locator)
    except csv.Error as error:
        raise UserError(f"{file} cannot be read as a table ({error}). Check its quotes.") from None
    if layout.separator == " ":
        header = Line(0, [])
    label, split = _columns(file, header, lines, layout.column)
    rows: dict[Path, Row] = {}
    missing = []
    for line in lines:
        if (path := locator.find(layout.root, line.at(layout.column))) is None:
            missing.append(f"line {line.number}: '{line.at(layout.column)[:80]}'")
            continue
        row = Row(path, _label(line.at(label)), split_of(line.at(split)))
        if line.at(split) and not row.split:
            raise UserError(
                f"{file}, line {line.number}: '{line.at(split)[:80]}' is no split. Write train, val or test."
            )
        if rows.setdefault(path, row) != row:
            raise UserError(f"{file}, line {line.number}: {path} came before with another label or split. Keep one.")
    if missing:
        raise UserError(
            f"{file}: {len(missing):,} line(s) name no image in {layout.root}. Mend or remove {some(missing)}."
        )
    return _numbered(file, list(rows.values()))
