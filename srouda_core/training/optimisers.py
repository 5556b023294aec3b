"""Optimisers, their schedules, and their state as plain tensors."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..methods.base import Trainable
from .muon import Muon, suits_muon

WARM_UP = 0.1
LEVELS = 12  # of the rate under layer-wise decay, over the backbone's tensors in their order
# TLlib's decay for MDD over its 20,000 steps, stretched to whatever length the schedule has.
INVERSE_DECAY = 0.0002 * 20_000


def rate_share(schedule: str, index: int, steps: int) -> float:
    if schedule == "one-cycle":
        progress = (index + 0.5) / steps
        return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
    return float((1 + INVERSE_DECAY * index / steps) ** -0.75) if schedule == "inverse" else 1


class ScheduledOptimiser:
    """`muon` moves the backbone's hidden matrices, and leaves the rest to AdamW."""

    def __init__(self, trainable: Trainable) -> None:
        settings = self.settings = trainable.settings
        named = [pair for module in trainable.modules for pair in module.named_parameters() if pair[1].requires_grad]
        backbone = [parameter for name, parameter in named if "backbone." in name]
        other = [parameter for name, parameter in named if "backbone." not in name]
        self.parameters = [*backbone, *other]

        shares = dict.fromkeys(other, 1.0)
        for place, parameter in enumerate(reversed(backbone)):
            shares[parameter] = settings.backbone_lr * (1 - settings.layer_decay) ** (LEVELS * place // len(backbone))

        def groups(parameters: list[Any]) -> list[dict[str, Any]]:
            alike = groupby(parameters, shares.get)
            return [{"params": list(members), "share": share, "lr": settings.lr} for share, members in alike]

        self.optimisers: list[torch.optim.Optimizer] = []
        if settings.optimiser == "muon" and (matrices := [*filter(suits_muon, backbone)]):
            self.optimisers.append(Muon(groups(matrices), settings.weight_decay))
            backbone = [parameter for parameter in backbone if not suits_muon(parameter)]
        options: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
        if settings.optimiser == "sgd":
            self.optimisers.append(torch.optim.SGD(groups(backbone + other), momentum=0.9, nesterov=True, **options))
        else:
            kind = torch.optim.Adam if settings.optimiser == "adam" else torch.optim.AdamW
            self.optimisers.append(kind(groups(backbone + other), **options))
        self._owners = {
            parameter: optimiser
            for optimiser in self.optimisers
            for each in optimiser.param_groups
            for parameter in each["params"]
        }

    def step(self, index: int, steps: int) -> None:
        if self.settings.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.settings.clip)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.settings.lr * group["share"] * rate_share(self.settings.schedule, index, steps)
            optimiser.step()
            optimiser.zero_grad()

    def state(self) -> dict[str, Tensor]:
        states = (self._owners[parameter].state.get(parameter, {}) for parameter in self.parameters)
        return {f"{number}.{key}": value for number, state in enumerate(states) for key, value in state.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, saved in tensors.items():
            number, key = name.split(".")
            parameter = self.parameters[int(number)]
            # Fused kernels walk memory in order, so the state needs its parameter's layout back.
            like = torch.empty_like(parameter) if key != "step" else torch.empty((), device=parameter.device)
            self._owners[parameter].state[parameter][key] = like.copy_(saved)
