"""What release 0.3.0 (b8c461f) stored, from drawn shapes: two folders, their run, and `predict`'s labels.

The second archive has what 0.4.0 (e3e7c22) stored from the same folders.
"""

import csv
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import QUICK, ROOT, cli, linear_profile, metrics_of, read_json

from srouda_core import load_model, predict
from srouda_core.data.domains import content_hashes
from srouda_core.data.prepared import TrainingData
from srouda_core.data.shards import ImageSet
from srouda_core.evaluation.evidence import Evaluation
from srouda_core.evaluation.records import RunMetrics
from srouda_core.models.checkpoint import read_checkpoint
from srouda_core.reporting.page import write_report
from srouda_core.reporting.results import Result
from srouda_core.training.records import History, Snapshot


@pytest.fixture(autouse=True)
def _released(_fresh):
    with tarfile.open(ROOT / "tests/fixtures/release-0.3.0.tar.xz") as archive:
        archive.extractall()


def stage(name):
    return next(Path("run/.srouda/stages").glob(f"{name}-*"))


def holds(read, stored):
    """Every stored key is there, with its value."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    return read == stored


def test_its_checkpoint_gives_the_same_answers():
    with Path("labels.csv").open() as file:
        stored = list(csv.DictReader(file))
    rows = list(predict("run/model.safetensors", "target"))
    assert [(str(row.path), row.label) for row in rows] == [(row["path"], row["label"]) for row in stored]
    assert [row.confidence for row in rows] == pytest.approx([float(row["confidence"]) for row in stored], abs=1e-3)
    assert len({row.label for row in rows}) == 3


def test_its_records_open_whole():
    for kind, file in ((RunMetrics, Path("run/metrics.json")), (History, stage("teacher") / "history.json")):
        assert holds(kind.read_json(file).model_dump(mode="json"), read_json(file))
    data = TrainingData.open(Path("run/data"))
    assert (data.classes, len(data.source), len(data.target), len(data.seen)) == (["bar", "box", "ring"], 24, 24, 48)
    assert Snapshot.read(next(stage("student").glob("snapshots/*")))[0].step == 40


@pytest.mark.parametrize("target", [[], ["--target", "target"]])
def test_its_model_evaluates_on_the_images_that_it_did_not_train_on(target):
    cli("evaluate", "--model", "run/model.safetensors", *target, "--out", "metrics.json")
    assert all(metrics_of(Path())[key] == metrics_of(Path("run"))[key] for key in ("n", "clean", "attacks"))


def test_the_stages_take_up_its_outputs():
    task = "mnist5k-optdigits"
    Path("params.yaml").write_text("grid: {rows: [{name: srouda, teacher: mdd, student: srouda}]}")
    shutil.copytree("run/data", f"out/data/{task}")
    for name, folder in (("teacher", "mdd"), ("student", "srouda"), ("evaluation", "srouda")):
        shutil.copytree(stage(name), f"out/{name}s/{task}/{folder}/0")
    cli("report"), cli("evaluate")
    assert "Robust accuracy" in Path("out/report.html").read_text()
    assert holds(metrics_of(Path(f"out/evaluations/{task}/srouda/0"))["setup"], metrics_of(Path("run"))["setup"])
    cli("self-train", *QUICK), cli("pretrain", *QUICK)


def test_its_model_reads_deep_and_profiled_images_as_it_did_and_knows_that_it_trained_on_them():
    for file in Path("target").glob("*/*.png"):  # 0.3.0 ignored the profile, so these had the same hashes
        Image.open(file).convert("RGB").save(file, icc_profile=linear_profile())
    cli("evaluate", "--model", "run/model.safetensors", "--target", "target", "--out", "metrics.json")
    assert metrics_of(Path())["n"] == metrics_of(Path("run"))["n"]
    assert load_model("run/model.safetensors").ranges["uint16"] == (0, 65535)


def test_run_goes_on_in_its_folder():
    cli("run", "--source", "source", "--target", "target", "--out", "run", *QUICK)
    assert metrics_of(Path("run"))["setup"]["backbone"] == "convnet"


def test_a_run_starts_from_its_model_and_tests_on_nothing_that_it_trained_on():
    cli("run", "--source", "source", "--target", "target", "--out", "next", "--from", "run/model.safetensors", *QUICK)
    old, new = (read_checkpoint(Path(folder, "model.safetensors")) for folder in ("run", "next"))
    tested = content_hashes(ImageSet.open(Path("next/data/target_test")).shards[0].numpy())
    assert torch.isin(old.seen, new.seen).all() and not torch.isin(torch.tensor(tested), old.seen).any()
    assert (new.model.input_shape, new.record.intake.literal) == (old.model.input_shape, True)


def test_predict_replaces_its_labels():
    cli("predict", "run/model.safetensors", "target", "--out", "labels.csv")
    assert Path("labels.csv").read_text().startswith("path,label,confidence,nearest")


def test_the_files_of_format_2_open_whole_and_give_the_same_answers():
    with tarfile.open(ROOT / "tests/fixtures/release-0.4.0.tar.xz") as archive:
        archive.extractall()
    evaluation = Evaluation.open(Path("release"))
    assert holds(evaluation.metrics.model_dump(mode="json"), metrics_of(Path("release")))
    write_report([Result("task", "row", [evaluation])], Path("report.html"))
    with Path("release/labels.csv").open() as file:
        stored = [row["label"] for row in csv.DictReader(file)]
    assert [row.label for row in predict("release/model.safetensors", "target")] == stored and len({*stored}) > 1
    cli("evaluate", "--model", "release/model.safetensors", "--out", "metrics.json")
    assert all(metrics_of(Path())[key] == metrics_of(Path("release"))[key] for key in ("n", "clean"))
    assert len(TrainingData.open(Path("release/data")).source)
