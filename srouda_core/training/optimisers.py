"""Optimisers, their schedules, and their state as plain tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..methods.base import Trainable

WARM_UP = 0.1
# TLlib's decay for MDD over its 20,000 steps, stretched to whatever length the schedule has.
INVERSE_DECAY = 0.0002 * 20_000


def rate_share(schedule: str, index: int, steps: int) -> float:
    if schedule == "one-cycle":
        progress = (index + 0.5) / steps
        return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
    return float((1 + INVERSE_DECAY * index / steps) ** -0.75) if schedule == "inverse" else 1


class ScheduledOptimiser:
    def __init__(self, trainable: Trainable) -> None:
        settings = self.settings = trainable.settings
        named = [pair for module in trainable.modules for pair in module.named_parameters() if pair[1].requires_grad]
        slow = [parameter for name, parameter in named if "backbone." in name]
        other = [parameter for name, parameter in named if "backbone." not in name]
        self.parameters = [*slow, *other]
        groups: list[dict[str, Any]] = [{"params": slow, "share": settings.backbone_lr}, {"params": other, "share": 1}]
        options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
        on_gpu = self.parameters[0].is_cuda
        for group in groups if on_gpu else ():  # a replayed step reads its rate from the device
            group["lr"] = torch.zeros((), device=self.parameters[0].device)
        self.optimiser: torch.optim.Optimizer
        if settings.optimiser == "sgd":
            self.optimiser = torch.optim.SGD(groups, momentum=0.9, nesterov=True, **options)
        else:
            kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
            self.optimiser = kind(groups, capturable=on_gpu, **options)

    def set_rate(self, index: int, steps: int) -> None:
        for group in self.optimiser.param_groups:
            rate = self.settings.lr * group["share"] * rate_share(self.settings.schedule, index, steps)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def step(self) -> None:
        self.optimiser.step()
        self.optimiser.zero_grad()

    def state(self) -> dict[str, Tensor]:
        states = (self.optimiser.state.get(parameter, {}) for parameter in self.parameters)
        return {f"{number}.{key}": value for number, state in enumerate(states) for key, value in state.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, saved in tensors.items():
            number, key = name.split(".")
            parameter = self.parameters[int(number)]
            # Fused kernels walk memory in order, so the state needs its parameter's layout back.
            like = torch.empty_like(parameter) if key != "step" else torch.empty((), device=parameter.device)
            self.optimiser.state[parameter][key] = like.copy_(saved)
