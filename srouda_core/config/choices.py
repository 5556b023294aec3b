"""What was measured on the user's data before training: a layer between the recipe and the user's settings."""

from copy import deepcopy
from typing import Any

from pydantic import BaseModel

from .schema import KINDS, Augment, Kind

ONLY_IF_MEASURED = ("invert", "light", "texture")
SCALED = (*(name for name in Augment.model_fields if name != "flip"), "eps_margin")

TEXTURED_RATE = 4  # of a small student, which is slow to fit a textured target
NARROW, WIDE = 0.05, 0.25  # budgets between which a certified student's margin and augmentation fade


def _scale(section: dict[str, Any], shares: dict[str, float]) -> None:
    section |= {name: section[name] * share for name, share in shares.items() if name in section}


class Choices(BaseModel):
    kind: Kind  # whose recipe applies
    resolution: int | None = None  # of a small network, where the recipe's loses too much
    flip: bool | None = None  # also decides whether a model that may averages over the mirror image
    shares: dict[str, float] = {}  # of the recipe's amount, for each augmentation and for `eps_margin`
    model: dict[str, Any] = {}  # the settings that an earlier model fixes
    effort: float = 1  # the share of the recipe's steps that is left to do after an earlier model
    evidence: list[str] = []  # in sentences

    def applied_to(self, recipe: dict[str, Any]) -> dict[str, Any]:
        """`recipe` has been checked against the schema."""
        recipe, shares = deepcopy(recipe), dict.fromkeys(ONLY_IF_MEASURED, 0.0) | self.shares
        for section in (recipe["pretrain"]["augment"], recipe["self_train"]["augment"], recipe["self_train"]):
            _scale(section, shares)
        if recipe["self_train"]["method"] == "certified":  # a wide box is hard enough to fit
            left = min(1, max(0, (WIDE - recipe["eps"]) / (WIDE - NARROW)))
            for section in (recipe["self_train"]["augment"], recipe["self_train"]):
                _scale(section, dict.fromkeys(SCALED, left))
        elif shares["texture"] and recipe["self_train"]["optimiser"] == "muon":
            recipe["self_train"]["lr"] *= TEXTURED_RATE
        if self.flip is not None:
            recipe["pretrain"]["augment"]["flip"] = recipe["self_train"]["augment"]["flip"] = self.flip
            recipe["model"]["mirror"] &= self.flip
        recipe["model"]["resolution"] = self.resolution or recipe["model"]["resolution"]
        recipe["model"] |= self.model
        if self.effort < 1:
            recipe["self_train"]["eps_warmup"] = 0.0
            for stage in ["self_train"] if recipe["pretrain"]["frozen"] else ["pretrain", "self_train"]:
                recipe[stage]["steps"] = round(recipe[stage]["steps"] * self.effort)
                recipe[stage]["lr"] *= self.effort**0.5  # or the first steps would undo what it knows
        return recipe


# Settings that are equal under each of these are equal under any choices.
EXTREMES = [
    Choices(kind=kind, flip=bool(share), resolution=16 * share, shares=dict.fromkeys(SCALED, share))
    for kind in KINDS
    for share in (0, 1)
]
