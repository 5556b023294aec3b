"""`run`, `predict` and `export` as a user with folders meets them."""

import csv
import json
import re
import shutil
import sys
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import QUICK, ROOT, cli, metrics_of, photo, shell, write_digit_folder

from srouda_core import load_model, predict
from srouda_core.errors import UserError
from srouda_core.models.checkpoint import ModelRecord, save_model
from srouda_core.models.classifier import Architecture, Classifier

HOSTILE = ("=1+1", '<img src=x onerror="a">&', "$\\frac$, 猫")


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_second_run_repeats_nothing_and_a_new_attack_no_training(quick_run):
    assert "pretrain:" in quick_run()
    assert not re.search("read|pretrain:|self-train:|pgd20:", quick_run())
    output = quick_run("--set", "evaluate.attacks=fgsm")
    assert "checks:" in output and "train:" not in output and list(metrics_of(Path("out"))["attacks"]) == ["fgsm"]


@pytest.mark.draws
def test_without_labels_nothing_is_called_accuracy(quick_run, tmp_path):
    output = quick_run(target=write_digit_folder(tmp_path / "cameras", 300, ["cam1", "cam2"]))
    metrics, page = metrics_of(Path("out")), Path("out/report.html").read_text()
    assert metrics["clean"] is metrics["attacks"]["pgd20"]["accuracy"] is metrics["worst_case"]["accuracy"] is None
    assert 0 <= metrics["attacks"]["pgd20"]["unchanged"] <= 1
    assert "this is not accuracy" in output and "Robust accuracy" not in page and "Student agrees with teacher" in page

    for file in Path("out/to-label").glob("*.png"):
        file.rename(file.parent / "one" / file.name)
    cli("evaluate", "--model", "out/model.safetensors", "--target", "out/to-label", "--out", "metrics.json")
    assert metrics_of(Path())["n"] == metrics["n"] and metrics_of(Path())["clean"] is not None


def test_evaluating_on_the_training_folder_leaves_its_training_images_out(quick_run, folders):
    quick_run()
    output = cli("evaluate", "--model", "out/model.safetensors", "--target", folders[1], "--out", "metrics.json")
    assert (
        metrics_of(Path())["n"] == (held := metrics_of(Path("out"))["n"]) and f"{36 - held} image(s) were in" in output
    )


