"""Each loss against its definition, worked out with loops or by autograd."""

import math
from itertools import permutations, product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import settings_with, small_task
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.func import functional_call
from torch.nn import functional as F

from srouda_core.attacks.ascent import input_gradient
from srouda_core.data.augment import augment, mask_patches, weakened
from srouda_core.methods import losses, meta
from srouda_core.methods.base import Setup, method_class
from srouda_core.methods.generalisation.diva import gaussian_kl
from srouda_core.methods.neighbours import _within_class_whitening, target_labels
from srouda_core.methods.students.dial import DialTerms
from srouda_core.methods.students.rfa import gram_loss
from srouda_core.methods.table import STUDENTS, TEACHERS
from srouda_core.methods.teachers.mdd import Disparity
from srouda_core.methods.views import PixelViews
from srouda_core.models.classifier import Outputs
from srouda_core.training.building import new_model

approx = pytest.approx
END = torch.tensor(1.0)  # of training


def outputs(count, width=128, classes=10):
    return Outputs(torch.randn(count, width, requires_grad=True), torch.randn(count, classes))


def method_of(entry, *assignments):
    settings, data = (
        settings_with(
            "self_train.rehearse=0",
            "pretrain.batch=6",
            "self_train.batch=6",
            "precision=fp32",
            "pretrain.alignment=1",
            *assignments,
        ),
        small_task(),
    )
    model, teacher, robust = (new_model(settings, data, True).cpu() for _ in range(3))
    return method_class(entry)(Setup(settings, data, model, PixelViews(teacher, settings.pretrain), robust))


def test_gradient_reversal_reverses():
    features = torch.randn(5, requires_grad=True)
    reversed_features = losses.reverse_gradient(features, 0.3)
    (reversed_features * torch.arange(5)).sum().backward()
    assert torch.equal(reversed_features, features)
    assert features.grad == approx(-0.3 * torch.arange(5))


def test_mdd_and_its_gradient():
    disparity, source, target = Disparity(128, 10), outputs(3), outputs(4)
    on_source, on_target = (disparity.rival(side.features).softmax(1) for side in (source, target))
    expected = 4 * sum(-on_source[i, source.logits[i].argmax()].log() for i in range(3)) / 3
    expected += sum(-(1 - on_target[i, target.logits[i].argmax()]).log() for i in range(4)) / 4
    loss = disparity(source, target, torch.tensor(0.2))
    assert loss.item() == approx(expected.item(), rel=1e-5)
    ours, plain = (torch.autograd.grad(value, target.features)[0] for value in (loss, expected))
    assert ours == approx(-0.1 * (2 / (1 + math.exp(-1)) - 1) * plain, abs=1e-8)


def test_mdd_stays_finite_when_the_rival_is_certain():
    disparity, features = Disparity(4, 3), torch.randn(2, 4) * 1e4
    certain = Outputs(features, disparity.rival(features))
    assert disparity(certain, certain, END).isfinite()


def kernel_by_hand(rows, widths):
    scale = sum((a - b).square().sum() for a, b in product(rows, rows)) / len(rows) ** 2
    return lambda i, j: sum(math.exp(-(rows[i] - rows[j]).square().sum() / (2 * width * scale)) for width in widths)


@pytest.mark.parametrize("name", ["dan", "jan"])
def test_mean_discrepancies(name):
    source, target = outputs(3), outputs(4)
    on_features = kernel_by_hand([*source.features.detach(), *target.features.detach()], [1 / 8, 1 / 4, 1 / 2, 1, 2])
    rows = [*source.logits.softmax(1), *target.logits.softmax(1)]

    def on_predictions(i, j):
        return math.exp(-(rows[i] - rows[j]).square().sum() / (2 * 0.92**2))

    def mean(pairs):
        values = [on_features(*pair) * (on_predictions(*pair) if name == "jan" else 1) for pair in pairs]
        return sum(values) / len(values)

    expected = (
        mean(permutations(range(3), 2)) + mean(permutations(range(3, 7), 2)) - 2 * mean(product(range(3), range(3, 7)))
    )
    (loss,) = method_of(TEACHERS[name]).discrepancy(source, target, 100 * END * (name == "dan")).values()
    assert loss.item() == approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["dann", "cdan"])
def test_domain_discriminators(name):
    method, source, target = method_of(TEACHERS[name]), outputs(4), outputs(4)
    features, probabilities = (
        torch.cat([source.features, target.features]),
        torch.cat([source.logits, target.logits]).softmax(1),
    )
    inputs = (
        features
        if name == "dann"
        else torch.stack([torch.kron(p, f) for p, f in zip(probabilities, features, strict=True)])
    )
    expected = F.binary_cross_entropy(
        method.critic.discriminator(inputs).sigmoid()[:, 0], torch.tensor([1.0] * 4 + [0] * 4)
    )
    (loss,) = method.discrepancy(source, target, 100 * END).values()
    assert loss.item() == approx(expected.item(), rel=1e-5)
    ours, plain = (torch.autograd.grad(value, source.features)[0] for value in (loss, expected))
    assert ours == approx(-plain, abs=1e-6)


