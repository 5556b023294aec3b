"""The folder of a `run`: stages work in a hidden part of it, and the results of one run appear all at once."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import UserError
from .files import RUN_MARKER, files_below, locked, remove, replacing, write_json
from .outputs import refuse_inside

TO_LABEL = "to-label"


def _link_or_copy(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        place.hardlink_to(file.resolve())
    except OSError:  # FAT and some network drives
        shutil.copyfile(file, place)


class RunFolder:
    def __init__(self, path: Path, results: Collection[str], inputs: Iterable[str] = ()) -> None:
        """Refuses a folder in which these results would cost the user anything."""
        self.path, self.work, self.results = path, path / RUN_MARKER, results
        self._ledger, self._swap = self.work / "written.json", self.work / "swap"
        if path.exists() and not path.is_dir():
            raise UserError(f"--out: {path} is a file. Name a folder.")
        refuse_inside(path, inputs := list(inputs))
        for name in inputs:
            if any(
                Path(name).resolve().is_relative_to((path / top).resolve())
                for top in {*results, RUN_MARKER} - {TO_LABEL}
            ):
                raise UserError(f"--out: the results in {path} would replace the input {name}. Name another folder.")
        written = self._written()
        if written and ("report.html" in written) != ("report.html" in results):
            raise UserError(f"{path} holds the results of another command. Choose another --out.")
        self._refuse_foreign(name for name in results if name != TO_LABEL)

    def _written(self) -> set[str]:
        try:
            names = json.loads(self._ledger.read_bytes()) if self._ledger.exists() else []
            return {name for name in names if not Path(name).anchor and ".." not in Path(name).parts}
        except ValueError, TypeError:
            raise UserError(f"{self._ledger} is damaged. Choose another --out.") from None

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        """A name is ours if we wrote it, or wrote into it."""
        ours = {part.as_posix() for name in self._written() for part in (Path(name), *Path(name).parents)}
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and name not in ours and not (path.is_dir() and not files_below(path)):
                raise UserError(f"{path} exists, and SRoUDA did not write it. Move it, or choose another --out.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.work / "lock", self.path):
            self._finish_swap()  # of a run that was killed
            yield

    def stage(self, name: str, key: str) -> Path:
        return self.work / "stages" / f"{name}-{key}"

    def _is_being_sorted(self, ours: set[str]) -> bool:
        """Whether the user has moved, added or removed anything in to-label/. It is theirs from then on."""
        folder = self.path / TO_LABEL
        there = {path.relative_to(self.path).as_posix() for path in folder.rglob("[!.]*") if not path.is_dir()}
        return bool(there) and there != {name for name in ours if name.startswith(f"{TO_LABEL}/") and "/." not in name}

    def publish(self, results: Mapping[str, Path], stages: Iterable[Path] = ()) -> None:
        """Puts the files and folders in place of the last run's, and forgets all stages but these."""
        before = self._written()
        if self._is_being_sorted(before):
            results = {name: path for name, path in results.items() if name != TO_LABEL}
            before = {name for name in before if not name.startswith(f"{TO_LABEL}/")}
        found = ((name, top, file) for name, top in results.items() for file in files_below(top))
        files = {Path(name, file.relative_to(top)).as_posix(): file for name, top, file in found}
        self._refuse_foreign(files)
        with replacing(self._swap) as draft:
            for name, file in files.items():
                (draft / "new" / name).parent.mkdir(parents=True, exist_ok=True)
                # Shards are too large to keep twice. The rest is copied, so that a user's edit cannot reach the stages.
                is_shard = name.startswith("data/") and file.suffix == ".safetensors"
                (_link_or_copy if is_shard else shutil.copyfile)(file, draft / "new" / name)
            for name in before:
                if (self.path / name).is_file():
                    _link_or_copy(self.path / name, draft / "old" / name)
            write_json(draft / "names.json", sorted(before | files.keys()))
        try:
            write_json(self._ledger, sorted(before | files.keys()))
            self._switch(sorted(before | files.keys()))
        finally:
            self._finish_swap()
        for old in {*self.work.glob("stages/*"), *self.work.glob("resume/*")} - set(stages):
            remove(old)

    def _switch(self, names: list[str]) -> None:
        """No rename moves several files. So each result becomes, for a moment, a link through `current`, and one
        rename turns that from the old run to the new. Without links, the files are moved one by one."""
        current = self._swap / "current"
        if os.name != "nt":  # Windows cannot rename over a link to a folder
            with suppress(OSError):
                current.symlink_to("old")
        if not current.is_symlink():
            self._settle("new", names)
        else:
            for name in names:
                with replacing(self.path / name) as draft:
                    draft.symlink_to(os.path.relpath(self._swap.resolve() / "current" / name, draft.parent.resolve()))
        with replacing(current) as draft:
            if current.is_symlink():
                draft.symlink_to("new")
            else:
                draft.touch()

    def _settle(self, side: str, names: list[str]) -> None:
        for name in names:
            if (file := self._swap / side / name).is_file():
                with replacing(self.path / name) as draft:
                    _link_or_copy(file, draft)
            else:
                (self.path / name).unlink(missing_ok=True)

    def _finish_swap(self) -> None:
        """Leaves the real files of whichever run `current` names."""
        if (listed := self._swap / "names.json").exists():
            current, names = self._swap / "current", json.loads(listed.read_bytes())
            side = current.readlink().name if current.is_symlink() else "new" if current.exists() else "old"
            self._settle(side, names)
            write_json(self._ledger, [name for name in names if (self._swap / side / name).is_file()])
            listed.unlink()
        remove(self._swap)
