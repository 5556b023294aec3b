"""The Python interface."""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save
from support import QUICK_SETTINGS, ROOT, cli, metrics_of, shell, whole, write_digit_folder
from torch.nn.utils import prune

import srouda_core
from srouda_core import UserError, adapt, predict
from srouda_core.models.checkpoint import save_model
from srouda_core.models.classifier import Architecture, Classifier


def test_a_script_needs_no_main_guard_and_prints_nothing(folders):
    Path("script.py").write_text(
        f"""import srouda_core
result = srouda_core.adapt("source", "target", out="out", settings={QUICK_SETTINGS | {"eps": "4/255"}})
print(result.metrics["eps"] * 255, result.report, len(list(srouda_core.predict(result.model, "target"))))"""
    )
    assert shell(sys.executable, "script.py", PYTHONPATH=str(ROOT)) == "4.0 out/report.html 36\n"


def test_adapt_gives_its_files_and_leaves_the_process_as_it_was(folders):
    torch.backends.cudnn.deterministic, state = False, torch.get_rng_state()
    result = adapt(*folders, method="uda-at", seed=3, settings=QUICK_SETTINGS | {"evaluate": {"attacks": ["fgsm"]}})
    assert result.metrics == metrics_of(Path("out")) and list(result.metrics["attacks"]) == ["fgsm"]
    assert (result.metrics["setup"]["method"], result.metrics["setup"]["seed"]) == ("uda-at", 3)
    assert result.model.classes == ["one", "two", "zero"] and result.report.is_file()
    assert torch.equal(torch.get_rng_state(), state) and not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("mistake", [{"settings": {"epss": 1}}, {"target_test": "nowhere"}, {"out": "/proc/out"}])
def test_a_mistake_is_a_user_error(folders, mistake):
    with pytest.raises(UserError):
        adapt(*folders, **mistake)


def test_predict_takes_tensors_and_gives_the_models_own_answers(student, test_set):
    images, _ = whole(test_set)
    confidences, labels = student(images).softmax(1).max(1)
    student.train()
    for form in (images, list(images), test_set.shards[0], images.expand(-1, 3, -1, -1).clamp(max=0.9999)):
        rows = list(predict(student, form))
        assert [row.nearest for row in rows] == [str(int(label)) for label in labels]
        assert all(row.label == row.nearest * (row.confidence >= student.threshold) for row in rows)
        assert [row.confidence for row in rows] == pytest.approx(confidences.tolist(), abs=1e-3)
    assert student.training and rows[0].path is None
    with pytest.raises(UserError, match=r"image 0: .*\[0, 1\]"):
        list(predict(student, 255 * images[0]))


def test_predict_takes_folders_files_and_pil_images_alike_and_streams(student, trained):
    paths = sorted(write_digit_folder(Path("new"), 0).glob("*/*"))
    rows = list(predict(student, "new"))
    assert [row.path for row in rows] == paths and list(predict(trained / "model.safetensors", map(str, paths))) == rows
    assert [row[1:] for row in predict(student, map(Image.open, paths))] == [row[1:] for row in rows]
    assert next(predict(student, iter(lambda: paths[0], None))).label == rows[0].label  # an endless source


@pytest.mark.parametrize("backbone", ["convnet", "resnet18"])
def test_a_loaded_model_is_stock_layers_that_other_tools_take(backbone):
    built = Classifier(Architecture(backbone, 32, 8, ("a", "b"), (3, 64, 64), True, 0.1))
    save_model(Path("model"), built.to(memory_format=torch.channels_last))
    model, images = srouda_core.load_model("model"), torch.rand(2, 3, 64, 64)
    leaves = [layer for layer in model.modules() if not [*layer.children()]]
    assert all(type(layer).__module__.startswith("torch.nn.") for layer in leaves)
    pickle.dump(model, io.BytesIO()), save(model.state_dict())
    for traced in (torch.fx.symbolic_trace(model), torch.export.export(model, (images,)).module()):
        assert torch.allclose(traced(images), model(images), atol=1e-5)
    layer = next(layer for layer in leaves if type(layer) is torch.nn.Conv2d)
    assert (prune.l1_unstructured(layer, "weight", 0.5).weight == 0).float().mean() == 0.5


def test_version():
    assert cli("--version") == f"srouda {srouda_core.__version__}\n"
