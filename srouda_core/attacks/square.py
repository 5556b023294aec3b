"""Square (Andriushchenko et al. 2020) under L∞: a random search that repaints one square a query, and keeps a gain.

pyautoattack's sends one query an image at a time, which starves the model when few images are left. Most queries fail,
so this one sends several ahead. Those behind the first that succeeds are thrown away, and do not count.
"""

import torch
from torch import Tensor

from .ascent import Logits, margin
from .threat import Threat

STANDARD_QUERIES = 5000
FIRST_AREA = 0.8  # of the image
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the queries after which it halves
WHOLE_SCHEDULE = 10_000  # which any other budget than the standard one is stretched to
AHEAD = 0.6  # the successes to be expected among an image's queries at once
MEMORY = 0.9  # of the rate of success


def _sides(queries: int, height: int, width: int) -> Tensor:
    times = torch.arange(queries) * (1 if queries == STANDARD_QUERIES else WHOLE_SCHEDULE / queries)
    areas = FIRST_AREA * height * width / 2 ** torch.bucketize(times.long(), torch.tensor(HALVINGS))
    return areas.sqrt().round().clamp(1, min(height, width))


def _spans(sides: Tensor, length: int) -> Tensor:
    """For each side, the pixels that it covers at a random place on a line."""
    starts = (torch.rand_like(sides) * (length - sides + 1)).floor()
    places = torch.arange(length, device=sides.device) - starts[..., None]
    return (places >= 0) & (places < sides[..., None])


def _repainted(current: Tensor, low: Tensor, high: Tensor, sides: Tensor) -> Tensor:
    """For each image and each of its `sides`, a copy with one square at either end of the ball, channel by channel."""
    channels, height, width = current.shape[1:]
    inside = _spans(sides, height)[:, :, None, :, None] & _spans(sides, width)[:, :, None, None, :]
    upwards = torch.rand(*sides.shape, channels, 1, 1, device=current.device) < 0.5
    return torch.where(upwards, high[:, None], low[:, None]).where(inside, current[:, None])


def square(model: Logits, images: Tensor, labels: Tensor, threat: Threat, queries: int, batch: int) -> Tensor:
    """An image stops at the first point where `model` errs, and else comes back as it was."""
    (count, channels, height, width), device = images.shape, images.device
    low, high = threat.box(images)
    current = high.where(torch.rand(count, channels, 1, width, device=device) < 0.5, low)
    best, sides = margin(model(current), labels), _sides(queries, height, width).to(device)
    result, rows, spent, rate = images.clone(), torch.arange(count, device=device), torch.zeros_like(labels), 0.5
    while True:
        if (done := (best >= 0) | (spent >= queries)).any():
            result[rows[best >= 0]] = current[best >= 0]
            current, low, high, labels, best, rows, spent = (
                part[~done] for part in (current, low, high, labels, best, rows, spent)
            )
        if not len(rows):
            return result
        ahead = max(1, int(min(batch / len(rows), AHEAD / rate)))
        times = spent[:, None] + torch.arange(ahead, device=device)
        tried = _repainted(current, low, high, sides[times.clamp(max=queries - 1)])
        is_new = (tried != current[:, None]).flatten(2).any(2) & (times < queries)
        margins = best.new_full(times.shape, -torch.inf)
        if is_new.any():
            margins[is_new] = margin(model(tried[is_new]), labels[:, None].expand_as(times)[is_new])
        gained, first = (margins > best[:, None]).max(1)
        winners, used = gained.nonzero().flatten(), torch.where(gained, first + 1, ahead)
        current[winners], best[winners] = tried[winners, first[winners]], margins[winners, first[winners]]
        spent, rate = spent + used, MEMORY * rate + (1 - MEMORY) * max(len(winners) / int(used.sum()), 1 / batch)
