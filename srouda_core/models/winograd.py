"""3×3 convolutions by Winograd's F(4×4, 3×3) (Lavin and Gray 2016), which needs a quarter of the multiplications.

A tile of 6×6 inputs is transformed, each of its 36 positions meets one matrix of weights, and the products are
transformed back to 4×4 outputs. The work goes a column of positions at a time, so that it stays in cache.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

TILE, POSITIONS = 4, 6
INPUTS = [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]]
INPUTS += [[0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]
OUTPUTS = ((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1))
WEIGHTS = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # in 24ths
MOST_WORK = 0.55  # of the direct convolution's multiplications, the transforms included
FEWEST_TILES = 12  # with fewer, reading four times the weights costs more than it saves


def pays(layer: nn.Conv2d, maps: Tensor) -> bool:
    """In fp32 on AVX2 alone: bf16 is too coarse for it, and with wider vectors the direct kernels gain more."""
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    if geometry != ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") or not maps.is_cpu or maps.dtype != torch.float32:
        return False
    side, pairs = max(maps.shape[2:]), layer.in_channels * layer.out_channels
    tiles = -(-side // TILE)
    spread = POSITIONS * tiles
    work = spread**2 * pairs + spread * side * (side + spread) * (layer.in_channels + layer.out_channels)
    worthwhile = len(maps) * tiles**2 >= FEWEST_TILES and work < MOST_WORK * 9 * maps.shape[2:].numel() * pairs
    return worthwhile and torch.backends.cpu.get_cpu_capability() == "AVX2" and not torch.is_autocast_enabled("cpu")


@cache
def _along(side: int, of_inputs: bool, dtype: torch.dtype) -> Tensor:
    """From a line of pixels to each position of each tile. It holds the padding too."""
    tiles, rule = -(-side // TILE), torch.tensor(INPUTS if of_inputs else OUTPUTS, dtype=dtype)
    table = rule.new_zeros(POSITIONS, tiles, TILE * tiles + 2)
    for tile in range(tiles):
        table[:, tile, TILE * tile : TILE * tile + rule.shape[1]] = rule
    return table[..., int(of_inputs) :][..., :side].flatten(0, 1).contiguous()


def _weight_rules(dtype: torch.dtype) -> Tensor:
    rule = torch.tensor(WEIGHTS, dtype=dtype) / 24
    return torch.einsum("ai,bj->baij", rule, rule).flatten(2)


def _spread(maps: Tensor, of_inputs: bool) -> Iterator[Tensor]:
    """For each column of positions: position × tile × channel."""
    _, channels, height, width = maps.shape
    down, across = _along(height, of_inputs, maps.dtype), _along(width, of_inputs, maps.dtype)
    lines = maps.permute(2, 3, 0, 1).contiguous().flatten(2)
    for column in across.expand(height, -1, -1).bmm(lines).view(height, POSITIONS, -1).unbind(1):
        yield (down @ column).view(POSITIONS, -1, channels)


def _gather(columns: Iterable[Tensor], of_inputs: bool, like: Tensor, channels: int) -> Tensor:
    """The transpose of `_spread`."""
    count, _, height, width = like.shape
    down, across = _along(height, of_inputs, like.dtype), _along(width, of_inputs, like.dtype)
    lines = like.new_empty(height, len(across), count * channels)
    for column, into in zip(columns, lines.view(height, POSITIONS, -1).unbind(1), strict=True):
        torch.mm(down.T, column.view(len(down), -1), out=into)
    maps = across.T.expand(height, -1, -1).bmm(lines).view(height, width, count, channels).permute(2, 3, 0, 1)
    return torch.empty_like(maps, memory_format=torch.channels_last).copy_(maps)


def transformed(weight: Tensor) -> list[Tensor]:
    """For each column of positions: position × output channel × input channel."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return [(rule @ taps).view(POSITIONS, *weight.shape[:2]) for rule in _weight_rules(weight.dtype)]


def convolved(maps: Tensor, kernels: list[Tensor]) -> Tensor:
    products = (tiles.bmm(kernel.mT) for tiles, kernel in zip(_spread(maps, True), kernels, strict=True))
    return _gather(products, False, maps, kernels[0].shape[1])


def input_gradient(gradient: Tensor, kernels: list[Tensor]) -> Tensor:
    products = (tiles.bmm(kernel) for tiles, kernel in zip(_spread(gradient, False), kernels, strict=True))
    return _gather(products, True, gradient, kernels[0].shape[2])


class Convolution(torch.autograd.Function):
    """For training, with the gradient by the weights."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.kernels = transformed(weight)
        context.save_for_backward(maps)
        return convolved(maps, context.kernels)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (maps,), size = context.saved_tensors, context.kernels[0].shape[1:]
        taps = maps.new_zeros(9, size.numel())
        for rule, outer, inner in zip(
            _weight_rules(maps.dtype), _spread(gradient, False), _spread(maps, True), strict=True
        ):
            taps.addmm_(rule.T, outer.mT.bmm(inner).flatten(1))
        return input_gradient(gradient, context.kernels), taps.view(3, 3, *size).permute(2, 3, 0, 1)
