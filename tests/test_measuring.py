"""Choices that follow from the data, on drawn tasks whose right answer is known."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import QUICK_SETTINGS, Notes, drawn_task, metrics_of, parse_overrides, settings_with, small_task

from srouda_core import UserError, adapt
from srouda_core.config.choices import Choices
from srouda_core.config.params import Params
from srouda_core.data.appearance import APPEARANCES, with_tones_of
from srouda_core.data.shards import ImageSet
from srouda_core.evaluation.alarm import warnings_of
from srouda_core.measuring import probes
from srouda_core.measuring import survey as survey_module
from srouda_core.measuring.invariances import Invariances
from srouda_core.measuring.probes import Probe
from srouda_core.measuring.sample import sample_of
from srouda_core.measuring.survey import survey
from srouda_core.methods.base import Setup
from srouda_core.methods.student import Student
from srouda_core.methods.students.uda_at import UDAAT
from srouda_core.methods.teachers.mdd import MDD
from srouda_core.methods.views import PixelViews
from srouda_core.models.checkpoint import read_checkpoint
from srouda_core.training.building import new_model
from srouda_core.training.sampler import Sampler
from srouda_core.training.signs import agreement_beyond_chance


def needle(pen, degrees, random, _in_target):
    centre, angle = random.uniform(15, 17, 2), np.radians(float(degrees) + random.uniform(-3, 3))
    pen.line([*centre, *(centre + 14 * np.array([np.cos(angle), np.sin(angle)]))], "black", 3)


def disc(pen, name, random, _in_target):
    centre, radius = random.uniform(14, 18, 2), float(name) if name.isdecimal() else random.uniform(6, 10)
    pen.ellipse([*(centre - radius), *(centre + radius)], "black" if name.isdecimal() else name)


def figure(pen, name, *rest):
    return (needle if name.isdecimal() else disc)(pen, name, *rest)


def with_target(data, change):
    return replace(data, target=ImageSet.of((change(data.target.shards[0] / 255) * 255).byte()))


def measured(data):
    return Invariances(sample_of(data))


@pytest.mark.parametrize(
    ("draw", "classes", "mirror", "cut"),
    [
        (needle, ["0", "180"], False, None),
        (needle, ["20", "40", "60"], True, "rotate"),
        (disc, ["7", "9", "11"], True, "zoom"),
    ],
)
def test_a_change_that_turns_one_class_into_another_is_cut(draw, classes, mirror, cut):
    found = measured(drawn_task(draw, classes))
    shares = found.distortion_shares(settings_with().pretrain.augment)
    assert found.mirror_keeps_class() == mirror and (
        shares[cut] < 1 if cut else shares["rotate"] == shares["zoom"] == 1
    )


@pytest.mark.parametrize(
    ("draw", "classes", "change", "expected"),
    [
        (needle, ["0", "90"], lambda images: images, {}),
        (needle, ["0", "90"], APPEARANCES["invert"], {"invert": True}),
        (needle, ["0", "90"], lambda images: 0.3 + 0.4 * images, {"light": True}),
        (needle, ["0", "90"], APPEARANCES["texture"], {"texture": True}),
        (disc, ["red", "green", "blue"], APPEARANCES["texture"], {"texture": False}),
        (
            figure,
            ["0", "45", "90", "135", "180", "225", "270", "red", "blue"],
            APPEARANCES["texture"],
            {"texture": False},
        ),
        (disc, ["#222", "#777", "#bbb"], lambda images: 0.3 + 0.4 * images, {"light": False}),
    ],
)
def test_appearance_changes_where_the_target_calls_for_it_and_the_class_allows(draw, classes, change, expected):
    found = {
        name: keeps
        for name, (_, keeps) in measured(with_target(drawn_task(draw, classes), change)).appearances().items()
    }
    assert found.items() >= expected.items() and bool(found) == bool(expected)


def test_inverting_keeps_hues():
    pixels = torch.tensor([[1.0, 1, 1], [0.2, 0.2, 0.2], [0.9, 0.3, 0.1]]).view(3, 3, 1, 1)
    assert APPEARANCES["invert"](pixels).flatten().tolist() == pytest.approx([0, 0, 0, 0.8, 0.8, 0.8, 0.9, 0.3, 0.1])


def probe(accuracy, agreement, shift=0):
    return Probe(accuracy, agreement, torch.arange(shift, 50 + shift) % 5)


@pytest.mark.parametrize(
    ("side", "small", "pretrained", "assignments", "kind"),
    [
        (32, probe(0.98, 0.9), None, [], "digits"),
        (32, probe(0.5, 0.2), probe(0.7, 0.4), [], "thumbnails"),
        (32, probe(0.96, 0.6), probe(0.98, 0.9), [], "thumbnails"),
        (32, probe(0.95, 0.75), probe(0.9, 0.3), [], "digits"),
        (32, probe(0.5, 0.2), UserError("no network"), [], "digits"),
        (96, probe(1, 1), probe(1, 0.98), [], "digits"),
        (96, probe(1, 1), probe(1, 0.98, shift=1), [], "photos"),
        (96, probe(0.4, 0.1), None, ["data.kind=digits"], "digits"),
        (32, probe(1, 1), probe(0.5, 0.5), ["pretrain.backbone=dinov2"], "thumbnails"),
    ],
)
def test_the_teacher_is_chosen_by_the_probes_or_the_user(monkeypatch, side, small, pretrained, assignments, kind):
    def embedder(*_):
        assert pretrained, "a pretrained model was not needed"
        if isinstance(pretrained, Exception):
            raise pretrained

    monkeypatch.setattr(survey_module._Surveyor, "_embedder", embedder)
    monkeypatch.setattr(survey_module, "small_probe", lambda *_: small)
    monkeypatch.setattr(survey_module, "pretrained_probe", lambda *_: pretrained)
    data = replace(small_task(), input_shape=(1, side, side))
    assert survey(Params.load(overrides=parse_overrides(assignments)).settings, data, Notes()).choices.kind == kind


def test_a_probe_of_frozen_features_tells_a_target_that_it_reads_from_one_that_it_does_not():
    data, embed = (
        drawn_task(disc, ["red", "green", "blue"]),
        lambda images: torch.nn.functional.normalize(images.flatten(1) - 1),
    )
    same, noise = (
        probes.pretrained_probe(sample_of(each), embed) for each in (data, with_target(data, torch.rand_like))
    )
    assert (
        same.score > 0.95 and torch.equal(same.answers, data.source.labels) and noise.agreement < same.agreement - 0.1
    )


def test_the_user_wins_over_a_choice_and_the_paper_preset_has_none():
    choices = Choices(kind="photos", flip=False, shares={"rotate": 0.5, "zoom": 0})
    chosen = Params.load(overrides=parse_overrides(["self_train.augment.zoom=0.1", "model.mirror=true"])).settings(
        choices
    )
    assert (chosen.self_train.augment.rotate, chosen.self_train.augment.zoom) == (6, 0.1)
    assert (
        chosen.model.mirror and not chosen.self_train.augment.flip and not Params.load().settings(choices).model.mirror
    )
    paper = Params.load(overrides={"preset": "paper"})
    assert survey(paper.settings, small_task(), Notes()) == (Choices(kind="digits"), None)
    pretrain, self_train = paper.settings("digits").pretrain, paper.settings("digits").self_train
    assert not any([pretrain.balance, pretrain.debias, self_train.rehearse, self_train.borrow])
    assert not any(getattr(section.augment, name) for section in (pretrain, self_train) for name in APPEARANCES)


def test_choices_are_shown_and_stored_and_owe_nothing_to_target_labels(folders, monkeypatch):
    monkeypatch.setattr(probes, "STEPS", 20)
    Path("flat").mkdir()
    for number, file in enumerate(sorted(folders[1].glob("*/*"), reverse=True)):
        ImageOps.invert(Image.open(file)).save(file)
        file.copy(f"flat/{number}.png")
    settings, notes = QUICK_SETTINGS | {"pretrain.measure": True, "data.kind": "digits"}, Notes()
    for target in ("target", "flat"):
        adapt("source", target, f"{target}-out", settings=settings, progress=notes)
    assert Path("target-out/model.safetensors").read_bytes() == Path("flat-out/model.safetensors").read_bytes()
    record = read_checkpoint(Path("flat-out/model.safetensors")).record
    assert record.settings["pretrain"]["augment"]["invert"] == 0.5
    assert metrics_of(Path("flat-out"))["choices"] == record.choices.model_dump()
    assert all(
        line in notes.text and line in Path("flat-out/report.html").read_text() for line in record.choices.evidence
    )


def test_weighted_sampling_draws_each_image_in_proportion():
    sampler = Sampler(4, 8, 0, torch.tensor([6.0, 1, 0, 1]))
    shares = torch.cat([sampler.indices(step) for step in range(200)]).bincount() / 1600
    assert shares.tolist() == pytest.approx([0.75, 0.125, 0, 0.125], abs=0.03)


def setup_of(data, *assignments):
    settings = settings_with(*assignments)
    model = new_model(settings, data, True).cpu()
    return Setup(settings, data, model, PixelViews(model, settings.pretrain))


def test_a_class_that_the_target_lacks_is_rehearsed_from_the_source(monkeypatch):
    monkeypatch.setattr(Student, "pseudo_labels", lambda _self, batch: torch.eye(10)[batch.indices % 8])
    data = small_task(100)
    borrowed = UDAAT(setup_of(data, "self_train.batch=100")).streams["borrowed"]
    per_class = borrowed.batch * data.source.labels.bincount(borrowed.weights) / borrowed.weights.sum()
    assert per_class.tolist() == pytest.approx([1.25] * 8 + [11.25] * 2, rel=0.05)
    assert UDAAT(setup_of(data)).offsets.tolist() == [0] * 8 + [-4] * 2


def test_an_image_takes_anothers_tones_in_its_own_order():
    images, examples = torch.rand(2, 1, 5, 5), torch.rand(3, 1, 5, 5) ** 3
    toned = with_tones_of(examples, images).flatten(1)
    assert torch.allclose(toned.sort().values, examples[:2].flatten(1).sort().values, atol=1e-6)
    assert torch.equal(toned.argsort(), images.flatten(1).argsort())


@pytest.mark.parametrize(
    ("sizes", "moves"),
    [
        ([10] * 8 + [13, 7], True),
        ([10] * 10, False),
        ([16, 14, 10, 9, 9, 8, 9, 9, 7, 9], False),
        ([11] * 9 + [7], False),
    ],
)
def test_classes_get_a_bias_only_on_a_target_that_is_balanced_but_for_a_cluster(sizes, moves):
    method, logits = MDD(setup_of(small_task())), 20 * torch.eye(10).repeat_interleave(torch.tensor(sizes), 0)
    for _ in range(600):
        method._own_labels(logits, SimpleNamespace(average=lambda value: value))
    assert method.biases[9] > 1 > -1 > method.biases[8] if moves else method.biases.abs().max() < 0.01


def test_kappa_agrees_with_scikit_learn():
    from sklearn.metrics import cohen_kappa_score

    first = torch.randint(4, (200,))
    second = torch.where(torch.rand(200) < 0.5, first, 0)
    assert agreement_beyond_chance(first, second) == pytest.approx(cohen_kappa_score(first, second))


def answers(predictions, right=1.0, sure=1.0):
    rows = torch.arange(len(predictions))
    outcomes = {"correct": rows < right * len(rows), "confidence": (rows < sure * len(rows)).float()}
    return SimpleNamespace(predictions=predictions, labels=predictions, labelled=False, rows=rows, **outcomes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"teacher_on_source": answers(torch.arange(200), 0.5)}, "only 50% of held-out source"),
        ({"teacher_on_source": answers(torch.arange(4), 0.5)}, None),
        ({"student": answers(torch.arange(200) % 4, sure=0.2)}, "declines 80%"),
        ({"second_opinion": 0.4}, "κ = 0.40"),
        ({"second_opinion": 0.4, "pretrained": True}, None),
        ({"teacher": answers(torch.arange(200) % 2)}, "trails its teacher"),
        (
            dict.fromkeys(("student", "teacher"), answers(torch.ones(200, dtype=int))),
            "100% of the held-out target images are called b",
        ),
    ],
)
def test_the_alarm_needs_no_labels(change, words):
    healthy = dict.fromkeys(("student", "teacher", "teacher_on_source"), answers(torch.arange(200) % 4))
    found = list(
        warnings_of(
            **healthy | {"second_opinion": 0.9, "pretrained": False} | change,
            model=SimpleNamespace(classes="abcd", threshold=0.5),
        )
    )
    assert [words in warning for warning in found] == [True] * bool(words)