@pytest.mark.draws
def test_users_text_stays_text(quick_run, tmp_path):
    source, target = (
        write_digit_folder(tmp_path / name, start, HOSTILE[:2]) for name, start in (("<b>", 0), ("=t", 300))
    )
    for folder in (source, target):
        shutil.copytree(folder / HOSTILE[0], folder / HOSTILE[2])
    quick_run(source=source, target="=t")
    page = Path("out/report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page and "/<b>" not in page
    assert "$\\frac$, 猫" in Path("out/figures/confusion.svg").read_text()
    cli("predict", "out/model.safetensors", "=t", "--out", "labels.csv")
    rows = rows_of("labels.csv")
    assert (
        all(row["path"].startswith("'=t/") and row["label"] in ("'=1+1", *HOSTILE[1:]) for row in rows)
        and len(rows) == 36
    )


@pytest.mark.draws
def test_five_hundred_classes_give_a_small_report(quick_run):
    for index in range(1500):
        folder = Path("many", f"class {index % 500}")
        folder.mkdir(parents=True, exist_ok=True)
        photo(index, (16, 16)).save(folder / f"{index}.png")
    quick_run(source="many", target="many")
    assert Path("out/report.html").stat().st_size < 2e6
    assert "32 most confused classes" in Path("out/figures/confusion.svg").read_text()


def test_two_classes_of_two_photos_with_weights_from_files(quick_run):
    from srouda_core.models.backbones import build_backbone

    for index in range(8):
        folder = Path("ab"[index // 4], "xy"[index % 2])
        folder.mkdir(parents=True, exist_ok=True)
        photo(index).save(folder / f"{index}.jpg")
    save_file(build_backbone("resnet18", 3, 32).module.state_dict(), "start.safetensors")
    small = ["--set", "data.size=64", "--set", "model.resolution=32", "--set", "pretrain.backbone=convnet"]
    assert "at 3×64×64" in quick_run("--weights", "start.safetensors", *small, source="a", target="b")
    assert load_model("out/model.safetensors")(torch.rand(1, 3, 64, 64)).shape == (1, 2)


def test_the_users_files_are_never_touched(quick_run):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    assert "did not write it" in quick_run(status=2)
    Path("out/report.html").rename("out/notes.txt")
    quick_run()
    Path("out/figures/mine.svg").write_text("mine")
    quick_run("--seed", 1)
    assert Path("out/notes.txt").read_text() == Path("out/figures/mine.svg").read_text() == "mine"


def test_a_second_run_in_one_folder_is_refused(quick_run):
    with FileLock("out/.srouda/lock"):
        assert "Another run" in quick_run(status=2)


def test_a_failed_run_leaves_the_earlier_results_whole(quick_run, monkeypatch):
    quick_run()
    before = {path: path.read_bytes() for path in Path("out").glob("[!.]*") if path.is_file()}

    def read_only(_record, path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("srouda_core.evaluation.records.RunMetrics.write_json", read_only)
    assert "Permission denied" in quick_run("--seed", 1, status=2)
    assert before == {path: path.read_bytes() for path in before}


def test_broken_and_foreign_checkpoints_are_named(trained):
    record, tensors = ModelRecord.read(trained / "model.safetensors")
    Path("cut").write_bytes((trained / "model.safetensors").read_bytes()[:9000])
    save_file({"weight": torch.zeros(1)}, "foreign")
    record.write(Path("partial"), dict(list(tensors.items())[1:]))
    record.model_copy(update={"format": 99}).write(Path("newer"), tensors)
    for name, message in {
        "cut": "damaged",
        "foreign": "not a SRoUDA",
        "partial": "damaged",
        "newer": "Upgrade",
        "no": "not a file",
    }.items():
        with pytest.raises(UserError, match=f"{name} .*{message}"):
            load_model(name)


def test_predict_labels_the_rest_and_names_broken_files(trained):
    write_digit_folder(Path("new"), 0, "0123456789", count=3)
    Path("new/empty.png").touch()
    assert "empty.png" in cli("predict", trained / "model.safetensors", "new", "--out", "labels.csv", status=2)
    rows = rows_of("labels.csv")
    assert len(rows) == 30 and list(rows[0]) == ["path", "label", "confidence", "nearest"]
    assert sum(row["label"] == Path(row["path"]).parent.name for row in rows) >= 22
    assert "ends in .csv" in cli(
        "predict", trained / "model.safetensors", "new", "--out", "model.safetensors", status=2
    )


def test_the_guides_onnx_lines_give_predicts_labels():
    model = Classifier(Architecture("convnet", 32, 0, ("a", "b", "c", "d"), (3, 64, 64), dead_zone=0.2))
    with torch.no_grad():
        for _ in range(30):  # batch-norm statistics under which the labels vary
            model(torch.nn.functional.interpolate(torch.rand(16, 3, 4, 5), 64, mode="bicubic"))
        model.network.head.linear.bias.zero_()
        model.network.head.linear.weight.sub_(model.network.head.linear.weight.mean(1, keepdim=True))
    Path("new-photos").mkdir()
    for index in range(24):
        photo(index, (900 - 20 * index, 300 + 20 * index)).save(f"new-photos/{index:02d}.jpg")
    model.threshold = sum(sorted(row.confidence for row in predict(model, "new-photos"))[5:7]) / 2
    save_model(Path("model.safetensors"), model)
    cli("predict", "model.safetensors", "new-photos", "--out", "labels.csv")
    cli("export", "model.safetensors", "--out", "model.onnx")

    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-images.md").read_text(), re.DOTALL)
    expected = [f"{row['path']} {row['label']}" for row in rows_of("labels.csv")]
    assert "srouda" not in lines and str(ROOT).encode() not in Path("model.onnx").read_bytes()
    assert [line for line in shell(sys.executable, "-c", lines).splitlines() if line.startswith("new-")] == expected
    assert len({row["label"] for row in rows_of("labels.csv")} - {""}) > 1
    assert sum(not row["label"] for row in rows_of("labels.csv")) == 6


def test_the_wheel_works_in_a_new_environment(folders):
    for name in ("srouda_core", "stages"):
        shutil.copytree(ROOT / name, Path("project", name))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "params.yaml", "README.md"):
        shutil.copy(ROOT / name, "project")
    shell(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "project")
    shutil.rmtree("project")
    (wheel,) = Path("dist").glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == {
        "srouda_core",
        "srouda_stages",
    }

    # The dependencies are borrowed; a plain path does not bring the checkout's editable install with it.
    shell(sys.executable, "-m", "venv", "--without-pip", "env")
    shell(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", "--no-index", wheel)
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shell("env/bin/srouda", "run", "--source", "source", "--target", "target", "--out", "out", *QUICK)
    shell("env/bin/srouda", "predict", "out/model.safetensors", "target", "--out", "labels.csv")
    shell("env/bin/srouda", "export", "out/model.safetensors", "--out", "model.onnx")
    import onnx
    import onnxruntime

    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert {entry.domain: entry.version for entry in onnx.load("model.onnx").opset_import}[""] == 20
    assert json.loads(metadata["classes"]) == ["one", "two", "zero"] and len(rows_of("labels.csv")) == 36


def test_a_checkpoint_of_format_1_opens():
    """Written out by hand, so that a change of key or record cannot pass unnoticed."""
    tensors = {"network.mean": torch.full((1, 1, 1), 0.5), "network.std": torch.full((1, 1, 1), 0.5)}
    shapes = [(32, 1, 4, 4), (64, 32, 3, 3), (64, 64, 3, 3), (128, 64, 3, 3), (128, 128, 3, 3)]
    for block, shape in enumerate(shapes):
        tensors[f"network.backbone.{3 * block}.weight"] = torch.zeros(shape)
        for key in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"network.backbone.{3 * block + 1}.{key}"] = torch.ones(shape[0])
        tensors[f"network.backbone.{3 * block + 1}.num_batches_tracked"] = torch.tensor(1)
    tensors |= {"network.head.linear.weight": torch.zeros(2, 128), "network.head.linear.bias": torch.tensor([1.0, 2])}
    architecture = {
        "backbone": "convnet",
        "resolution": 32,
        "bottleneck": 0,
        "classes": ["a", "b"],
        "input_shape": [1, 32, 32],
    }
    record = {"kind": "model", "format": 1, "architecture": architecture, "eps": 0.1, "settings": {"since removed": 1}}
    save_file(tensors, "old.safetensors", {"srouda": json.dumps(record)})
    model = load_model("old.safetensors")
    assert (model.classes, model.input_shape, model.training) == (["a", "b"], (1, 32, 32), False)
    assert model(torch.rand(1, 1, 32, 32)).tolist() == [[1, 2]]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**40) | st.floats() | st.text(max_size=4), st.lists, max_leaves=4
)


@settings(max_examples=150)
@given(st.data(), JSON)
def test_any_record_of_a_checkpoint_opens_or_is_called_damaged(trained, data, value):
    record, tensors = ModelRecord.read(trained / "model.safetensors")
    fields = {"kind": "model", **record.model_dump(mode="json")}
    part = data.draw(st.sampled_from([fields, fields["architecture"], fields["architecture"], fields["intake"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    save_file(tensors, "any", {"srouda": json.dumps(fields)})
    with suppress(UserError):
        model = load_model("any")
        assert model(torch.rand(2, *model.input_shape)).shape == (2, 10)


def test_the_norm_travels_from_the_settings_to_the_report(quick_run):
    assert "set one such as 0.5" in quick_run("--set=norm=l2", status=2)
    assert "write 8/255" in quick_run("--set=evaluate.eps=8", status=2)
    quick_run("--set=norm=l2", "--set=eps=1.5")
    assert "L2 distance of 1.5" in Path("out/report.html").read_text()
    for options, expected in [([], ["l2", 1.5]), (["--norm", "Linf"], ["linf", 8 / 255]), (["--eps", 2], ["l2", 2])]:
        cli("evaluate", "--model", "out/model.safetensors", *options, "--out", "metrics.json")
        assert [metrics_of(Path())[key] for key in ("norm", "eps")] == expected
