import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import whole
from torch import nn
from torch.nn import functional as F

from srouda_core import attack, load_model
from srouda_core.attacks import boundary, ensemble
from srouda_core.attacks.ascent import input_gradient, log_odds_against, margin, tempered_log_odds
from srouda_core.attacks.square import square
from srouda_core.attacks.threat import Threat
from srouda_core.attacks.verdict import verdict
from srouda_core.benchmark.attacks import peers
from srouda_core.errors import UserError
from srouda_core.hardware import pick_precision
from srouda_core.models import layout
from srouda_core.models.classifier import Architecture, Classifier, evaluating
from srouda_core.models.frozen import Frozen

ATTACKS = ["fgsm", "pgd10", "cw"]


def small_model(channels=3, classes=4):
    layers = [nn.Conv2d(channels, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, classes))


def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


@pytest.fixture
def short_ensemble(monkeypatch):
    """The real members, with few iterations."""
    monkeypatch.setitem(ensemble.BUDGETS, "autoattack", ensemble.Budget(5, 9, True, 20))
    monkeypatch.setitem(ensemble.BUDGETS, "apgd", ensemble.Budget(5))
    monkeypatch.setattr(boundary, "STEPS", 3)


@settings(max_examples=60)
@given(
    name=st.sampled_from([*ATTACKS, "apgd", "autoattack"]),
    shape=st.tuples(st.integers(1, 5), st.sampled_from([1, 3]), st.integers(5, 12), st.integers(5, 12)),
    classes=st.integers(2, 11),
    eps=st.one_of(st.just(0.0), st.floats(1e-4, 1)),
    restarts=st.integers(1, 2),
    norm=st.sampled_from(["linf", "l2"]),
)
def test_attacks_keep_the_ball_and_the_range_and_leave_the_model_alone(
    short_ensemble, name, shape, classes, eps, restarts, norm
):
    model = small_model(shape[1], classes).train()
    model[3].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before, images = copy.deepcopy(model), (torch.rand(shape) * 1.4 - 0.2).clamp(0, 1)
    original, labels = images.clone(), copy.deepcopy(model).eval()(images).argmax(1)

    adversarial = attack(model, images, labels, name, eps, restarts=restarts, norm=norm)

    assert adversarial.shape == images.shape and not adversarial.requires_grad
    assert (adversarial - images).flatten(1).norm(2 if norm == "l2" else torch.inf, 1).max() <= eps + 1e-6
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert torch.equal(images, original)
    assert all(torch.equal(value, before.state_dict()[key]) for key, value in model.state_dict().items())
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert (model[0].weight.grad == 1).all() and model[-1].weight.grad is None


@pytest.mark.parametrize("name", [*ATTACKS, "apgd", "autoattack"])
@pytest.mark.parametrize("eps", [0.004, 8 / 255])
def test_linear_model_has_the_closed_form_robust_accuracy(short_ensemble, name, eps):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).requires_grad_(False)
    images = (torch.rand(400, 3, 4, 4) * 1.2 - 0.1).clamp(0, 1)
    labels = model(images).argmax(1)
    towards_other = (model[1].weight[1 - labels] - model[1].weight[labels]).sign().view_as(images)
    expected = model((images + eps * towards_other).clamp(0, 1)).argmax(1) == labels

    assert 0.1 < expected.float().mean() < 0.99
    assert torch.equal(model(attack(model, images, labels, name, eps)).argmax(1) == labels, expected)


@pytest.mark.parametrize("name", [*ATTACKS, "apgd", "autoattack"])
def test_linear_model_has_the_closed_form_robust_accuracy_in_l2(short_ensemble, name):
    model, eps = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).requires_grad_(False), 0.1
    images = 0.1 + 0.8 * torch.rand(200, 3, 4, 4)
    model[1].bias[1] -= model(images).diff().mean()
    logits, labels = model(images), model(images).argmax(1)
    distances = logits.diff().abs()[:, 0] / model[1].weight.diff(dim=0).norm()
    robust = model(attack(model, images, labels, name.replace("10", "40"), eps, norm="l2")).argmax(1) == labels

    clear = (distances / eps - 1).abs() > 0.01
    assert 0.1 < robust.float().mean() < 0.95
    assert torch.equal(robust[clear], (distances > eps)[clear])


