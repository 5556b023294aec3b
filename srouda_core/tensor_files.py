"""Safetensors files with one versioned JSON record."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .errors import UserError
from .files import replacing

FORMAT = 1
# One key only: safetensors writes several in random order, which would change a file's hash.
RECORD_KEY = "srouda"


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **record: Any) -> None:
    metadata = {RECORD_KEY: json.dumps({"kind": kind, "format": FORMAT, **record}, sort_keys=True)}
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.write_bytes(save(dense, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are mapped from the file, so they cost no memory until they are read."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a {kind} file that SRoUDA wrote.")
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {}).get(RECORD_KEY, "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file ({error}). Copy or make it again.") from None
    if not isinstance(record, dict) or record.get("kind") != kind:
        raise UserError(f"{path} is not a SRoUDA {kind} file. Name one that SRoUDA wrote.")
    if record.get("format") != FORMAT:
        raise UserError(f"{path} has format {record.get('format')}, and this release reads {FORMAT}. Upgrade SRoUDA.")
    return tensors, record


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
