"""`evaluate` and `attack` on models that are not ours."""

import copy
import warnings
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Wrapped, write_digit_folder
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from srouda_core import UserError, attack, evaluate
from srouda_core.attacks.ensemble import BUDGETS, Budget

EPS = 0.02


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return (images * 4096).round() / 4096

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.fixture
def task(monkeypatch):
    """A linear model of two classes, its images and labels, and its robust accuracy in closed form."""
    monkeypatch.setitem(BUDGETS, "square", Budget(queries=300))
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), 0.1 + 0.8 * torch.rand(100, 3, 4, 4)
    with torch.no_grad():
        model[1].bias[1] -= model(images).diff().median()
        leads, reach = model(images).diff()[:, 0], EPS * model[1].weight.diff(dim=0).abs().sum()
    clear = ((leads.abs() / reach - 1).abs() > 0.1) & (leads.abs() > 0.1 * reach)
    return model, images[clear], (leads > 0).long()[clear], float((leads.abs() > reach)[clear].float().mean())


def failed(metrics):
    return {name for name, check in metrics["checks"].items() if not check["passed"]}


SOUND = {
    "plain": lambda model: model,
    "tuple": lambda model: Wrapped(model, after=lambda logits: (logits, logits.sum())),
    "named tuple": lambda model: Wrapped(model, after=lambda logits: namedtuple("Out", "loss logits")(None, logits)),
    "dict": lambda model: Wrapped(model, after=lambda logits: OrderedDict(hidden=logits * 0, logits=logits)),
    "attribute": lambda model: Wrapped(model, after=lambda logits: SimpleNamespace(logits=logits)),
    "one logit": lambda model: Wrapped(model, after=lambda logits: logits[:, 1] - logits[:, 0]),
    "sigmoid": lambda model: Wrapped(model, after=lambda logits: (logits[:, 1:] - logits[:, :1]).sigmoid().squeeze(1)),
    "softmax": lambda model: Wrapped(model, after=lambda logits: logits.softmax(1)),
    "fp64": lambda model: model.double(),
    "bf16": lambda model: model.bfloat16(),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "straight-through": lambda model: Wrapped(model, StraightThrough.apply),
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_model_gets_its_closed_form_and_no_alarm(task, kind):
    model, images, labels, expected = task
    metrics = evaluate(SOUND[kind](model), images, labels, eps=EPS)
    assert 0.2 < expected < 0.9
    assert (metrics["clean"], failed(metrics), metrics["escalated"]) == (1, set(), [])
    assert metrics["attacks"]["pgd20"]["accuracy"] == pytest.approx(expected)


def test_a_backward_hook_is_followed(task):
    model, images, labels, _ = task
    model[1].register_full_backward_hook(lambda _layer, inputs, _outputs: (0 * inputs[0],))
    with pytest.warns(UserWarning, match="zero or NaN"):
        attack(model, images, labels, eps=EPS)


@pytest.mark.parametrize(
    "defence",
    [
        lambda images: (images * 255).round() / 255,
        lambda images: torch.from_numpy(images.numpy().round(3)),
        lambda images: images + torch.where(images > 2, (-images).sqrt(), 0),
    ],
)
def test_without_a_gradient_it_says_so_and_goes_on_without_one(task, defence):
    model, images, labels, expected = task
    metrics = evaluate(Wrapped(model, defence), images, labels, eps=EPS)
    assert "gradients" in failed(metrics) and "square" in metrics["escalated"]
    assert expected - 0.05 < metrics["worst_case"]["accuracy"] < metrics["attacks"]["pgd20"]["accuracy"] - 0.1
    with pytest.warns(UserWarning, match="zero or NaN"):
        attack(Wrapped(model, defence), images, labels, eps=EPS)


def test_a_randomised_defence_is_named(task):
    model, images, labels, _ = task
    metrics = evaluate(Wrapped(model, lambda images: images + 0.05 * torch.randn_like(images)), images, labels, eps=EPS)
    assert "randomised" in metrics["checks"]["deterministic"]["detail"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_coarse_images_stay_in_the_ball_in_their_own_type(task, dtype, norm):
    model, images, labels, _ = task
    adversarial = attack(model.to(dtype), images.to(dtype), labels, eps=0.03, norm=norm)
    lengths = (adversarial.double() - images.to(dtype)).flatten(1).norm(2 if norm == "l2" else torch.inf, 1)
    assert adversarial.dtype == dtype and 0.02 < lengths.max() <= 0.03 + 1e-6


def test_arrays_loaders_and_data_sets_give_the_figures_of_tensors(task):
    model, images, labels, _ = task
    before, pairs = copy.deepcopy(model.train()), TensorDataset(images, labels)
    expected = evaluate(model, images, labels, eps=EPS)
    as_dicts = ({"pixel_values": part, "labels": own} for part, own in DataLoader(pairs, 16))
    assert evaluate(model, images.numpy(), labels.numpy().astype(np.uint8), eps=EPS) == expected
    assert all(evaluate(model, each, eps=EPS) == expected for each in (DataLoader(pairs, 7), pairs, as_dicts))
    assert model.training and model[1].weight.grad is None and torch.equal(model[1].weight, before[1].weight)
    assert evaluate(model, images, eps=EPS)["worst_case"]["unchanged"] == expected["worst_case"]["accuracy"]


def test_a_folder_is_numbered_as_torchvision_does_unless_classes_are_given(tmp_path):
    folder = write_digit_folder(tmp_path / "digits", 0, names=("10", "9"), count=4)
    (next(folder.glob("9/*"))).unlink()
    first = nn.Sequential(nn.Conv2d(1, 2, 16), nn.Flatten())
    first[0].bias.data = torch.tensor([50.0, 0])
    assert evaluate(first, folder, size=16, eps=0)["clean"] == pytest.approx(4 / 7)
    assert evaluate(first, folder, size=16, eps=0, classes=["9", "10"])["clean"] == pytest.approx(3 / 7)
    for options, message in [({}, "Give `size`"), ({"size": 16, "classes": ["9", "10", "11"]}, "has 2 classes")]:
        with pytest.raises(UserError, match=message):
            evaluate(first, folder, **options)


def test_mistakes_are_named(task):
    model, images, labels, _ = task
    for arguments, message in [
        ((model, images, labels + 1), "labels go up to 2"),
        ((model, images, labels - 1), "count from 0"),
        ((model, images - 0.5, labels), "normalise inside"),
        ((model, images[..., :3], labels), "fails on images of"),
        ((model.forward, images, labels), "torch.nn.Module"),
        ((Wrapped(model, after=lambda logits: logits.argmax(1)), images, labels), "argmax"),
    ]:
        for function in (attack, evaluate):
            with pytest.raises(UserError, match=message):
                function(*arguments)


def test_the_callers_precision_settings_stay(task, monkeypatch):
    model, images, labels, expected = task
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with warnings.catch_warnings(action="error"):
        adversarial = attack(model, images, labels, eps=EPS)
    assert (model(adversarial).argmax(1) == labels).float().mean() == pytest.approx(expected)
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