def test_l2_is_as_strong_as_the_peers(student, test_set):
    images, labels = whole(test_set)  # on fewer, the random starts alone differ by more than the slack
    theirs = [accuracy(student, peer(images, labels), labels) for peer in peers(student, 2, 20, "l2").values()]
    assert max(theirs) < 0.8
    assert accuracy(student, attack(student, images, labels, "pgd20", 2, norm="l2"), labels) <= min(theirs) + 0.01


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fabs_projection_is_the_one_that_sorting_gives(norm):
    from pyautoattack import fab_projections

    points, slope = (torch.rand(64, 200).double() * 1.4 - 0.2).clamp(0, 1), torch.randn(64, 200).double()
    rise = 25 * torch.randn(64, 1).double()
    theirs = getattr(fab_projections, f"projection_{norm}")(points, slope, (slope * points).sum(1) + rise[:, 0])
    assert torch.allclose(boundary.onto_plane(points, slope, rise, Threat(1, norm)), theirs, atol=2e-3)


def test_fab_alone_is_as_strong_as_the_librarys(student, test_set):
    from pyautoattack.fab_pt import FABAttack_PT

    images, eps = whole(test_set)[0][:24], 0.12
    labels, rivals = student.requires_grad_(False)(images).topk(2).indices.T
    theirs = FABAttack_PT(student, eps=eps, targeted=True, n_target_classes=1).perturb(images, labels)
    ours = boundary.fab(student, images, labels, rivals, Threat(eps), lambda x, y: student(x).argmax(1) != y)
    assert Threat(eps).allows(ours, images)
    assert accuracy(student, ours, labels) <= accuracy(student, theirs, labels) < 0.9


@torch.no_grad()
def test_square_with_queries_sent_ahead_is_as_strong_as_the_librarys():
    from pyautoattack.square import SquareAttack

    model, images = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 5)), torch.rand(600, 3, 12, 12)
    labels, threat = model(images).argmax(1), Threat(0.02)
    theirs = accuracy(
        model, SquareAttack(model, n_queries=200, eps=threat.eps, device="cpu").perturb(images, labels), labels
    )
    ours = [square(model, images, labels, threat, 200, batch) for batch in (1, 10_000)]
    assert all(threat.allows(found, images) for found in ours) and 0.2 < theirs < 0.7
    assert [accuracy(model, found, labels) for found in ours] == pytest.approx([theirs] * 2, abs=0.04)


@pytest.mark.parametrize("count", [1, 40, 300])
def test_every_standing_image_meets_each_of_its_likeliest_rivals_once(count):
    images, labels, met = torch.rand(count, 12, 1, 1), torch.zeros(count).long(), []
    order = images[:, 1:].flatten(1).argsort(descending=True)[:, :9] + 1

    def search(pixels, _labels, rivals):
        met.extend(zip(pixels[:, 0].flatten().tolist(), rivals.tolist(), strict=True))
        return pixels + (rivals == 3).view(-1, 1, 1, 1)

    found = ensemble.Ensemble(nn.Flatten(), None, None, Threat(1), 0)._each_target(search, 9, images, labels)
    falls = (order == 3).any(1)
    assert torch.equal(found, images + falls.view(-1, 1, 1, 1)) and len(met) == len(set(met))
    assert {(float(images[row, 0]), int(rival)) for row in (~falls).nonzero()[:, 0] for rival in order[row]} <= {*met}


