"""Stored files. Each kind is a typed record with a version of its own, as JSON or beside tensors in safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .errors import UserError
from .files import replacing, write_json

# One key only: safetensors writes several in random order, which would change a file's hash.
RECORD_KEY = "srouda"


class Record(BaseModel):
    """A kind that changes raises its `format`, and gives a new field the default that earlier files meant."""

    KIND: ClassVar[str]
    format: int = 1

    @classmethod
    def _checked(cls, fields: Any, path: Path) -> Self:
        newest = cls.model_fields["format"].default
        if isinstance(fields, dict) and fields.get("format", 1) not in range(1, newest + 1):
            raise UserError(f"{path} has format {fields['format']}, and this release reads {newest}. Upgrade SRoUDA.")
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise damaged(path, f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None

    def write_json(self, path: Path) -> None:
        write_json(path, self.model_dump())

    @classmethod
    def read_json(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise damaged(path, error) from None
        return cls._checked(fields, path)

    def write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        metadata = {RECORD_KEY: json.dumps({"kind": self.KIND, **self.model_dump()}, sort_keys=True)}
        dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        with replacing(path) as draft:
            draft.write_bytes(save(dense, metadata))

    @classmethod
    def read(cls, path: Path, mapped: bool = False) -> tuple[Self, dict[str, Tensor]]:
        """Mapped tensors cost no memory until they are read, but Windows cannot replace their file while they live."""
        if not path.is_file():
            raise UserError(f"{path} is not a file. Name a {cls.KIND} file that SRoUDA wrote.")
        try:
            with safe_open(path, "pt") as file:
                fields = json.loads((file.metadata() or {}).get(RECORD_KEY, "{}"))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
        except (SafetensorError, ValueError, RecursionError) as error:
            raise damaged(path, f"not a whole safetensors file: {error}") from None
        if not isinstance(fields, dict) or fields.get("kind") != cls.KIND:
            raise UserError(f"{path} is not a SRoUDA {cls.KIND} file. Name one that SRoUDA wrote.")
        return cls._checked(fields, path), tensors if mapped else {name: each.clone() for name, each in tensors.items()}


def damaged(path: Path, reason: object) -> UserError:
    return UserError(f"{path} is damaged ({' '.join(str(reason).split())[:200]}). Copy or make it again.")


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
