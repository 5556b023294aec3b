"""Layers the recipe, the measurements, params files, a row and overrides into settings."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args

from ..errors import UserError, suggestion
from ..files import CORE
from .choices import Choices
from .names import check_domain, method_names, named_domain
from .schema import KINDS, Effort, Generalisation, Grid, Kind, Settings, Task, Workload
from .trees import Tree, as_tree, merge, only_known, read_params, validate

SMALL_EPS = 3.9 / 255  # under 4/255, also where that is typed as 0.0156
SETTING_KEYS = tuple(key for key in Settings.model_fields if key != "seed")
TOP_KEYS = (*SETTING_KEYS, "grid", "folders", "recipes", "dial", "dial_flags", "teachers", "students", "tables")
# What each kind of variant may change: DVC would miss any other change, or apply it to the wrong stage.
VARIANT_KEYS = {
    "teachers": ("pretrain", "model", "effort"),
    "students": ("self_train", "model", "norm", "eps", "effort"),
}


def shipped_path() -> Path:
    in_wheel = CORE / "params.yaml"
    return in_wheel if in_wheel.exists() else CORE.parent / "params.yaml"


@cache
def shipped() -> Tree:
    recipes = {file.stem: read_params(file) for file in sorted((CORE / "config/recipes").glob("*.yaml"))}
    tree = read_params(shipped_path())
    only_known(tree, TOP_KEYS, f"{shipped_path()}: ")
    return merge({"recipes": recipes}, tree)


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


def _student_sections(usual: Settings, chosen: Tree, choices: Choices, for_small_eps: str | None) -> list[str]:
    """The recipe's sections that follow from what the student is. `usual` holds the settings without them."""
    student = usual.self_train.backbone or chosen["model"].get("backbone") or choices.model.get("backbone")
    named = (*map(chosen["model"].get, ("backbone", "resolution")), usual.self_train.backbone)
    is_named = any(named) or usual.self_train.robust_weights or usual.model.weights != "pretrained"
    is_free = not is_named and usual.pretrain.backbone != "same" and student in (None, for_small_eps)
    is_small = is_free and choices.kind == "photos" and usual.norm == "linf" and usual.eps < SMALL_EPS
    student = (for_small_eps if is_small else student) or usual.model.backbone
    return ["small-eps"] * is_small + ["dinov2"] * ("dinov2" in student)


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
        only_known(user, TOP_KEYS, f"{path}: ")
        params = cls(merge(dict.fromkeys(TOP_KEYS) | shipped(), user), overrides or {})
        params._check_variants()
        for kind in KINDS:
            params.settings(kind)
        return params

    def _check_variants(self) -> None:
        for group, allowed in VARIANT_KEYS.items():
            for name, variant in as_tree(self.tree[group], group).items():
                only_known(as_tree(variant, f"{group}.{name}"), allowed, f"{group}.{name}.")

    def _layer(self, group: str, name: Any, key: str) -> Tree:
        known = as_tree(self.tree[group], group)
        if not isinstance(name, str) or name not in known:
            raise UserError(f"{key}: '{name}' is not under `{group}`. {suggestion(str(name), map(str, known))}")
        return as_tree(known[name], f"{group}.{name}")

    def _recipe(self, chosen: Tree, choices: Choices) -> tuple[Tree, Tree]:
        """The preset's sections that apply, merged; and `chosen` without what an override of null undoes."""
        sections, prefix = self._layer("recipes", chosen["preset"], "preset"), f"recipes.{chosen['preset']}."
        only_known(sections, ["all", *KINDS, "small-eps", "dinov2", *method_names("STUDENTS")], prefix)
        method = str(as_tree(chosen["self_train"], "self_train").get("method"))

        def merged(*names: str) -> Tree:
            return reduce(merge, (as_tree(sections.get(name), prefix + name) for name in names))

        usual = merged("all", choices.kind, method)
        chosen = _reset(chosen, self.overrides, usual, shipped(), Settings)
        for_small_eps = as_tree(merged("small-eps").get("self_train"), f"{prefix}small-eps.self_train").get("backbone")
        further = _student_sections(validate(Settings, merge(usual, chosen)), chosen, choices, for_small_eps)
        return merged("all", choices.kind, *further, method), chosen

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
        written, chosen = self._recipe(chosen, choices)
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
        settings = validate(Generalisation, merge(as_tree(self.tree["dial_flags"], "dial_flags"), flags), "--")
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
