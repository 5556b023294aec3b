"""Labels for image files, streamed."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ..data.images import decode, read_each
from ..hardware import chunk_size, full_precision, pick_device
from ..models.classifier import Classifier
from ..models.frozen import Frozen


def predict(model: Classifier, paths: Sequence[Path]) -> Iterator[tuple[Path, tuple[str, float] | Exception]]:
    """For each file its class and the confidence in it, in fp32, or the reason why it cannot be read."""
    device = pick_device()
    probe = torch.linspace(0, 1, 2, device=device).view(2, 1, 1, 1).expand(2, *model.input_shape)
    frozen = Frozen(model.to(device), torch.float32, probe)
    decoded = read_each(lambda path: decode(path, model.input_shape), paths)
    while group := list(islice(decoded, 2 * chunk_size(probe))):
        yield from ((path, error) for path, error in group if isinstance(error, Exception))
        if good := [(path, pixels) for path, pixels in group if not isinstance(pixels, Exception)]:
            images = torch.from_numpy(np.stack([pixels for _, pixels in good])).to(device) / 255
            with torch.no_grad(), full_precision(device):
                confidences, labels = frozen(images).softmax(1).max(1)
            for (path, _), label, confidence in zip(good, labels.tolist(), confidences.tolist(), strict=True):
                yield path, (model.classes[label], confidence)
