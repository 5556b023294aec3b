"""Strangers, calibration, several sources, next month's model and the gate."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUICK, cli, metrics_of, prepared, read_json, same_weights, whole, write_digit_folder
from torch.nn import functional as F

from srouda_core import load_model, predict
from srouda_core.attacks.ensemble import BUDGETS, Budget
from srouda_core.data.prepared import TrainingData
from srouda_core.data.table import STRANGER
from srouda_core.evaluation.declining import Declining
from srouda_core.evaluation.statistics import calibration_bins
from srouda_core.methods import strangers
from srouda_core.models.checkpoint import read_checkpoint, save_model
from srouda_core.training.calibration import best_threshold, fitted_scale

SMALL = ["--set", "evaluate.sample=8"]


@pytest.fixture(autouse=True)
def _short_checks(monkeypatch):
    monkeypatch.setitem(BUDGETS, "apgd-short", Budget(2, 1))
    monkeypatch.setitem(BUDGETS, "square-short", Budget(queries=5))


def clusters(classes, shift=0.0):
    """Features of 20 images a class, around centres that are the same in every call."""
    centres = torch.randn(12, 256, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(classes).repeat(20)
    return centres[labels] + 0.7 * torch.randn(len(labels), 256) + 0.4 + shift * torch.randn(256), labels


@pytest.mark.parametrize(
    ("known", "shown"), [(8, range(8)), (8, range(3)), (8, [0]), (2, [0, 1]), (2, [0, 1, 9]), (8, range(4, 12))]
)
def test_features_show_the_strangers_and_no_others(known, shown):
    target, labels = clusters(list(shown), shift=0.3)
    found = strangers.far_from_every_class(*clusters(list(range(known))), target, known)
    assert torch.equal(found > 0.5, labels >= known)


@pytest.mark.parametrize(("look", "strange"), [(0, {8, 9}), (1.2, {9})])
def test_from_afar_a_class_that_looks_little_like_its_source_is_no_stranger(look, strange):
    axes, labels = torch.eye(64), torch.arange(10).repeat(20)
    source, target = axes[labels[labels < 9]], axes[labels] + look * axes[63] + 0.02 * torch.randn(200, 64)
    target[labels == 8] += axes[62] - 0.82 * axes[8]
    target[labels == 9] -= 0.1 * axes[:9].sum(0)
    found = strangers.far_from_every_class(source, labels[labels < 9], target, 9)
    assert {label for label in range(10) if found[labels == label].mean() > 0.5} == strange


def test_from_afar_a_class_is_judged_by_its_own_best_matches():
    axes, labels = torch.eye(64), torch.arange(9).repeat(20)
    target = axes[labels] + 1.2 * axes[63] + 0.02 * torch.randn(180, 64)
    target[labels == 8] += axes[62] - 0.96 * axes[8]  # under a tenth of the others' likeness
    assert strangers.far_from_every_class(axes[labels], labels, target, 9)[labels == 8].mean() < 0.1


def test_a_cluster_that_one_detector_alone_finds_odd_is_no_stranger():
    oddness = torch.full((3, 100), 0.1)
    oddness[:, :20], oddness[0, 20:30] = 0.7, 0.8
    assert strangers.odd_enough(oddness[0]).sum() == 30
    assert torch.equal(strangers.odd_enough(*oddness) > 0, torch.arange(100) < 20)


def test_the_fitted_scale_is_the_one_that_made_the_labels():
    logits = torch.randn(4000, 5)
    drawn = F.one_hot(torch.multinomial((2.5 * logits).softmax(1), 1)[:, 0]).float()
    assert fitted_scale(logits, drawn) == pytest.approx(2.5, rel=0.06)


def test_the_threshold_parts_strangers_and_else_declines_next_to_nothing():
    confidence, is_stranger = (
        torch.cat([0.8 + 0.2 * torch.rand(300), 0.1 + 0.3 * torch.rand(100)]),
        torch.arange(400) >= 300,
    )
    assert 0.4 < best_threshold(confidence, is_stranger.float(), 10) < 0.8
    assert (confidence < best_threshold(confidence, torch.zeros(400), 10)).float().mean() <= 0.01
    for one_in, most in ((20, 0.015), (10, 0.12)):  # strangers that the student cannot tell from the rest
        hidden = (torch.arange(400) % one_in == 0).float()
        assert (confidence < best_threshold(confidence, hidden, 10)).float().mean() <= most


def test_calibration_bins_are_scikit_learns():
    from sklearn.calibration import calibration_curve

    confidence, correct = torch.rand(500).double(), torch.rand(500) < 0.7
    said, right, _ = zip(*calibration_bins(confidence, correct), strict=True)
    assert np.allclose([right, said], calibration_curve(correct, confidence, n_bins=15, strategy="uniform"))


def test_the_extra_logit_leads_just_where_the_model_declines(student, test_set):
    images, _ = whole(test_set)
    declined = student(images).softmax(1).amax(1) < 0.9
    assert 0 < declined.sum() < len(images)
    assert torch.equal(Declining(student, 0.9)(images).argmax(1) == 10, declined)


@pytest.fixture
def wary(trained, tmp_path):
    """The trained model, without its last class, and declining under a confidence of 0.9."""
    model, record, _ = read_checkpoint(trained / "model.safetensors")
    state = {key: value[:9] if ".head." in key else value for key, value in model.state_dict().items()}
    fewer = type(model)(record.architecture.__class__(**vars(record.architecture) | {"classes": tuple("012345678")}))
    fewer.load_state_dict(state)
    fewer.threshold = 0.9
    save_model(tmp_path / "wary.safetensors", fewer, eps=8 / 255)
    return tmp_path / "wary.safetensors"


@pytest.fixture
def labelled(tmp_path):
    return write_digit_folder(tmp_path / "labelled", 0, "0123456789", 8)


@pytest.mark.draws
def test_predict_evaluate_the_report_and_onnx_decline_alike(wary, labelled):
    import onnxruntime

    cli("predict", wary, labelled, "--out", "labels.csv", "--top", 2)
    with Path("labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [*rows[0]] == ["path", "label", "confidence", "nearest", "class_2", "confidence_2"]
    assert all(row["label"] == row["nearest"] * (float(row["confidence"]) >= 0.9) != row["class_2"] for row in rows)
    known, unknown = ([row for row in rows if (Path(row["path"]).parent.name == "9") == flag] for flag in (False, True))
    right = np.mean([row["label"] == Path(row["path"]).parent.name for row in known])
    declined = np.mean([not row["label"] for row in unknown])

    cli(
        "evaluate",
        "--model",
        wary,
        "--target",
        labelled,
        *SMALL,
        "--eps",
        0.2,
        "--out",
        "m.json",
        "--report",
        "r.html",
    )
    metrics = read_json("m.json")
    assert (metrics["n"], metrics["strangers"]["n"]) == (72, 8)
    assert metrics["clean"] == pytest.approx(
        np.mean([row["nearest"] == Path(row["path"]).parent.name for row in known])
    )
    assert metrics["strangers"]["clean"]["h_score"] == pytest.approx(2 * right * declined / (right + declined))
    clean, attacked = (metrics["strangers"][when] for when in ("clean", "attacked"))
    assert attacked["labelled"]["share"] < clean["labelled"]["share"]
    assert attacked["declined"]["share"] < clean["declined"]["share"]
    assert all(words in Path("r.html").read_text() for words in ("H-score", "Declined images", "calibration"))

    cli("export", wary, "--out", "m.onnx")
    assert onnxruntime.InferenceSession("m.onnx").get_modelmeta().custom_metadata_map["threshold"] == "0.9"


def test_the_gate_passes_an_equal_or_better_model_and_stops_a_worse_one(trained, labelled):
    good, model = trained / "model.safetensors", load_model(trained / "model.safetensors")
    model.network.head.linear.bias.data[:7] -= 100
    save_model(Path("bad.safetensors"), model, eps=8 / 255)

    def gate(first, *options, status=0):
        return cli("evaluate", "--model", first, *SMALL, "--limit", 40, *options, status=status)

    assert "0 image(s) gained and 0 lost" in gate(good, "--against", good)
    assert "better" in gate(good, "--against", "bad.safetensors", "--target", labelled)
    assert "worse" in gate("bad.safetensors", "--against", good, "--target", labelled, status=1)
    assert "fgsm is" in gate(good, "--require", "clean=0.5", "--require", "FGSM=50%")
    assert "FAILED. worst case" in gate(good, "--require", "clean=0.5", "--require", "worst_case=1", status=1)
    for floor in ("clean=90", "claen=0.9", "clean", "pgd0=0.1", "h-score=0.5"):
        gate(good, "--require", floor, status=2)


def test_a_crash_exits_with_3(trained, monkeypatch):
    monkeypatch.setattr("srouda_core.evaluation.unseen.measure", lambda *_: 1 / 0)
    cli("evaluate", "--model", trained / "model.safetensors", "--require", "clean=0.1", status=3)


def test_strangers_are_tested_and_unsorted_images_are_not(folders):
    write_digit_folder(Path("test"), 900, ("zero", "one", "two", "three", "unsorted"), 2)
    labels = prepared(*folders, "data", target_test="test")[0]["target_test"].labels
    assert sorted(labels.tolist()) == [STRANGER] * 2 + [0, 0, 1, 1, 2, 2]


def test_target_labels_change_no_weight_where_strangers_are_sought(quick_run, folders, monkeypatch):
    monkeypatch.setattr("srouda_core.training.strangers.DETECTOR_STEPS", 4)
    monkeypatch.setattr(strangers, "ODD", -1), monkeypatch.setattr(strangers, "ALL_ODD", 2)
    assert "Strangers:" in quick_run(out="first")
    (folders[1] / "one").rename(folders[1] / "other"), (folders[1] / "two").rename(folders[1] / "one")
    quick_run(out="second")
    assert same_weights("first/model.safetensors", "second/model.safetensors")
    assert load_model("first/model.safetensors").threshold == load_model("second/model.safetensors").threshold > 0


def test_next_month(quick_run, folders):
    """A labelled sample joins the training, a class is added, and the two models are compared."""
    source, target = folders
    flat = Path("flat")
    flat.mkdir()
    for file in target.glob("*/*"):
        shutil.copy(file, flat)
    quick_run(target=flat, out="january")
    sample = sorted(Path("january/to-label").glob("*.png"))
    assert {path.name for path in Path("january/to-label").glob("*/")} == {"zero", "one", "two", "none-of-these"}
    for file, name in zip(sample, ("zero", "one", "none-of-these"), strict=False):
        file.rename(file.parent / name / file.name)
    write_digit_folder(Path("more"), 900, ("zero", "ONE", "two", "three"), 2)

    sources = ["--source", "january/to-label", "--source", source, "--source", "more"]
    output = cli("run", *sources, "--target", flat, "--out", "february", "--from", "january/model.safetensors", *QUICK)
    old, new = (read_checkpoint(Path(month, "model.safetensors")) for month in ("january", "february"))
    assert "adds the classes three" in output and new.model.classes == [*old.model.classes, "three"]
    assert torch.isin(old.seen, new.seen).all() and len(new.seen) == len(old.seen) + 2 + 8
    assert metrics_of(Path("february"))["n"] == len(sample) - 2
    weights = [each.model.network.backbone[0].weight.flatten() for each in (old, new)]
    assert torch.cosine_similarity(*weights, 0) > 0.95
    emphasis = TrainingData.open(Path("february/.srouda/stages").glob("prepare-*").__next__()).source.emphasis
    assert emphasis.max() > 3 * emphasis.min()

    options = ["--model", "january/model.safetensors", "--against", "february/model.safetensors", *SMALL]
    cli("evaluate", *options, "--target", target, "--out", "m.json")
    assert read_json("m.json")["n"] == len(sample) - 2
    assert "needs labelled" in cli("evaluate", *options, status=2)
    assert "would replace the input" in quick_run("--from", "january/model.safetensors", out="january", status=2)
    assert next(predict("february/model.safetensors", flat)).nearest in new.model.classes


def test_an_earlier_model_saves_steps_unless_the_threat_is_new(quick_run):
    def steps(out, *options):
        quick_run("--set=self_train.steps=null", "--effort", 0.025, *options, out=out)
        return read_checkpoint(Path(out, "model.safetensors")).record.setting("self_train.steps")

    cold, start = steps("cold"), ["--from", "cold/model.safetensors"]
    assert steps("warm", *start) < cold / 5 and steps("wider", *start, "--set=eps=0.1") == cold
