"""Reads params files and layers them into settings."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from os import PathLike, fspath
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from ..errors import UserError, suggestion
from ..files import CORE
from .choices import Choices
from .names import check_domain, method_names, named_domain
from .schema import KINDS, Effort, Generalisation, Grid, Kind, Settings, Task, Workload

Tree = dict[str, Any]

SMALL_EPS = 3.9 / 255
MAX_PARAMS_BYTES = 1 << 20
MAX_PARAMS_VALUES = 200_000
SETTING_KEYS = tuple(key for key in Settings.model_fields if key != "seed")
TOP_KEYS = (*SETTING_KEYS, "grid", "folders", "recipes", "dial", "dial_flags", "teachers", "students", "tables")
# What each kind of variant may change: DVC would miss any other change, or apply it to the wrong stage.
VARIANT_KEYS = {
    "teachers": ("pretrain", "model", "effort"),
    "students": ("self_train", "model", "norm", "eps", "effort"),
}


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
    return _mapping(parse_yaml(path.read_bytes(), str(path)), str(path))


def shipped_path() -> Path:
    in_wheel = CORE / "params.yaml"
    return in_wheel if in_wheel.exists() else CORE.parent / "params.yaml"


@cache
def shipped() -> Tree:
    recipes = {file.stem: read_params(file) for file in sorted((CORE / "config/recipes").glob("*.yaml"))}
    tree = read_params(shipped_path())
    _only_known(tree, TOP_KEYS, f"{shipped_path()}: ")
    return merge({"recipes": recipes}, tree)


def _mapping(value: Any, key: str) -> Tree:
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


def _reset(chosen: Tree, overrides: Tree, recipe: Any, default: Any, schema: Any) -> Tree:
    """An override of null undoes the file's value and the row's: the recipe's value holds, or else the default."""
    chosen, fields = dict(chosen), getattr(schema, "model_fields", {})
    recipe, default = (layer if isinstance(layer, dict) else {} for layer in (recipe, default))
    for key in overrides.keys() & fields.keys():
        value, kind = overrides[key], fields[key].annotation
        if value is None and hasattr(kind, "model_fields"):
            value = dict.fromkeys(kind.model_fields)
        if isinstance(value, dict) and isinstance(chosen.get(key), dict):
            chosen[key] = _reset(chosen[key], value, recipe.get(key), default.get(key), kind)
        elif value is None and key != "seed":
            chosen[key] = None if key in recipe or NoneType in get_args(kind) else default.get(key)
    return chosen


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


def _only_known(keys: Iterable[Any], known: Iterable[str], prefix: str = "") -> None:
    for key in keys:
        if key not in known:
            raise UserError(f"{prefix}{key}: unknown key. {suggestion(str(key), known)}")


def _suits_small_eps(settings: Settings, chosen: Tree, choices: Choices) -> bool:
    """Not where the user, the teacher or an earlier model decides what the student is."""
    named = [*map(chosen["model"].get, ("backbone", "resolution")), settings.self_train.backbone, choices.model]
    named.append(settings.self_train.robust_weights)
    is_free = not any(named) and settings.model.weights == "pretrained" and settings.pretrain.backbone != "same"
    return is_free and choices.kind == "photos" and settings.norm == "linf" and settings.eps < SMALL_EPS


class Cell(NamedTuple):
    """One task, seed and row of the grid. A `run` has one, whose row changes no setting."""

    task: Task
    seed: int
    row: str = ""
    teacher: str | None = None
    student: str | None = None


