"""Writes that never leave half a file, locks, and fingerprints."""

import ast
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from .errors import UserError

CORE = Path(__file__).parent
METHOD_TABLE = CORE / "methods" / "table.py"


def cache_folder(default: Path) -> Path:
    return Path(os.environ.get("SROUDA_CACHE") or default).expanduser()


def remove(path: Path) -> None:
    if path.is_dir():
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
        if draft.is_dir():
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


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


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def files_below(path: Path) -> list[Path]:
    return [file for file in sorted([path, *path.rglob("*")]) if file.is_file()]


@cache
def _syntax(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes(), optimize=2)  # which drops docstrings


def code_files(*modules: str) -> list[Path]:
    """The named modules of the core, and those that they import, however indirectly."""
    found = [CORE.joinpath(*module.split(".")).with_suffix(".py") for module in modules]
    for file in found:
        for node in ast.walk(_syntax(file)):
            if isinstance(node, ast.ImportFrom) and node.level:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                imported = (file.parents[node.level - 1] / f"{name.replace('.', '/')}.py" for name in names)
                found += [each for each in imported if each not in found]
    return sorted(found)


def code_fingerprint(*modules: str) -> str:
    """Blind to comments, to layout, and to further lines in the table of methods."""
    return fingerprint([ast.dump(_syntax(file)) for file in code_files(*modules) if file != METHOD_TABLE])