def test_divergences_agree_with_torch_distributions():
    a, b = torch.randn(2, 5, 6)
    assert losses.kl_divergence(a, b).item() == approx(
        kl_divergence(Categorical(logits=a), Categorical(logits=b)).mean().item()
    )
    mean, log_variance, prior = a[:, :3], a[:, 3:], b
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(prior[:, :3], (prior[:, 3:] / 2).exp()))
    assert gaussian_kl(mean, log_variance, prior) == approx(expected.sum(1), rel=1e-4)


def test_only_confident_labels_count():
    loss = losses.confident_cross_entropy(torch.zeros(2, 2), torch.tensor([[0.96, 0.04], [0.6, 0.4]]), 0.95)
    assert loss.tolist() == approx([math.log(2), 0])


def test_rfa_by_hand():
    # Gram matrices [[1, 0], [0, 4]] and [[1, 1], [1, 1]]; with unit rows, the identity and all 1/√2.
    ours, theirs = torch.tensor([[1.0, 0], [0, 2]]), torch.tensor([[1.0, 0], [1, 0]])
    one_stage = (2 * (1 - 0.5**0.5) ** 2 + 2 * 0.5) / 4
    assert gram_loss([ours, ours], [theirs, theirs]).item() == approx(2 * one_stage)


def test_dial_terms():
    natural, attacked, labels = outputs(4), outputs(4), torch.tensor([0, 1, 2, 3])
    robust = -attacked.logits.log_softmax(1).diagonal().mean().item()
    assert {k: v.item() for k, v in DialTerms(128, 0.1, 0)(natural, attacked, labels, END).items()} == {
        "adversarial": approx(0.1 * robust)
    }
    published = DialTerms(128, 6, 0.1)
    is_natural = published.critic.discriminator(torch.cat([natural.features, attacked.features])).sigmoid()
    expected = -0.1 * (is_natural[:4].log().mean() + (1 - is_natural[4:]).log().mean())
    assert published(natural, attacked, labels, END)["domain"].item() == approx(expected.item(), rel=1e-5)


def test_darts_attack_raises_the_error_and_lowers_the_discriminators_loss():
    method, images, source = method_of(STUDENTS["dart"]).eval(), torch.rand(6, 1, 32, 32), torch.rand(6, 1, 32, 32)
    method.attack.frozen.refresh()
    labels = method.student(images).argmax(1)
    ours, _ = input_gradient(method.attack.frozen, method.attack_loss, images, labels)
    features, logits = method.student.outputs(torch.cat([source, images.requires_grad_()]))
    domain = F.binary_cross_entropy_with_logits(
        method.critic.discriminator(features)[:, 0], (torch.arange(12) < 6).float()
    )
    (expected,) = torch.autograd.grad(F.cross_entropy(logits[6:], labels) - domain, images)
    assert (ours / 6 - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["source-at", "at-uda", "uda-at", "artuda", "dart", "tarot", "dial"])
def test_students_put_their_terms_on_the_right_images(name):
    """With a fixed perturbation and no augmentation, each cross-entropy can be worked out from outside."""
    method, taken = method_of(STUDENTS[name], "self_train.soft_labels=false").eval(), {}
    method.view, method.adversary.forward = lambda batch: batch.images, lambda images, *_: 1 - images
    data, cpu = small_task(), torch.device("cpu")
    source, target = data.source.batch(torch.arange(6), cpu), data.target.batch(torch.arange(6), cpu)
    step = SimpleNamespace(progress=END / 2, descend=lambda _name, terms: taken.update(terms))
    method.update({"source": source, "target": target}, step)

    student, pseudo_labels = method.student, method.views.classifier.eval()(target.images).argmax(1)
    clean, attacked = (F.cross_entropy(student(images), source.labels) for images in (source.images, 1 - source.images))
    self_training = F.cross_entropy(student(1 - target.images), pseudo_labels)
    drift = kl_divergence(
        Categorical(logits=student(target.images)), Categorical(logits=student(1 - target.images))
    ).mean()
    expected = {
        "source-at": {"adversarial": attacked},
        "at-uda": {"adversarial": attacked},
        "uda-at": {"adversarial": self_training},
        "artuda": {"source": clean, "adversarial": drift},
        "dart": {"source": clean, "adversarial": self_training},
        "tarot": {"source": 0.5 * clean, "adversarial": self_training},
        "dial": {"natural": clean, "adversarial": 6 * attacked},
    }[name]
    for term, value in expected.items():
        assert taken[term].item() == approx(value.item(), rel=1e-4, abs=2e-7)


