"""The folder of a `run`: stages work in a hidden part of it, and results appear only once all are done."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import UserError
from .files import files_below, locked, remove, replacing, write_json


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / ".srouda"
        self._ledger = self.work / "written.json"

    def _written(self) -> set[str]:
        return set(json.loads(self._ledger.read_bytes())) if self._ledger.exists() else set()

    def refuse_foreign(self, names: Iterable[str]) -> None:
        """A name is ours if we wrote it, or wrote into it."""
        ours = {str(part.as_posix()) for name in self._written() for part in (Path(name), *Path(name).parents)}
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and name not in ours and not (path.is_dir() and not any(path.iterdir())):
                raise UserError(f"{path} exists, and SRoUDA did not write it. Move it, or choose another --out.")

    @contextmanager
    def claimed(self, results: Iterable[str]) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out: {self.path} is a file. Name a folder.")
        self.refuse_foreign(results)
        with locked(self.work / "lock", self.path):
            yield

    def stage(self, name: str, key: str) -> Path:
        """It exists only if that stage has finished with that key."""
        return self.work / "stages" / f"{name}-{key}"

    def publish(self, results: Mapping[str, Path], stages: Iterable[Path] = ()) -> None:
        """Puts the files and folders in place of the last run's, and forgets all stages but these."""
        found = ((name, top, file) for name, top in results.items() for file in files_below(top))
        files = {Path(name, file.relative_to(top)).as_posix(): file for name, top, file in found}
        self.refuse_foreign(files)
        before = self._written()
        write_json(self._ledger, sorted(before | files.keys()))
        for name, file in files.items():
            with replacing(self.path / name) as draft:
                if name.startswith(("data/", "to-label/")) and not name.endswith(".json"):  # too large to keep twice
                    with suppress(OSError):
                        draft.hardlink_to(file)
                if not draft.exists():
                    shutil.copyfile(file, draft)
        # Leftovers inside these results would be read as part of them. Anything else is an earlier result, and stays.
        tops = {top.partition("/")[0] for top in results}
        stale = {name for name in before - files.keys() if name.partition("/")[0] in tops}
        for name in stale:
            (self.path / name).unlink(missing_ok=True)
        write_json(self._ledger, sorted((before | files.keys()) - stale))
        for old in {*self.work.glob("stages/*"), *self.work.glob("resume/*")} - set(stages):
            remove(old)
