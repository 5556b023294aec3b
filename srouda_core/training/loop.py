"""The one training loop. It owns devices, precision, gradient averaging, logging and resuming."""

import math
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from ..errors import DivergedError
from ..hardware import pick_device, pick_precision, seed_device, seeded
from ..methods.base import Losses, Method
from ..models.classifier import computing_in
from ..progress import SILENT, Progress
from ..tensor_files import prefixed, read_tensors, under, write_tensors
from . import group
from .optimisers import ScheduledOptimiser
from .sampler import Sampler, derived_seed

CURVE_POINTS = 50
SAVE_SECONDS = 5
SAVE_COST = 0.02  # the most of the time that saving may take


class Loop:
    """Also the `Step` that a method's `update` is handed."""

    def __init__(
        self,
        name: str,
        method: Method,
        steps: int,
        seed: int,
        precision: str = "auto",
        state_file: Path | None = None,
        reporter: Progress = SILENT,
    ) -> None:
        self.name, self.steps, self.seed, self.state_file, self.reporter = name, steps, seed, state_file, reporter
        self.device = pick_device()
        self.precision = pick_precision(self.device, precision)
        self.method = method.to(self.device).train()
        self.optimisers = {
            key: ScheduledOptimiser(trainable, self.precision) for key, trainable in method.trainables().items()
        }
        self.samplers = {
            key: Sampler(len(stream.images), stream.batch, derived_seed(seed, name, key))
            for key, stream in method.streams.items()
        }
        self.index, self.progress = 0, torch.zeros((), device=self.device)
        self.history: dict[str, Any] = {"steps": steps, "seconds": 0.0, "losses": {}, "notes": []}
        self._pending: dict[str, list[Tensor]] = {}
        self._statistics = [buffer for key, buffer in method.named_buffers() if ".running_" in key]

    def descend(self, optimiser: str, losses: Losses) -> None:
        chosen = self.optimisers[optimiser]
        torch.stack(list(losses.values())).sum().backward()
        group.average_([parameter.grad for parameter in chosen.parameters if parameter.grad is not None])
        chosen.step(self.index, self.steps)
        for name, loss in losses.items():
            self._pending.setdefault(f"{optimiser} {name}", []).append(loss.detach())

    def average(self, value: Tensor) -> Tensor:
        group.average_([value])
        return value

    def note(self, text: str) -> None:
        self.history["notes"].append(text)
        self.reporter.note(text)

    def advance(self) -> None:
        """Takes one step."""
        seed_device(derived_seed(self.seed, self.name, self.index, group.rank()), self.device)
        batches = {
            key: stream.images.batch(self.samplers[key].indices(self.index), self.device)
            for key, stream in self.method.streams.items()
        }
        self.progress.fill_(self.index / self.steps)
        self.method.review(batches, self)
        self.method.update(batches, self)
        group.average_(self._statistics)
        self.index += 1

    def run(self, after_step: Callable[[int], None] = lambda _done: None) -> dict[str, Any]:
        """Trains to the last step, from the saved state if there is one, and returns the history."""
        self._restore()
        group.wait_for_all()  # no process may save before all have read
        started = monotonic() - self.history["seconds"]
        next_save = monotonic() + SAVE_SECONDS
        with (
            seeded(self.seed, self.device),
            computing_in(self.method, self.precision),
            self.reporter.task(self.name, self.steps, self.index) as advance,
        ):
            while self.index < self.steps:
                self.advance()
                if self.index % math.ceil(self.steps / CURVE_POINTS) == 0 or self.index == self.steps:
                    self._log()
                after_step(self.index)
                advance(1)
                now = monotonic()
                self.history["seconds"] = now - started
                if now > next_save:
                    self._save()
                    next_save = now + max(SAVE_SECONDS, (monotonic() - now) / SAVE_COST)
        self._check_weights()
        return self.history

    def _diverged(self, what: str) -> DivergedError:
        kept = (
            f" The last good state is kept in {self.state_file}."
            if self.state_file and self.state_file.exists()
            else ""
        )
        return DivergedError(f"{self.name} stopped at step {self.index}: {what} is not finite. Lower its `lr`.{kept}")

    def _log(self) -> None:
        for name, values in self._pending.items():
            mean = float(torch.stack(values).mean())
            if not math.isfinite(mean):
                raise self._diverged(f"the loss '{name}'")
            self.history["losses"].setdefault(name, []).append([self.index, mean])
        self._pending = {}

    def _check_weights(self) -> None:
        for name, tensor in self.method.state_dict().items():
            if not tensor.isfinite().all():
                raise self._diverged(f"the tensor {name}")

    def _save(self) -> None:
        if self.state_file is None or group.rank():
            return
        self._check_weights()
        tensors = prefixed("method.", self.method.state_dict())
        tensors |= prefixed("pending.", {name: torch.stack(values) for name, values in self._pending.items()})
        for name, optimiser in self.optimisers.items():
            tensors |= prefixed(f"optimiser.{name}.", optimiser.state())
        write_tensors(self.state_file, "training state", tensors, index=self.index, history=self.history)

    def _restore(self) -> None:
        if self.state_file is None or not self.state_file.exists():
            return
        tensors, record = read_tensors(self.state_file, "training state")
        self.method.load_state_dict(under("method.", tensors))
        for name, optimiser in self.optimisers.items():
            optimiser.restore(under(f"optimiser.{name}.", tensors))
        self._pending = {
            name: list(values.to(self.device, copy=True)) for name, values in under("pending.", tensors).items()
        }
        self.index, self.history = record["index"], record["history"]
        self.reporter.note(f"{self.name}: resuming from step {self.index} of {self.steps}.")
