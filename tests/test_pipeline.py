"""The DVC pipeline, in a copy of the checkout."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from ruamel.yaml import YAML
from support import QUICK_VALUES, ROOT, shell


def edit(key, value):
    yaml, (*sections, last) = YAML(), key.split(".")
    tree = node = yaml.load(Path("params.yaml"))
    for section in sections:
        node = node[section]
    node[last] = value
    yaml.dump(tree, Path("params.yaml"))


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
        edit(assignment.split("=")[0], int(assignment.split("=")[1]))
    edit("grid.rows", [{"name": "srouda", "teacher": "mdd", "student": "srouda"}])
    for command in (
        "init -q",
        "config user.name test",
        "config user.email test@example.com",
        "add -A",
        "commit -qm start",
    ):
        shell("git", *command.split())


def test_only_what_a_change_affects_reruns(checkout):
    assert repro() == ["prepare", "pretrain", "self-train", "evaluate", "ablate", "report"]
    assert "Running stage" not in shell("dvc", "repro")
    assert "mnist5k-optdigits.srouda.pgd20" in shell("dvc", "metrics", "show")

    assert "cw" in shell("python", "cli.py", "evaluate", "--attack", "cw")
    assert json.loads(shell("dvc", "status", "--json")) == {}

    edit("evaluate.attacks", ["fgsm"])
    assert repro() == ["evaluate", "ablate", "report"]

    rows = [{"name": name, "teacher": "mdd", "student": name} for name in ("srouda", "no-meta")]
    edit("grid.rows", rows)
    assert repro() == ["self-train", "evaluate", "ablate", "report"]
    assert "no-meta" in Path("out/tables/results.md").read_text()

    edit("grid.rows", rows[:1])
    output = shell("dvc", "exp", "run", "-S", "self_train.steps=4")
    assert "Running stage 'self-train" in output and "Running stage 'pretrain" not in output
    assert "no-meta" not in Path("out/tables/results.md").read_text()

    edit("eps", 8)
    assert "write 8/255" in shell("dvc", "repro", status=255)
    assert Path("out/students/mnist5k-optdigits/srouda/0/model.safetensors").exists()


def test_a_changed_image_reruns_a_task_of_folders(checkout, folders):
    edit("grid.tasks", [{"name": "mine", "source": "source", "target": "target"}])
    assert "folders: add `mine: source`" in shell("dvc", "repro", "prepare", status=255)
    edit("folders", {"first": "source", "second": "target"})
    assert repro("prepare") == ["watch", "watch", "prepare"]
    assert repro("prepare") == []
    Image.new("L", (8, 8), 7).save(next(folders[1].glob("one/*")))
    assert repro("prepare") == ["watch", "prepare"]
