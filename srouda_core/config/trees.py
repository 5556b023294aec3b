"""Settings as plain trees: read from YAML or dotted keys, merged, and checked against a schema."""

import reprlib
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from ..errors import UserError, suggestion

Tree = dict[str, Any]

MAX_PARAMS_BYTES = 1 << 20
MAX_PARAMS_VALUES = 200_000


def _check_size(root: Any, origin: str) -> None:
    """Before any value is built: aliases and merge keys can make a small file huge, or endless."""
    pending = [root]
    for _ in range(MAX_PARAMS_VALUES):
        if not pending:
            return
        node = pending.pop()
        children = node if isinstance(node, tuple) else getattr(node, "value", None)
        pending += children if isinstance(children, list | tuple) else ()
        if len(pending) > MAX_PARAMS_VALUES:
            break
    raise UserError(f"{origin} expands to more than the limit of {MAX_PARAMS_VALUES:,} values. Use fewer aliases.")


def parse_yaml(content: bytes | str, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(content)
        _check_size(root, origin)
        return root and yaml.constructor.construct_document(root)
    except UserError:
        raise
    except Exception as error:  # its constructors pass on whatever int, float and date raise
        raise UserError(f"{origin} is not valid YAML: {str(error)[:600]}") from None


def read_params(path: Path) -> Tree:
    if not path.is_file():
        raise UserError(f"--params: {path} is not a file.")
    if path.stat().st_size > MAX_PARAMS_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 MB for a params file. Is it the right file?")
    return as_tree(parse_yaml(path.read_bytes(), str(path)), str(path))


def as_tree(value: Any, key: str) -> Tree:
    if not isinstance(value, dict | None):
        raise UserError(f"{key} must hold `key: value` lines, not {reprlib.repr(value)}.")
    return value or {}


def merge(base: Mapping[str, Any], layer: Mapping[str, Any]) -> Tree:
    """The layer wins, except where it is null."""
    merged = dict(base)
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merge(merged[key], value)
        elif value is not None or key not in merged:
            merged[key] = value
    return merged


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    parts = [assignment.partition("=") for assignment in assignments]
    for key, equals, _ in parts:
        if not equals:
            raise UserError(f"--set {key}: write KEY=VALUE, such as self_train.steps=500.")
    return {key.strip(): text for key, _, text in parts}


def overrides_of(options: Mapping[str, Any], assigned: Mapping[str, Any]) -> Tree:
    """From dotted keys. Options that were not given are None; assigned text is read as YAML."""
    given = {key: value for key, value in options.items() if value is not None}
    given |= {
        key: parse_yaml(value, f"--set {key}") if isinstance(value, str) else value for key, value in assigned.items()
    }
    overrides: Tree = {}
    for key, value in given.items():
        layer: Any = fspath(value) if isinstance(value, PathLike) else value
        for part in reversed(key.split(".")):
            layer = {part: layer}
        overrides = merge(overrides, layer)
    return overrides


def validate[Schema: BaseModel](schema: type[Schema], tree: Any, prefix: str = "") -> Schema:
    try:
        return schema.model_validate(tree)
    except ValidationError as invalid:
        raise UserError("\n".join(prefix + _explain(schema, error) for error in invalid.errors())) from None


def _explain(schema: Any, error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] in ("extra_forbidden", "invalid_key"):
        for part in error["loc"][:-1]:
            schema = schema.__args__[0] if isinstance(part, int) else schema.model_fields[part].annotation
        return f"{key}: unknown key. {suggestion(str(error['loc'][-1]), getattr(schema, 'model_fields', ()))}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    if error["type"] == "missing":
        return f"{key}: missing. Add it."
    return f"{key}: {error['msg']}, not {reprlib.repr(error['input'])}."


def only_known(keys: Iterable[Any], known: Iterable[str], prefix: str = "") -> None:
    for key in keys:
        if key not in known:
            raise UserError(f"{prefix}{key}: unknown key. {suggestion(str(key), known)}")