@pytest.mark.parametrize("file", ["model", "teacher"])
@pytest.mark.parametrize("eps", [8 / 255, 0.1])
def test_as_strong_as_the_peers(trained, test_set, file, eps):
    model = load_model(trained / f"{file}.safetensors").requires_grad_(False)
    images, labels = (part[:160] for part in whole(test_set))
    theirs = min(accuracy(model, peer(images, labels), labels) for peer in peers(model, eps, 10).values())
    # Random starts alone move a count by two images, so ours is a mean.
    ours = sum(accuracy(model, attack(model, images, labels, "pgd10", eps), labels) for _ in range(3)) / 3
    assert ours <= theirs + 2.1 / len(images)


def test_log_odds_have_the_gradient_signs_of_cross_entropy():
    model, images, labels = small_model().double().eval(), torch.rand(6, 3, 8, 8).double(), torch.randint(4, (6,))
    ours, _ = input_gradient(model, log_odds_against, images, labels)
    (plain,) = torch.autograd.grad(F.cross_entropy(model(images.requires_grad_()), labels), images)
    assert torch.equal(ours.sign(), plain.sign())


def test_only_hugely_scaled_logits_are_tempered():
    logits, labels = torch.tensor([[0.0, 10, 4, 3]]), torch.tensor([1])
    assert torch.equal(tempered_log_odds(3 * logits, labels), log_odds_against(3 * logits, labels))
    assert tempered_log_odds(1000 * logits, labels).item() == pytest.approx(log_odds_against(logits, labels).item())


def test_margin_by_hand():
    assert margin(torch.tensor([[1.0, 4, 2], [1, 4, 2]]), torch.tensor([1, 0])).tolist() == [-2, 3]


def test_without_early_stops_the_attack_goes_on_raising_the_loss(student, test_set):
    images, labels = (part[:64] for part in whole(test_set))
    early, full = (attack(student, images, labels, "pgd10", 0.3, stop_early=flag) for flag in (True, False))
    assert F.cross_entropy(student(full), labels) > 1.5 * F.cross_entropy(student(early), labels)


@pytest.mark.parametrize(
    ("backbone", "shape"),
    [("convnet", (1, 32, 32)), ("dtn", (3, 31, 31)), ("lenet", (1, 28, 28)), ("resnet18", (3, 45, 45))],
)
@pytest.mark.parametrize("batch", [3, 17])
def test_folded_model_has_the_logits_and_gradients_of_the_original(backbone, shape, batch, monkeypatch):
    monkeypatch.setattr(layout, "pays", lambda _maps: True)
    model = Classifier(Architecture(backbone, shape[1], 16, ("a", "b", "c"), shape))
    images, labels = torch.rand(batch, *shape), torch.randint(3, (batch,))
    frozen = Frozen(model, torch.float32, images)
    model(images)  # moves the batch-norm statistics
    frozen.refresh()
    assert frozen.module is not model
    with evaluating(model):
        for ours, theirs in zip(
            *(input_gradient(each, margin, images, labels) for each in (frozen, model)), strict=True
        ):
            assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_a_folded_transformer_has_the_features_of_the_original(precision, tolerance):
    if precision == torch.bfloat16 and pick_precision(torch.device("cpu")) != precision:
        pytest.skip("this CPU has no bf16")
    backbone = Classifier(Architecture("vit_tiny_patch16_224", 48, 0, ("a", "b"), (3, 48, 48))).network.backbone.eval()
    images = torch.randn(5, 3, 48, 48)
    frozen = Frozen(backbone, precision, images[:2])
    assert frozen.module is not backbone
    with torch.no_grad():
        assert (frozen(images) - backbone(images)).norm() < tolerance * backbone(images).norm()


class Awkward(nn.Module):
    """Branches on its input, works in place, and uses `view`, which channels-last breaks."""

    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(144, 3)

    def forward(self, images):
        if images.max() > 0:
            images -= 0.5
        return self.linear(self.convolution(images).view(len(images), -1))


