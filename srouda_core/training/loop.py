"""The one training loop. It owns devices, precision, gradient averaging, logging and resuming."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import torch
from torch import Tensor

from ..errors import DivergedError
from ..hardware import pick_device, pick_precision, seed_device, seeded
from ..methods.base import Losses, Method
from ..models.classifier import computing_in
from ..models.layout import fast_layout
from ..progress import LOGGED, Progress
from ..records import prefixed, under
from . import group
from .optimisers import ScheduledOptimiser
from .records import History, TrainingState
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
        reporter: Progress = LOGGED,
    ) -> None:
        self.name, self.steps, self.seed, self.state_file, self.reporter = name, steps, seed, state_file, reporter
        self.device = pick_device()
        self.precision = pick_precision(self.device, precision)
        self.method = method.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.optimisers = {key: ScheduledOptimiser(trainable) for key, trainable in method.trainables().items()}
        self.samplers = {
            key: Sampler(len(stream.images), stream.batch, derived_seed(seed, name, key), stream.weights)
            for key, stream in method.streams.items()
        }
        self.index, self.progress = 0, torch.zeros((), device=self.device)
        self.history = History(steps=steps)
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
        self.history.notes.append(text)
        self.reporter.note(text)

    @contextmanager
    def running(self) -> Iterator[None]:
        with computing_in(self.method, self.precision), fast_layout(self.method):
            yield

    def advance(self) -> None:
        """Takes one step, inside `running`."""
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

    def run(self, after_step: Callable[[int], None] = lambda _done: None) -> History:
        """Trains to the last step, from the saved state if there is one, and returns the history."""
        self._restore()
        group.wait_for_all()  # no process may save before all have read
        started = monotonic() - self.history.seconds
        next_save = monotonic() + SAVE_SECONDS
        with (
            seeded(self.seed, self.device),
            self.running(),
            self.reporter.task(self.name, self.steps, self.index) as advance,
        ):
            while self.index < self.steps:
                self.advance()
                if self.index % math.ceil(self.steps / CURVE_POINTS) == 0 or self.index == self.steps:
                    self._log()
                after_step(self.index)
                advance(1)
                now = monotonic()
                self.history.seconds = now - started
                if now > next_save:
                    self._save()
                    next_save = now + max(SAVE_SECONDS, (monotonic() - now) / SAVE_COST)
        self._check_weights()
        return self.history

    def _diverged(self, what: str) -> DivergedError:
        saved = self.state_file and self.state_file.exists()
        kept = f" The last good state is kept in {self.state_file}." if saved else ""
        return DivergedError(f"{self.name} stopped at step {self.index}: {what} is not finite. Lower its `lr`.{kept}")

    def _log(self) -> None:
        self.reporter.losses = {name: float(torch.stack(values).mean()) for name, values in self._pending.items()}
        for name, mean in self.reporter.losses.items():
            if not math.isfinite(mean):
                raise self._diverged(f"the loss '{name}'")
            self.history.losses.setdefault(name, []).append((self.index, mean))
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
        TrainingState(index=self.index, history=self.history).write(self.state_file, tensors)

    def _restore(self) -> None:
        if self.state_file is None or not self.state_file.exists():
            return
        state, tensors = TrainingState.read(self.state_file)
        self.method.load_state_dict(under("method.", tensors))
        for name, optimiser in self.optimisers.items():
            optimiser.restore(under(f"optimiser.{name}.", tensors))
        self._pending = {
            name: list(values.to(self.device, copy=True)) for name, values in under("pending.", tensors).items()
        }
        self.index, self.history = state.index, state.history
        self.reporter.note(f"{self.name}: resuming from step {self.index} of {self.steps}.")
