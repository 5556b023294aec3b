"""Writes that never leave half a file, locks, and fingerprints."""

import ast
import csv
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from .errors import UserError

CORE = Path(__file__).parent
RUN_MARKER = ".srouda"
CLUTTER = frozenset(("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"))
METHOD_TABLE = CORE / "methods" / "table.py"


def cache_folder(default: Path) -> Path:
    return Path(os.environ.get("SROUDA_CACHE") or default).expanduser()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields another name to write a file or folder under, which becomes `path` once the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.environ.get('RANK', '0')}.partial")
    remove(draft)
    try:
        yield draft
        if draft.is_dir() and not draft.is_symlink():
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def spreadsheet_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


@contextmanager
def spreadsheet(path: Path, header: Iterable[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yields a function that writes a row of a CSV file."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield lambda row: writer.writerow(map(spreadsheet_text, row))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def locked(path: Path, guarded: Path) -> Iterator[None]:
    """Holds a lock that dies with the process."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path, timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another run is writing to {guarded}. Wait for it, or choose another folder.") from None
    with lock:
        yield


@contextmanager
def locked_in_turn(folder: Path) -> Iterator[None]:
    """Waits until no other run is at this folder of a cache. The lock lies beside the folder, which may be removed."""
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        yield


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _walk(folder: Path, visited: set[Path], links: list[Path]) -> Iterator[Path]:
    # A run's own output holds copies of its held-out images.
    if (real := folder.resolve()) in visited or (visited and (folder / RUN_MARKER).is_dir()):
        return
    visited.add(real)
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_symlink():
            links.append(Path(entry.path))
        elif entry.is_dir():
            yield from _walk(Path(entry.path), visited, links)
        elif real / entry.name not in visited:
            visited.add(real / entry.name)
            yield Path(entry.path)


def visible_files(folder: Path) -> Iterator[Path]:
    """Each file once, without clutter. Links are followed last, so that a file keeps its own place."""
    visited, links = set[Path](), list[Path]()
    yield from _walk(folder, visited, links)
    for link in links:
        if link.is_dir():
            if not folder.resolve().is_relative_to(
                link.resolve()
            ):  # a link back up would bring in all that lies beside
                yield from _walk(link, visited, links)
        elif (real := link.resolve()) not in visited:
            visited.add(real)
            yield link


def stamps(files: Iterable[Path]) -> list[object]:
    """They change whenever a file does, and take no reading."""
    stats = ((file.absolute(), file.stat() if file.exists() else None) for file in files)
    return [(file, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) for file, stat in stats]


def files_below(path: Path) -> list[Path]:
    return [file for file in sorted([path, *path.rglob("*")]) if file.is_file()]


@cache
def _studied(file: Path) -> tuple[str, list[Path]]:
    """A module's fingerprint, and the modules of the core that it imports."""
    syntax, imported = ast.parse(file.read_bytes(), optimize=2), []  # which drops docstrings
    for node in ast.walk(syntax):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            imported += [home.with_suffix(".py"), *(home / f"{alias.name}.py" for alias in node.names)]
    return fingerprint(ast.dump(syntax)), [each for each in dict.fromkeys(imported) if each.is_file()]


def code_files(*modules: str) -> list[Path]:
    """The named modules of the core, and those that they import, however indirectly."""
    found = [CORE.joinpath(*module.split(".")).with_suffix(".py") for module in modules]
    for file in found:
        found += [each for each in _studied(file)[1] if each not in found]
    return sorted(found)


def code_fingerprint(*modules: str) -> str:
    """Blind to comments, to layout, and to further lines in the table of methods."""
    return fingerprint([_studied(file)[0] for file in code_files(*modules) if file != METHOD_TABLE])
