"""From measurements to choices: the kind of teacher, its resolution, the augmentation and the training margin."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..config.choices import Choices
from ..config.names import OWN_BACKBONES
from ..config.schema import Kind, Settings
from ..data.prepared import TrainingData
from ..data.table import matched
from ..errors import UserError
from ..hardware import pick_device, seeded
from ..models.checkpoint import ModelRecord
from ..progress import Progress
from ..training import group
from ..training.building import new_model
from .invariances import Embed, Invariances
from .probes import Probe, embedder, pretrained_probe, small_probe
from .sample import MOST_CLASSES, sample_of

type SettingsOf = Callable[[Kind | Choices], Settings]

SMALL_INPUT = 64
SURE_ACCURACY, SURE_AGREEMENT = 0.9, 0.85  # of a small probe that leaves nothing for a pretrained one to add
CLEAR_LEAD = 0.1  # of one probe's score over another's
FAINT, STRONG = 0.1, 0.3  # the contrasts between which images get from none to all of the training margin
SMALL_WITNESS, PRETRAINED_WITNESS = 0.85, 0.6  # accuracies from which a probe gives the alarm a second opinion
LEAST_EFFORT, NEW_CLASSES_EFFORT, LITTLE_LEFT = 0.1, 0.3, 0.35  # after an earlier model
STARTS = ("pretrained", "none")
WORDS = {"invert": "inverting", "light": "relighting", "texture": "recolouring with textures"}


class Survey(NamedTuple):
    choices: Choices
    second_opinion: Tensor | None = None  # the chosen probe's classes for the first target images


def survey(settings_of: SettingsOf, data: TrainingData, progress: Progress) -> Survey:
    settings = settings_of(data.kind)
    earlier = ModelRecord.read(data.start, mapped=True)[0] if data.start else None
    kind = _kind_of(earlier) if earlier else None
    if earlier and earlier.choices and _effort_after(earlier, data) < LITTLE_LEFT:
        found = Survey(earlier.choices.model_copy(deep=True))
    elif not settings.pretrain.measure:
        found = Survey(Choices(kind=kind or data.kind))
    else:
        with seeded(0, pick_device()), progress.task("measure", 1) as advance:
            found = group.of_first(_Surveyor(settings_of, data, kind).decide())
            advance(1)
    if earlier:
        choices, built = found.choices, earlier.architecture
        choices.effort = _effort_after(earlier, data)
        if earlier.setting("self_train.backbone") not in OWN_BACKBONES:
            choices.model = {"backbone": built.backbone, "resolution": built.resolution}
        choices.evidence = [line for line in choices.evidence if not line.startswith("Start:")]
        choices.evidence.append(f"Start: an earlier model, with {choices.effort:.0%} of the usual steps.")
    if found.choices.evidence:
        progress.note("\n".join(found.choices.evidence), logging.INFO)
    return found


def _kind_of(earlier: ModelRecord) -> Kind:
    if earlier.choices:
        return earlier.choices.kind
    small = earlier.architecture.input_shape[1] <= SMALL_INPUT
    return "digits" if earlier.architecture.backbone in OWN_BACKBONES else "thumbnails" if small else "photos"


def _effort_after(earlier: ModelRecord, data: TrainingData) -> float:
    """It follows what is new: images, classes or, after a model without a defence or unfit to teach, everything."""
    if earlier.setting("self_train.method", "uda") == "uda" or earlier.setting("self_train.backbone") in OWN_BACKBONES:
        return 1
    has_new_classes = len(matched(data.classes, earlier.architecture.classes, "--from")) < len(data.classes)
    return round(min(1, LEAST_EFFORT + data.new_share + NEW_CLASSES_EFFORT * has_new_classes), 2)


class _Surveyor:
    def __init__(self, settings_of: SettingsOf, data: TrainingData, kind: Kind | None) -> None:
        self.settings_of, self.data, self.sample, self.kind = (
            settings_of,
            replace(data, start=None),
            sample_of(data),
            kind,
        )
        self.large = data.input_shape[1] > SMALL_INPUT
        self.pretrained: Kind = "photos" if self.large else "thumbnails"

    def _named_kind(self) -> Kind | None:
        """The recipe that the user's own settings call for."""
        settings = self.settings_of("digits")
        teacher, student = settings.pretrain, settings.model
        # A file of weights is for the backbone that the images' size suggests, unless the user names a small one.
        usual = self.settings_of(self.pretrained)
        teachers_file = teacher.weights not in STARTS and usual.pretrain.backbone not in ("same", *OWN_BACKBONES)
        students_file = student.weights not in STARTS and self.large
        foreign = teacher.frozen or teacher.backbone not in ("same", *OWN_BACKBONES)
        return settings.data.kind or (self.pretrained if foreign or teachers_file or students_file else None)

    def _embedder(self, kind: Kind) -> Embed:
        settings = self.settings_of(kind)
        usual = settings.model_copy(update={"self_train": settings.self_train.model_copy(update={"backbone": None})})
        return embedder(new_model(usual, self.data, for_teacher=False), settings.precision)

    def decide(self) -> Survey:
        named = self.kind or self._named_kind()
        if named and named != "digits":
            embed = self._embedder(named)
            return self._with_pretrained(named, embed, pretrained_probe(self.sample, embed), "as the settings ask")
        choices, small = self._small(None)
        if named or (not self.large and small.accuracy >= SURE_ACCURACY and small.agreement >= SURE_AGREEMENT):
            return self._with_small(choices, small, "as the settings ask" if named else f"its probe has {small}")
        try:
            embed = self._embedder(self.pretrained)
        except UserError:
            if self.large:
                raise
            return self._with_small(choices, small, f"its probe has {small}, and no pretrained weights could be had")
        frozen = pretrained_probe(self.sample, embed)
        # Fine detail may be all that the small network lacks.
        if small.accuracy < SURE_ACCURACY and frozen.score < SURE_ACCURACY * SURE_AGREEMENT and self._finer():
            finer = self._small(self._finer())
            choices, small = finer if finer[1].score > small.score + CLEAR_LEAD / 2 else (choices, small)
        reason = f"the small probe has {small}; the pretrained one has {frozen}"
        # Where two sure probes disagree on large images, the one that has seen the world is the safer.
        needed = CLEAR_LEAD if self.large and small.agreement_with(frozen) < SURE_AGREEMENT else -CLEAR_LEAD / 4
        if small.score - frozen.score > needed:
            return self._with_small(choices, small, reason)
        return self._with_pretrained(self.pretrained, embed, frozen, reason)

    def _finer(self) -> int | None:
        side = self.data.input_shape[1]
        finer = side // -(-side // SMALL_INPUT)
        return finer if finer > self.settings_of("digits").model.resolution else None

    def _small(self, resolution: int | None) -> tuple[Choices, Probe]:
        choices = self._augmentation("digits", self.plain_invariances).model_copy(update={"resolution": resolution})
        return choices, small_probe(self.sample, self.data, self.settings_of(choices))

    @cached_property
    def plain_invariances(self) -> Invariances:
        return Invariances(self.sample)

    def _with_small(self, choices: Choices, probe: Probe, reason: str) -> Survey:
        side = self.settings_of(choices).model.resolution
        choices.evidence.insert(0, f"Teacher: a small network at {side} px, trained here ({reason}).")
        return Survey(choices, self._opinion(probe, SMALL_WITNESS))

    def _with_pretrained(self, kind: Kind, embed: Embed, probe: Probe, reason: str) -> Survey:
        choices = self._augmentation(kind, Invariances(self.sample, embed))
        choices.evidence.insert(0, f"Teacher: a pretrained backbone ({reason}).")
        return Survey(choices, self._opinion(probe, PRETRAINED_WITNESS))

    def _opinion(self, probe: Probe, least_accuracy: float) -> Tensor | None:
        """A probe that is weak, or has not seen every class, would disagree with a good teacher too."""
        return probe.answers if probe.accuracy >= least_accuracy and len(self.data.classes) <= MOST_CLASSES else None

    def _augmentation(self, kind: Kind, measured: Invariances) -> Choices:
        settings, small = self.settings_of(kind), kind == "digits"
        shares = measured.distortion_shares((settings.pretrain if small else settings.self_train).augment)
        cut = [f"{name} to {share:.0%}" for name, share in shares.items() if share < 1 and name != "stroke"]
        keeps = measured.mirror_keeps_class()
        flip = keeps and (not small or measured.source_is_symmetric())
        why = (
            "it changes the class"
            if not keeps
            else "it keeps the class"
            if flip
            else "the source has few mirror images"
        )
        evidence = [f"Mirroring: {'on' if flip else 'off'}, as {why}."]
        if cut:
            evidence.append(f"Distortions: cut {', '.join(cut)} of the usual, as more makes classes collide.")
        if small:
            for name, (share, keeps) in measured.appearances().items():
                shares[name] = float(keeps)
                verdict = "on" if keeps else "off, as the class depends on it"
                evidence.append(f"Appearance: {share:.0%} of the target calls for {WORDS[name]}, which is {verdict}.")
            contrast = measured.contrast()
            shares["eps_margin"] = round(min(1, max(0, (contrast - FAINT) / (STRONG - FAINT))), 2)
            if shares["eps_margin"] < 1:
                evidence.append(f"Training margin: {shares['eps_margin']:.0%} of the usual, for faint images.")
        return Choices(kind=kind, flip=flip, shares=shares, evidence=evidence)