def test_a_small_target_borrows_source_images_with_their_true_labels():
    borrowing = (STUDENTS["uda-at"], "self_train.borrow=0.5", "self_train.steps=1000")
    method = method_of(*borrowing, "self_train.soft_labels=false").eval()
    method.view, method.adversary.forward = lambda batch, _=None: batch.images, lambda images, *_: 1 - images
    assert {name: stream.batch for name, stream in method.streams.items()} == {"target": 4, "borrowed": 2}
    for no_need in ("self_train.usual_images=[48, 100]", "self_train.steps=100"):
        assert list(method_of(*borrowing, no_need).streams) == ["target"]
    batches = {
        name: images.batch(torch.arange(size), torch.device("cpu"))
        for name, (images, size, _) in method.streams.items()
    }
    target, borrowed = batches["target"], batches["borrowed"]
    labels = torch.cat([method.views.classifier.eval()(target.images).argmax(1), borrowed.labels])
    expected = F.cross_entropy(method.student(1 - torch.cat([target.images, borrowed.images])), labels)
    adversarial, terms = method.adversarial_losses(batches, None)
    assert torch.equal(adversarial, 1 - target.images) and terms["adversarial"].item() == approx(expected.item())


def test_exact_meta_gradient_is_second_order_autograd():
    student = (
        nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3)).double().eval()
    )
    adversarial, source, labels = torch.randn(6, 5).double(), torch.randn(7, 5).double(), torch.randint(3, (7,))
    soft, rate, before = torch.randn(6, 3).double().softmax(1).requires_grad_(), 0.3, meta.weights_of(student)
    gradients = torch.autograd.grad(
        F.cross_entropy(student(adversarial), soft), student.parameters(), create_graph=True
    )
    after = {name: weight - rate * g for (name, weight), g in zip(student.named_parameters(), gradients, strict=True)}
    (expected,) = torch.autograd.grad(F.cross_entropy(functional_call(student, after, source), labels), soft)

    student.train().load_state_dict(after, strict=False)
    ours = meta.label_gradient(student, before, adversarial, meta.source_loss(student, source, labels))
    assert rate / 6 * ours == approx(expected, abs=1e-5)
    assert expected.abs().max() > 1e-3


def test_meta_losses_move_the_teacher_the_right_way():
    logits = torch.tensor([[0.5, 0.0]], requires_grad=True)

    def first_class_rises(loss):
        return torch.autograd.grad(loss, logits)[0][0, 0] < 0

    assert first_class_rises(meta.exact_meta_loss(logits, torch.tensor([[-1.0, 1.0]])))
    assert first_class_rises(meta.scalar_meta_loss(logits, torch.tensor(0.1)))
    assert not first_class_rises(meta.scalar_meta_loss(logits, torch.tensor(-0.1)))


def test_target_labels_follow_shifted_unbalanced_clusters_and_give_none_to_an_absent_class():
    centres, known = torch.randn(4, 64), torch.arange(120) % 4
    labels = torch.tensor([0] * 150 + [1] * 15 + [2] * 35)
    source = centres[known] + 0.5 * torch.randn(120, 64)
    target = 0.5 * centres[labels] + 0.7 * torch.randn(3, 64)[labels] + torch.randn(200, 64)
    assert (torch.cdist(target, centres).argmin(1) != labels).sum() > 5
    assert torch.equal(target_labels(source, known, target, 4, 10).argmax(1), labels)


def test_whitening_gives_the_mahalanobis_distance_of_the_shrunk_scatter_within_classes():
    labels = torch.arange(300) % 3
    points = 5 * torch.randn(3, 6)[labels] + torch.randn(300, 6) @ torch.randn(6, 6)
    scatter = sum(points[labels == label].T.cov() for label in range(3))
    whitening = _within_class_whitening(points, F.one_hot(labels, 4).float())
    expected = (0.5 * scatter * 6 / scatter.trace() + 0.5 * torch.eye(6)).inverse()
    torch.testing.assert_close(whitening @ whitening.T, expected, atol=1e-4, rtol=0)


def test_target_labels_stay_finite_on_one_repeated_image():
    assert target_labels(torch.randn(8, 5), torch.arange(8) % 2, torch.ones(4, 5), 2, 10).isfinite().all()


def test_rma_blacks_out_a_quarter_of_whole_patches():
    masked = mask_patches(torch.ones(200, 3, 8, 8), 0.25, 2)
    assert F.avg_pool2d(masked.mean(1), 2).unique().tolist() == [0, 1]
    assert masked.mean().item() == approx(0.75, abs=0.02)


@given(st.sampled_from(["digits", "photos"]), st.sampled_from([1, 3]), st.integers(16, 40))
def test_augmentation_keeps_shape_and_range_and_is_nothing_at_zero(kind, channels, side):
    images, settings = torch.rand(3, channels, side, side), settings_with(kind=kind).pretrain.augment
    changed = augment(images, settings)
    assert changed.shape == images.shape and 0 <= changed.min() <= changed.max() <= 1
    assert augment(images, weakened(settings, 0).model_copy(update={"flip": False})) == approx(images, abs=1e-4)