@dataclass(frozen=True)
class Params:
    """The user's values over the shipped ones, and the overrides that win over a row."""

    tree: Tree
    overrides: Tree

    @classmethod
    def load(cls, path: Path | None = None, overrides: Tree | None = None) -> Params:
        """Every setting is checked here, before any work. Without `path`, reads ./params.yaml if there is one."""
        local = Path("params.yaml")
        if path is None and local.is_file() and not local.samefile(shipped_path()):
            path = local
        user = read_params(path) if path else {}
        _only_known(user, TOP_KEYS, f"{path}: ")
        params = cls(merge(dict.fromkeys(TOP_KEYS) | shipped(), user), overrides or {})
        params._check_variants()
        for kind in KINDS:
            params.settings(kind)
        return params

    def _check_variants(self) -> None:
        for group, allowed in VARIANT_KEYS.items():
            for name, variant in _mapping(self.tree[group], group).items():
                _only_known(_mapping(variant, f"{group}.{name}"), allowed, f"{group}.{name}.")

    def _layer(self, group: str, name: Any, key: str) -> Tree:
        known = _mapping(self.tree[group], group)
        if not isinstance(name, str) or name not in known:
            raise UserError(f"{key}: '{name}' is not under `{group}`. {suggestion(str(name), map(str, known))}")
        return _mapping(known[name], f"{group}.{name}")

    def settings(self, choices: Kind | Choices, cell: Cell | None = None, workload: Workload | None = None) -> Settings:
        """The recipe, then what was measured, the user's values, the row and the overrides."""
        choices = Choices(kind=choices) if isinstance(choices, str) else choices
        teacher, student = (cell.teacher, cell.student) if cell else (None, None)
        variants = {
            "pretrain": dict(self._layer("teachers", teacher, "teacher")) if teacher else {},
            "self_train": dict(self._layer("students", student, "student")) if student else {},
        }
        efforts = {
            stage: validate(Effort, {"effort": variant.pop("effort", 1)}).effort for stage, variant in variants.items()
        }
        own = {key: self.tree[key] for key in SETTING_KEYS} | {"seed": cell.seed if cell else 0}
        chosen = reduce(merge, [own, *variants.values(), self.overrides])
        recipes = self._layer("recipes", chosen["preset"], "preset")
        _only_known(
            recipes, ["all", *KINDS, "small-eps", "dinov2", *method_names("STUDENTS")], f"recipes.{chosen['preset']}."
        )
        method, prefix = str(_mapping(chosen["self_train"], "self_train").get("method")), f"recipes.{chosen['preset']}"

        def recipe_of(*names: str) -> Tree:
            return reduce(merge, (_mapping(recipes.get(name), f"{prefix}.{name}") for name in names))

        written = recipe_of("all", choices.kind, method)
        chosen = _reset(chosen, self.overrides, written, shipped(), Settings)
        further = ["small-eps"] * _suits_small_eps(validate(Settings, merge(written, chosen)), chosen, choices)
        layered = reduce(merge, [recipe_of("all", choices.kind, *further, method), {"model": choices.model}, chosen])
        further += ["dinov2"] * ("dinov2" in (layered["self_train"].get("backbone") or layered["model"]["backbone"]))
        written = recipe_of("all", choices.kind, *further, method)
        # The user's values fill the recipe's gaps, and win again after the choices.
        recipe = choices.applied_to(validate(Settings, merge(written, chosen)).model_dump())
        settings = validate(Settings, merge(recipe, chosen))
        # Effort scales the recipe's schedule; steps that the user names are taken as given.
        scaled = {}
        for stage, effort in efforts.items():
            if chosen[stage].get("steps") is None:
                training = getattr(settings, stage)
                fit = training.effort_for(workload) if workload else 1
                scaled[stage] = {"steps": round(training.steps * settings.effort * effort * fit)}
        return validate(Settings, merge(merge(recipe, chosen), scaled))

    def grid(self) -> Grid:
        """The tasks, seeds and rows of the pipeline, with every row's settings checked."""
        grid = validate(Grid, self.tree["grid"], "grid.")
        groups: dict[str, list[Any]] = {"seeds": grid.seeds, "teachers": grid.teachers}
        groups |= {"tasks": [task.name for task in grid.tasks], "rows": [row.name for row in grid.rows]}
        for group, names in groups.items():
            name, count = next(iter(Counter(names).most_common(1)), (None, 0))
            if count > 1:
                raise UserError(f"grid.{group}: '{name}' is there {count} times. Rename or remove the others.")
        for task in grid.tasks:
            for role, domain in task.inputs:
                check_domain(domain, f"grid.tasks: {role} of {task.name}")
        for teacher in grid.teachers:
            self.settings("digits", Cell(grid.tasks[0], 0, teacher=teacher))
        for row in grid.rows:
            self.settings("digits", Cell(grid.tasks[0], 0, row.name, row.teacher, row.student)).check_budgets()
            if row.teacher not in grid.teachers:
                raise UserError(f"grid.rows: {row.name} needs the teacher '{row.teacher}'. Add it to grid.teachers.")
        return grid

    def generalisation(self, flags: Tree) -> Generalisation:
        settings = validate(Generalisation, merge(_mapping(self.tree["dial_flags"], "dial_flags"), flags), "--")
        if shared := set(settings.te_d) & set(settings.tr_d or ()):
            raise UserError(f"--tr_d: domain {min(shared)} is also in --te_d. A test domain must stay unseen.")
        if not settings.training_domains:
            raise UserError("--te_d leaves no domain to train on. Name fewer.")
        return settings

    def check_watched(self) -> None:
        """DVC sees a changed image only below a path in `folders`."""
        folders = self.tree["folders"]
        if not isinstance(folders, dict) or not all(isinstance(folder, str) for folder in folders.values()):
            raise UserError("folders: write names and paths, such as {mine: photos}.")
        watched = [Path(folder).resolve() for folder in folders.values()]
        for task in self.grid().tasks:
            for domain in filter(None, (*(name for _, name in task.inputs), task.start)):
                if not named_domain(domain) and not any(Path(domain).resolve().is_relative_to(top) for top in watched):
                    raise UserError(
                        f"folders: add `{task.name}: {domain}`, or a folder above it, so that DVC sees its changes."
                    )