def test_models_that_cannot_be_traced_are_attacked_too():
    model, images = Awkward(), torch.rand(16, 3, 8, 8)
    labels = model(images.clone()).argmax(1)
    with torch.inference_mode():
        adversarial = attack(model, images, labels, "pgd10", 0.3)
    assert (adversarial - images).abs().max() <= 0.3 + 1e-6
    assert accuracy(model, adversarial.clone(), labels) == 0


def test_autoattack_leaves_the_global_generator_unseeded(short_ensemble):
    model, images = small_model().eval(), torch.rand(3, 3, 8, 8)
    draws = []
    for _ in range(2):
        attack(model, images, model(images).argmax(1), "autoattack", 0.01)
        draws.append(torch.rand(()))
    assert draws[0] != draws[1]


@pytest.mark.parametrize("change", [0.2, -0.06, float("nan")])
def test_verdict_refuses_images_outside_the_ball_or_the_range(change):
    images = torch.full((1, 3, 8, 8), 0.05)
    with pytest.raises(RuntimeError, match="ε-ball"):
        verdict(small_model().eval(), images, images + change, Threat(0.1))


def test_mistakes_are_named():
    model, images, labels = small_model(), torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
    for arguments, message in [
        ((images * 255, labels), r"\[0, 1\]"),
        ((images, labels[:1]), "one class index"),
        ((images, labels, "pgd"), "not an attack"),
        ((images, labels, "pgd20", 8), "8/255"),
    ]:
        with pytest.raises(UserError, match=message):
            attack(model, *arguments)


@pytest.mark.parametrize("backbone", ["convnet", "dtn", "resnet18"])
def test_the_fast_layout_trains_as_ordinary_layers_do(backbone, monkeypatch):
    monkeypatch.setattr(layout, "pays", lambda _maps: True)  # in float64, where rounding hides nothing
    model = Classifier(Architecture(backbone, 32, 0, ("a", "b", "c"), (3, 32, 32))).double()
    plain, images = copy.deepcopy(model), torch.rand(16, 3, 32, 32).double()
    with layout.fast_layout(model):
        assert any(type(layer) is layout.Conv2d for layer in model.modules())
        for each in (model, plain):
            torch.manual_seed(0)
            each.network.backbone(images).square().sum().backward()
    assert [*map(type, model.modules())] == [*map(type, plain.modules())]
    for ours, theirs in zip(model.network.backbone.parameters(), plain.network.backbone.parameters(), strict=True):
        assert torch.allclose(ours.grad, theirs.grad, atol=1e-6)
    assert all(torch.allclose(*pair) for pair in zip(model.buffers(), plain.buffers(), strict=True))


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 1), (4, 1), (5, 2), (7, 3)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_fast_layout_has_the_right_gradients_in_bf16_on_maps_of_every_size(kernel, padding, stride):
    layer = layout.Conv2d(16, 32, kernel, stride, padding, bias=False).to(memory_format=torch.channels_last)
    for side in range(2, 10):
        maps = torch.randn(16, 16, side, side, requires_grad=True)
        [torch.full((1 << power,), torch.nan) for power in range(10, 20)]  # shows a read of unwritten memory
        with torch.autocast("cpu", torch.bfloat16):
            ours = layer(maps)
        outputs = (ours.float(), nn.functional.conv2d(maps, layer.weight, None, stride, padding))
        gradients = (torch.autograd.grad(each.square().sum(), [maps, layer.weight]) for each in outputs)
        for rough, exact in zip(*gradients, strict=True):
            assert (rough - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_pooled_threat_allows_just_what_the_whole_one_does(norm):
    threat, images = Threat(0.2, norm), torch.full((4, 3, 8, 8), 0.5)
    pooled = threat.pooled(8, 4)
    offsets = pooled.eps * pooled.steepest(torch.randn(4, 3, 4, 4), images[..., :4, :4])
    assert threat.length(F.interpolate(offsets, 8)).flatten().tolist() == pytest.approx([0.2] * 4)
    assert (pooled.length(F.avg_pool2d(threat.random_offsets(images), 2)) <= pooled.eps).all()
