"""The one pipeline through its three doors. DVC works in a copy of the checkout."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from ruamel.yaml import YAML
from support import QUICK, QUICK_SETTINGS, QUICK_VALUES, ROOT, Interrupting, Notes, cli, same_weights, shell

from srouda_core import adapt
from srouda_core.config.params import Cell
from srouda_core.config.schema import Settings
from srouda_core.files import code_files
from srouda_core.methods.table import STUDENTS, TEACHERS
from srouda_core.pipeline import STAGES
from srouda_core.training import loop

# For each section of the settings: a change, and the first stage that it affects.
CHANGES = {
    "data": ("data.size", 16, "prepare"),
    "preset": ("preset", "paper", "pretrain"),
    "effort": ("effort", 0.002, "pretrain"),
    "precision": ("precision", "fp32", "pretrain"),
    "model": ("model.mirror", True, "pretrain"),
    "pretrain": ("pretrain.rma", 0.5, "pretrain"),
    "seed": ("seed", 1, "pretrain"),
    "eps": ("eps", 0.1, "self-train"),
    "norm": ("norm", "l2", "self-train"),
    "self_train": ("self_train.lr", 0.1, "self-train"),
    "evaluate": ("evaluate.attacks", ["fgsm"], "evaluate"),
}


def edit(key, value, file=Path("params.yaml")):
    yaml, (*sections, last) = YAML(), key.split(".")
    tree = node = yaml.load(file)
    for section in sections:
        node = node[section]
    node[last] = value
    yaml.dump(tree, file)


def repro(*options):
    """The stages that ran, by their verbs, apart from the check of the settings."""
    return [
        name for name in re.findall(r"Running stage '([a-z-]+)", shell("dvc", "repro", *options)) if name != "check"
    ]


@pytest.fixture
def checkout():
    for name in ("srouda_core", "stages"):
        shutil.copytree(ROOT / name, name)
    for name in ("cli.py", "dvc.yaml", "params.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, name)
    for assignment in QUICK_VALUES:
        edit(assignment.split("=")[0], json.loads(assignment.split("=")[1]))
    edit("grid.rows", [{"name": "srouda", "teacher": "mdd", "student": "srouda"}])
    for command in (
        "init -q",
        "config user.name test",
        "config user.email test@example.com",
        "add -A",
        "commit -qm start",
    ):
        shell("git", *command.split())


def stale_stages():
    from dvc.repo import Repo

    with Repo() as repo:
        return {name.partition("@")[0] for name in repo.status()} - {"check"}


def check_each_section_under_dvc():
    """DVC reruns a stale stage, and then those that read what it wrote."""
    params, recipe = Path("params.yaml"), Path("srouda_core/config/recipes/fast.yaml")
    changes = [(params, *change) for section, change in CHANGES.items() if section not in ("seed", "preset")]
    changes += [
        (params, "preset", "paper", "prepare"),  # each preset has a file of its own, with a `data` section
        (params, "teachers.mdd", {"effort": 2}, "pretrain"),
        (params, "students.srouda", {"effort": 2}, "self-train"),
        (params, "students.no-meta", {"effort": 2}, None),
        (params, "tables.digits.seeds", [7], None),
        (params, "dial_flags.bs", 7, None),
        (recipe, "digits.pretrain.lr", 1, "pretrain"),
        (recipe, "digits.self_train.lr", 1, "self-train"),
    ]
    for file, key, value, first in changes:
        before = file.read_bytes()
        edit(key, value, file)
        assert min(stale_stages(), key=[*STAGES].index, default=None) == first, key
        file.write_bytes(before)


def check_the_three_doors_agree():
    cli("run", "--source", "mnist5k", "--target", "optdigits", "--out", "by-run")
    adapt("mnist5k", "optdigits", "by-python")
    for folder in ("by-run", "by-python"):
        assert same_weights(f"{folder}/teacher.safetensors", "out/teachers/mnist5k-optdigits/mdd/0/teacher.safetensors")
        assert same_weights(f"{folder}/model.safetensors", "out/students/mnist5k-optdigits/srouda/0/model.safetensors")
        shutil.rmtree(folder)


def test_only_what_a_change_affects_reruns(checkout):
    assert repro() == ["prepare", "pretrain", "self-train", "evaluate", "ablate", "report"]
    assert "Running stage" not in shell("dvc", "repro")
    assert "mnist5k-optdigits.srouda.pgd20" in shell("dvc", "metrics", "show")

    check_each_section_under_dvc()
    check_the_three_doors_agree()

    assert "cw" in cli("evaluate", "--attack", "cw")
    assert not stale_stages()

    edit("evaluate.attacks", ["fgsm"])
    assert repro("evaluate") == ["evaluate"]

    rows = [{"name": name, "teacher": "mdd", "student": name} for name in ("srouda", "no-meta")]
    edit("grid.rows", rows)
    assert repro("self-train") == ["self-train"]
    cli("evaluate", "--row", "no-meta")
    assert "no-meta" in cli("ablate")

    edit("grid.rows", rows[:1])
    assert "no-meta" not in cli("ablate")
    output = shell("dvc", "exp", "run", "-S", "self_train.steps=4", "self-train")
    assert "Running stage 'self-train" in output and "Running stage 'pretrain" not in output

    edit("eps", 8)
    assert "write 8/255" in shell("dvc", "repro", status=255)
    assert Path("out/students/mnist5k-optdigits/srouda/0/model.safetensors").exists()


def test_a_changed_image_behind_a_link_reruns_a_task_of_folders(checkout, folders):
    edit("grid.tasks", [{"name": "mine", "source": "source", "target": "target"}])
    assert "folders: add `mine: source`" in shell("dvc", "repro", "prepare", status=255)
    (folders[1] / "one").rename("elsewhere")
    (folders[1] / "one").symlink_to(Path("elsewhere").absolute())
    edit("folders", {"first": "source", "second": "target"})
    assert repro("prepare") == ["watch", "watch", "prepare"]
    assert repro("prepare") == ["watch", "watch"]
    Image.new("L", (8, 8), 7).save(next(folders[1].glob("one/*")))
    assert repro("prepare") == ["watch", "watch", "prepare"]


@pytest.mark.parametrize("name", STAGES)
def test_dvc_yaml_lists_what_the_stage_declares(name):
    stage, listed = STAGES[name], YAML(typ="safe").load(ROOT / "dvc.yaml")["stages"][name]
    row = "${item.row.teacher}" if "row" in listed.get("matrix", {}) else "${item.teacher}"
    cell = Cell(type("Task", (), {"name": "${item.task.name}"}), "${item.seed}", "${item.row.name}", row)

    def paths(stage, names):
        return [Path("out", stage.folder.format(**cell._asdict()), name) for name in names]

    def covers(listed, declared):
        return all(any(path.is_relative_to(entry) for entry in listed) for path in declared)

    def needed(listed, declared):
        return all(any(path.is_relative_to(entry) for path in declared) for entry in listed)

    reads = [path for read in stage.reads if read.stage for path in paths(STAGES[read.stage], read.names)]
    methods = {"pretrain": TEACHERS, "self-train": STUDENTS}.get(name, {}).values()
    code = code_files(*stage.code, "config.params", *(f"methods.{entry.split(':')[0]}" for entry in methods if entry))
    declared, deps = reads + [file.relative_to(ROOT) for file in code], set(listed["deps"]) - {"out/watched"}
    assert covers(deps, declared) and needed(deps, declared)
    outs = listed["outs"] + listed.get("metrics", [])
    assert covers(outs, paths(stage, stage.writes)) and needed(outs, paths(stage, stage.writes))
    sections = {key for key in listed["params"] if isinstance(key, str)} & set(Settings.model_fields)
    # The seed is an axis of the matrix, and effort is a part of the steps.
    assert sections - {"effort"} == set(stage.settings) - {"seed"} and ("effort" in sections) == stage.parallel
    assert listed["cmd"].startswith(f"python cli.py {name} ")


@pytest.mark.parametrize("sections", [[*CHANGES][:5], [*CHANGES][5:]], ids=" ".join)
def test_run_repeats_only_the_stages_that_a_section_affects(folders, monkeypatch, sections):
    assert set(CHANGES) == set(Settings.model_fields)
    ran = []
    for name, stage in STAGES.items():
        counted = replace(stage, work=lambda *arguments, stage=stage: (ran.append(stage.name), stage.work(*arguments)))
        monkeypatch.setitem(STAGES, name, counted)
    settings = QUICK_SETTINGS | {"effort": 0.001, "pretrain.steps": None, "pretrain.frozen": False}
    adapt(*folders, settings=settings)
    for key, value, first in map(CHANGES.get, sections):
        ran.clear()
        settings[key] = value
        adapt(*folders, settings=settings)
        assert ran == [*STAGES][[*STAGES].index(first) :], key


@pytest.mark.parametrize(("change", "resumes"), [({"eps": 0.1, "evaluate.limit": 5}, True), ({"seed": 1}, False)])
def test_a_stopped_stage_resumes_unless_a_change_affects_it(folders, monkeypatch, change, resumes):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        adapt(*folders, settings=QUICK_SETTINGS, progress=Interrupting("pretrain"))
    folders[1].rename("renamed")
    adapt(folders[0], "renamed", settings=QUICK_SETTINGS | change, progress=(notes := Notes()))
    assert ("pretrain: resuming" in notes.text) == resumes


def test_only_code_that_a_stage_runs_decides_it():
    shutil.copytree(ROOT / "srouda_core", "srouda_core")
    script = "from srouda_core.files import *; print(code_fingerprint('training.trainer', 'methods.teachers.mdd'))"

    def after(file, line):
        with Path("srouda_core", file).open("a") as source:
            source.write(line)
        return shell(sys.executable, "-c", script)

    before = after("training/loop.py", "")
    assert after("training/loop.py", "# a remark\n") == after("methods/teachers/dan.py", "x = 1\n") == before
    assert after("attacks/ensemble.py", "x = 1\n") == after("methods/table.py", "x = 1\n") == before
    assert after("methods/losses.py", "x = 1\n") != before


def test_progress_shows_the_losses(folders, monkeypatch):
    monkeypatch.setattr("stages.terminal.LINE_SECONDS", 0)
    output = cli("run", "--source", folders[0], "--target", folders[1], "--out", "out", *QUICK)
    assert re.search(r"pretrain: 1/3, .* left  source [\d.]+", output) and re.search(
        r"left  adversarial [\d.]+", output
    )
