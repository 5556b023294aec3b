import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp
from support import cli, metrics_of, whole
from torch import nn
from torch.nn import functional as F

from srouda_core import UserError, attack, certify, load_model
from srouda_core.attacks.bounds import logit_bounds
from srouda_core.attacks.threat import Threat
from srouda_core.config.params import Params
from srouda_core.data.shards import ImageSet
from srouda_core.models.classifier import Architecture, Classifier


def exact_margin(layers, image, eps, label, rival):
    """The least lead of `label` over `rival`, by a mixed-integer program with one switch for each ReLU."""
    weights, biases = (
        [getattr(layer, name).detach().double().numpy() for layer in layers] for name in ("weight", "bias")
    )
    sizes, big = [len(image), *(len(bias) for bias in biases[:-1])], 50
    starts, total = np.cumsum([0, *sizes]), 2 * sum(sizes) - len(image)
    values, rows, place = np.eye(total), [], starts[-1]
    for depth, (weight, bias) in enumerate(zip(weights[:-1], biases[:-1], strict=True)):
        before, after = (
            weight @ values[starts[depth] : starts[depth + 1]],
            values[starts[depth + 1] : starts[depth + 2]],
        )
        switches, place = values[place : place + len(bias)], place + len(bias)
        rows += [LinearConstraint(after - before, bias), LinearConstraint(after - big * switches, ub=0)]
        rows += [LinearConstraint(after - before + big * switches, ub=bias + big)]
    low, high, is_switch = np.zeros(total), np.full(total, big, float), np.arange(total) >= starts[-1]
    low[: len(image)], high[: len(image)], high[is_switch] = (image - eps).clamp(0, 1), (image + eps).clamp(0, 1), 1
    lead = (weights[-1][label] - weights[-1][rival]) @ values[starts[-2] : starts[-1]]
    return (
        milp(lead, constraints=rows, integrality=is_switch, bounds=Bounds(low, high)).fun
        + biases[-1][label]
        - biases[-1][rival]
    )


@pytest.mark.parametrize("seed", range(4))
def test_an_exact_solver_finds_no_counter_example_inside_a_certificate(seed):
    torch.manual_seed(seed)
    layers, images, eps = [nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(5, 3)], torch.rand(10, 4), 0.02 * (1 + seed)
    for layer in layers:
        layer.weight.data.normal_()
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    labels = model(images).argmax(1)
    box, certified = logit_bounds(model, images, Threat(eps)), certify(model, images, labels, eps)
    bounds = torch.stack([box.tight_margins(labels, torch.full_like(labels, rival)) for rival in range(3)], 1)
    assert (bounds >= box.lowest_margins(labels) - 1e-9).all() and (bounds > box.lowest_margins(labels) + 0.01).any()
    assert certified.any()
    for image, label, lowest, is_certified in zip(images, labels.tolist(), bounds, certified, strict=True):
        for rival in {0, 1, 2} - {label}:
            exact = exact_margin(layers, image, eps, label, rival)
            assert lowest[rival] <= exact + 1e-4 and (exact > 0 or not is_certified)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 3, 3, padding=1), nn.Linear(48, 3)

    def forward(self, images):
        maps = self.convolution((images - 0.5) / torch.tensor([0.2, -0.3, 0.4]).view(3, 1, 1))
        maps += images
        F.relu(maps, inplace=True)
        return self.linear(F.max_pool2d(maps, 4).view(maps.size(0), -1)) * -2


def ours(backbone, **options):
    model = Classifier(Architecture(backbone, 16, 0, ("a", "b", "c"), (3, 32, 32), **options))
    model(torch.rand(8, 3, 32, 32))  # moves the batch-norm statistics
    return model


MODELS = [Residual, lambda: ours("boxnet", dead_zone=0.2), lambda: ours("convnet", mirror=True), lambda: ours("dtn")]


