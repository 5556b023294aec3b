"""Training steps as CUDA graphs. A small model's step is a thousand kernels that take longer to launch than to run."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.shards import Batch
from ..methods.base import Batches, Losses

type Inputs = dict[str, list[Tensor | None]]
type Update = Callable[[Batches], Losses]


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    names: list[str]
    losses: Tensor


def _batch(pixels: Tensor | None, indices: Tensor | None, labels: Tensor | None, domains: Tensor | None) -> Batch:
    assert pixels is not None and indices is not None
    return Batch(lambda: pixels, indices, labels, domains)


class Replayer:
    """Runs the first step of each course as it is, which sets up optimisers and libraries, and records the second."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.recordings: dict[Hashable, Recording | None] = {}

    def __call__(self, course: Hashable, update: Update, batches: Batches) -> Losses:
        if course not in self.recordings:
            self.recordings[course] = None
            return self._rehearse(update, batches)
        inputs = {key: [batch.read(), batch.indices, batch.labels, batch.domains] for key, batch in batches.items()}
        recording = self.recordings[course] = self.recordings[course] or self._record(update, inputs)
        for key, tensors in inputs.items():
            for recorded, new in zip(recording.inputs[key], tensors, strict=True):
                if recorded is not None and new is not None:
                    recorded.copy_(new)
        recording.graph.replay()
        return dict(zip(recording.names, recording.losses.clone(), strict=True))

    def _rehearse(self, update: Update, batches: Batches) -> Losses:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = update(batches)
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _record(self, update: Update, inputs: Inputs) -> Recording:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream):
            losses = update({key: _batch(*tensors) for key, tensors in inputs.items()})
            return Recording(graph, inputs, list(losses), torch.stack(list(losses.values())))
