import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support import Wrapped, cli, metrics_of, settings_with, whole

from srouda_core.attacks.ensemble import BUDGETS, Budget
from srouda_core.attacks.threat import Threat
from srouda_core.data.shards import ImageSet
from srouda_core.evaluation.robustness import measure_robustness
from srouda_core.evaluation.statistics import paired_p_value, wilson
from srouda_core.evaluation.trial import seeded_sample
from srouda_core.progress import LOGGED


def measure(model, images, eps=0.1, *assignments):
    chosen = settings_with("evaluate.attacks=pgd10", "evaluate.limit=96", "evaluate.sample=16", *assignments).evaluate
    found = measure_robustness(model.eval(), images, torch.device("cpu"), chosen, Threat(eps), LOGGED)
    return found.metrics.model_dump()


@pytest.fixture(autouse=True)
def _short_square(monkeypatch):
    monkeypatch.setitem(BUDGETS, "square", Budget(queries=150))


def failed(metrics):
    return {name for name, check in metrics["checks"].items() if not check["passed"]}


@given(st.integers(1, 5000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_wilson_agrees_with_scipy(counts):
    assert wilson(*counts) == pytest.approx(list(binomtest(*counts).proportion_ci(method="wilson")), abs=1e-9)


@given(st.integers(0, 40), st.integers(1, 40))
def test_paired_test_is_the_exact_binomial_one(wins, losses):
    first, second = torch.tensor([1] * wins + [0] * losses + [1, 0]), torch.tensor([0] * wins + [1] * losses + [1, 0])
    assert paired_p_value(first, second) == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_honest_models_raise_no_alarm(student, test_set, trained):
    assert not failed(metrics_of(trained))
    assert not failed(measure(student, test_set))


def test_scaled_logits_are_caught_and_gain_nothing(student, test_set):
    def converged(model):
        torch.manual_seed(0)  # the same random starts for both
        return measure(model, test_set, 0.1, "evaluate.attacks=[pgd20, cw]", "evaluate.restarts=3", "evaluate.sample=8")

    scaled = converged(Wrapped(student, after=lambda logits: 1000 * logits))
    assert "gradients" in failed(scaled)
    assert round(96 * (scaled["worst_case"]["accuracy"] - converged(student)["worst_case"]["accuracy"])) <= 1


@pytest.mark.parametrize("quantise", [lambda x: (x * 16).round() / 16, lambda x: (x.detach() * 16).round() / 16])
def test_a_quantiser_is_caught(student, test_set, quantise):
    assert {"gradients", "gradient_free"} <= failed(measure(Wrapped(student, before=quantise), test_set, 0.2))


def test_a_constant_prediction_is_caught_with_and_without_labels(student, test_set):
    constant = Wrapped(student, after=lambda logits: 0 * logits + torch.arange(10))
    assert "class_coverage" in failed(measure(constant, test_set))
    assert "class_coverage" in failed(measure(constant, ImageSet.of(test_set.shards[0])))


def test_wrong_images_are_not_robust_and_the_worst_case_is_the_lowest(student, test_set):
    images, _ = whole(test_set)
    wrong = ImageSet.of(test_set.shards[0], student(images).topk(2).indices[:, 1])
    assert measure(student, wrong)["attacks"]["pgd10"]["accuracy"] == 0
    metrics = measure(student, test_set, 0.1, "evaluate.attacks=fgsm,pgd10,cw")
    accuracies = [attack["accuracy"] for attack in metrics["attacks"].values()]
    assert metrics["worst_case"]["accuracy"] <= min(accuracies) <= max(accuracies) < metrics["clean"]


def test_a_weak_attack_is_followed_by_a_stronger_one_on_all_images(student, test_set):
    weak, strong = (measure(student, test_set, 0.15, f"evaluate.attacks={name}") for name in ("pgd1", "pgd40"))
    assert "pgd40" in weak["escalated"] and "pgd40" not in strong["escalated"]
    assert weak["worst_case"]["accuracy"] <= strong["attacks"]["pgd40"]["accuracy"] + 0.03
    assert weak["attacks"]["pgd1"]["accuracy"] > weak["worst_case"]["accuracy"] + 0.2


def test_metrics_hold_the_models_real_accuracy(student, test_set, trained):
    images, labels = whole(test_set)
    metrics = metrics_of(trained)
    assert metrics["clean"] == pytest.approx((student(images).argmax(1) == labels).float().mean().item())
    assert metrics["n"] == len(labels)
    assert metrics["attacks"]["pgd20"]["accuracy"] > 0.7


def test_limit_takes_a_seeded_sample_and_says_what_it_left_out(trained, test_set, tmp_path):
    assert seeded_sample(test_set, 20, 0).tolist() == seeded_sample(test_set, 20, 0).tolist() != list(range(20))
    options = ["--attack", "fgsm", "--attack", "cw", "--eps", "4/255", "--limit", 20, "--out", "m.json"]
    output = cli("evaluate", "--model", trained / "model.safetensors", "--target", "optdigits", *options)
    metrics = json.loads((tmp_path / "m.json").read_text())
    assert (metrics["n"], list(metrics["attacks"]), metrics["eps"]) == (20, ["fgsm", "cw"], 4 / 255)
    assert f"leaves out {len(test_set) - 20}" in output and "margin loss" in output


def test_by_hand_gives_the_runs_figures(trained, tmp_path):
    cli(
        "evaluate",
        "--model",
        trained / "model.safetensors",
        "--target",
        "optdigits",
        "--set",
        "evaluate.sample=16",
        "--out",
        "metrics.json",
    )
    assert metrics_of(tmp_path).items() <= metrics_of(trained).items()