@given(
    st.sampled_from(MODELS),
    st.sampled_from([0, 1e-6, 1e-3, 0.05, 0.3]),
    st.sampled_from(["linf", "l2"]),
    st.integers(0, 99),
)
def test_every_sampled_points_logits_lie_inside_the_bounds(build, eps, norm, seed):
    torch.manual_seed(seed)
    model, threat = build().eval(), Threat(eps, norm)
    image = (torch.rand(1, *getattr(model, "input_shape", (3, 16, 16))) * 1.2 - 0.1).clamp(0, 1)
    images = image.expand(16, -1, -1, -1)
    noise = torch.cat([threat.random_offsets(images), threat.random_offsets(images).sign()])
    logits, box = model(threat.project_(image + noise, image)).double(), logit_bounds(model, image, threat)
    assert ((logits - box.centre).abs() <= box.radius).all()
    assert (logits[:, :1] - logits >= box.lowest_margins(torch.tensor([0]))).all()
    assert (logits[:, 0] - logits[:, 1] >= box.tight_margins(torch.tensor([0]), torch.tensor([1]))).all()


def test_a_linear_model_is_certified_just_where_the_closed_form_says():
    model, images, eps = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), 0.1 + 0.8 * torch.rand(300, 3, 4, 4), 0.02
    logits = model(images)
    expected = logits.diff().abs()[:, 0] > eps * model[1].weight.diff(dim=0).abs().sum()
    assert 0.1 < expected.float().mean() < 0.99
    assert torch.equal(certify(model, images, logits.argmax(1), eps), expected)
    assert not certify(model, images, logits.argmin(1), eps).any()


def test_a_lead_that_fp32_rounds_away_is_not_certified():
    model, images = nn.Linear(1, 2), torch.ones(1, 1)
    model.weight.data, model.bias.data = torch.full((2, 1), 1e4), torch.tensor([0, 1e-4])
    assert model(images).argmax(1) == 0 and not certify(model, images, torch.tensor([1]), 0)


class Branching(nn.Module):
    def forward(self, images):
        return images if images.sum() else -images


@pytest.mark.parametrize(
    "layer", [nn.GELU(), nn.LayerNorm(4), Branching(), nn.BatchNorm1d(4, track_running_stats=False)]
)
def test_a_layer_without_bounds_is_named(layer):
    with pytest.raises(UserError, match=rf"layer 1 \({type(layer).__name__}\)"):
        certify(nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2)), torch.rand(2, 4), torch.tensor([0, 1]), 0.1)


def test_certified_training_gives_proofs_that_no_attack_breaks(tmp_path):
    steps = ["pretrain.steps=60", "self_train.steps=150", "pretrain.measure=false", "evaluate.sample=8", "eps=0.01"]
    steps += ["self_train.snapshots=0", "pretrain.batch=16", "self_train.batch=32", "evaluate.attacks=pgd3"]
    task = ["--source", "optdigits", "--target", "optdigits", "--method", "certified", "--out", "out"]
    cli("run", *task, *(word for step in steps for word in ("--set", step)))
    metrics, model = metrics_of(tmp_path / "out"), load_model("out/model.safetensors")
    images, labels = whole(ImageSet.open(tmp_path / "out/data/target_test"))
    certified = certify(model, images, labels, 0.01)
    assert 0.3 < metrics["certified"]["accuracy"] == pytest.approx(certified.float().mean().item())
    assert metrics["certified"]["accuracy"] <= metrics["worst_case"]["accuracy"]
    images, labels = images[certified][:32], labels[certified][:32]
    assert torch.equal(model(attack(model, images, labels, "apgd-short", 0.01)).argmax(1), labels)
    assert "Certified accuracy" in (tmp_path / "out/report.html").read_text()


def test_certify_gives_the_same_in_inference_mode():
    model = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 3))
    images = torch.rand(200, 4)
    labels = model(images).argmax(1)
    usual = certify(model, images, labels, 0.1)
    assert (usual > (logit_bounds(model, images, Threat(0.1)).lowest_margins(labels) >= 0).all(1)).any()
    with torch.inference_mode():
        assert torch.equal(certify(model, images.clone(), labels.clone(), 0.1), usual)


def test_a_wide_box_fades_the_recipes_margin_and_not_the_users():
    def chosen(eps, **own):
        return (
            Params.load(None, {"eps": eps, "self_train": {"method": "certified", **own}}).settings("digits").self_train
        )

    assert chosen(0.03).eps_margin > chosen(0.15).eps_margin > chosen(0.3).eps_margin == 0 == chosen(0.3).augment.rotate
    assert chosen(0.3, eps_margin=0.02).eps_margin == 0.02
