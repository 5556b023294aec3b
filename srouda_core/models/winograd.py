"""Convolutions by Winograd's minimal filtering (Lavin and Gray 2016), with a third to a sixth of the multiplications.

The inputs to a tile of 4×4 outputs are transformed, each of their positions meets one matrix of weights, and the
products are transformed back. The work goes a column of positions at a time, so that it stays in cache.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..hardware import cpu_has_avx512_without_bf16

TILE = 4
POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # at which the polynomials are evaluated, besides infinity
MOST_WORK = 0.55  # of the direct convolution's multiplications, the transforms included
FEWEST_TILES = 12  # with fewer, reading four times the weights costs more than it saves


class Geometry(NamedTuple):
    """Of a convolution over square maps."""

    side: int
    kernel: int
    stride: int
    padding: int

    @property
    def output_side(self) -> int:
        return (self.side + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def tiles(self) -> int:
        return -(-self.output_side // TILE)

    @property
    def positions(self) -> int:
        return self.kernel + self.stride * (TILE - 1)


class Rules(NamedTuple):
    """From a line of pixels to each position of each tile, and from a kernel's taps to each pair of positions."""

    inputs: Tensor
    outputs: Tensor
    weights: Tensor


def geometry_of(layer: nn.Conv2d, maps: Tensor) -> Geometry:
    return Geometry(maps.shape[2], layer.kernel_size[0], layer.stride[0], int(layer.padding[0]))


def pays(layer: nn.Conv2d, maps: Tensor) -> bool:
    """In fp32, on x86 without bf16: that is too coarse for it, and newer CPUs gain more by direct kernels."""
    square = all(len({*pair}) == 1 for pair in (maps.shape[2:], layer.kernel_size, layer.stride, layer.padding))
    plain = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    if not (square and plain and layer.kernel_size[0] in (3, 5) and maps.is_cpu and maps.dtype == torch.float32):
        return False
    shape, pairs = geometry_of(layer, maps), layer.in_channels * layer.out_channels
    spread, ends = (
        shape.positions * shape.tiles,
        [(shape.side, layer.in_channels), (shape.output_side, layer.out_channels)],
    )
    work = spread**2 * pairs + sum(spread * side * (side + spread) * channels for side, channels in ends)
    direct = (shape.kernel * shape.output_side) ** 2 * pairs
    worthwhile = len(maps) * shape.tiles**2 >= FEWEST_TILES and work < MOST_WORK * direct
    suited = torch.backends.cpu.get_cpu_capability() == "AVX2" or cpu_has_avx512_without_bf16()
    return worthwhile and suited and not torch.is_autocast_enabled("cpu")


def _evaluated(positions: int, coefficients: int) -> Tensor:
    """From a polynomial's coefficients to its values."""
    finite = torch.tensor(POINTS[: positions - 1], dtype=torch.float64)[:, None] ** torch.arange(coefficients)
    return torch.cat([finite, torch.eye(coefficients, dtype=torch.float64)[-1:]])


@cache
def rules(shape: Geometry, dtype: torch.dtype) -> Rules:
    """Toom and Cook's construction. A strided convolution is the sum of unstrided ones, one for each phase."""
    inputs = torch.zeros(shape.positions, shape.positions, dtype=torch.float64)
    outputs, weights = inputs.new_zeros(shape.positions, TILE), inputs.new_zeros(shape.positions, shape.kernel)
    for phase in range(shape.stride):
        own = slice(phase, None, shape.stride)
        positions, taps = weights[own, own].shape
        inputs[own, own] = _evaluated(positions, positions).inverse().T
        outputs[own], weights[own, own] = _evaluated(positions, TILE), _evaluated(positions, taps)

    def along(rule: Tensor, step: int, padding: int, side: int) -> Tensor:
        table = rule.new_zeros(shape.positions, shape.tiles, padding + side + step + rule.shape[1])
        for tile in range(shape.tiles):
            table[:, tile, step * tile : step * tile + rule.shape[1]] = rule
        return table[..., padding : padding + side].flatten(0, 1).to(dtype).contiguous()

    return Rules(
        along(inputs.round(decimals=12), TILE * shape.stride, shape.padding, shape.side),
        along(outputs, TILE, 0, shape.output_side),
        torch.einsum("ai,bj->baij", weights, weights).flatten(2).to(dtype),
    )


def _spread(maps: Tensor, rule: Tensor, positions: int) -> Iterator[Tensor]:
    """For each column of positions: position × tile × channel."""
    _, channels, side, _ = maps.shape
    lines = maps.permute(2, 3, 0, 1).contiguous().flatten(2)
    for column in rule.expand(side, -1, -1).bmm(lines).view(side, positions, -1).unbind(1):
        yield (rule @ column).view(positions, -1, channels)


def _gather(columns: Iterable[Tensor], rule: Tensor, positions: int, count: int, channels: int) -> Tensor:
    """The transpose of `_spread`."""
    side = rule.shape[1]
    lines = rule.new_empty(side, len(rule), count * channels)
    for column, into in zip(columns, lines.view(side, positions, -1).unbind(1), strict=True):
        torch.mm(rule.T, column.view(len(rule), -1), out=into)
    maps = rule.T.expand(side, -1, -1).bmm(lines).view(side, side, count, channels).permute(2, 3, 0, 1)
    return torch.empty_like(maps, memory_format=torch.channels_last).copy_(maps)


class Kernels:
    """A layer's weights, transformed."""

    def __init__(self, weight: Tensor, shape: Geometry) -> None:
        self.rules, self.size, self.positions = rules(shape, weight.dtype), weight.shape, shape.positions
        taps = weight.permute(2, 3, 0, 1).reshape(shape.kernel**2, -1)
        self.columns = [(rule @ taps).view(-1, *weight.shape[:2]) for rule in self.rules.weights]

    def convolved(self, maps: Tensor) -> Tensor:
        columns = zip(_spread(maps, self.rules.inputs, self.positions), self.columns, strict=True)
        products = (tiles.bmm(kernel.mT) for tiles, kernel in columns)
        return _gather(products, self.rules.outputs, self.positions, len(maps), self.size[0])

    def input_gradient(self, gradient: Tensor) -> Tensor:
        columns = zip(_spread(gradient, self.rules.outputs, self.positions), self.columns, strict=True)
        products = (tiles.bmm(kernel) for tiles, kernel in columns)
        return _gather(products, self.rules.inputs, self.positions, len(gradient), self.size[1])

    def weight_gradient(self, maps: Tensor, gradient: Tensor) -> Tensor:
        taps = maps.new_zeros(self.size[2:].numel(), self.size[:2].numel())
        outers = _spread(gradient, self.rules.outputs, self.positions)
        inners = _spread(maps, self.rules.inputs, self.positions)
        for rule, outer, inner in zip(self.rules.weights, outers, inners, strict=True):
            taps.addmm_(rule.T, outer.mT.bmm(inner).flatten(1))
        return taps.view(*self.size[2:], *self.size[:2]).permute(2, 3, 0, 1)


class Convolution(torch.autograd.Function):
    """`kernels` are those of `weight`, which is given only where its gradient is wanted."""

    @staticmethod
    def forward(context: Any, maps: Tensor, kernels: Kernels, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        context.kernels = kernels
        context.save_for_backward(None if weight is None else maps)
        outputs = kernels.convolved(maps)
        return outputs if bias is None else outputs.add_(bias[:, None, None])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None, Tensor | None]:
        *_, by_weight, by_bias = context.needs_input_grad
        return (
            context.kernels.input_gradient(gradient),
            None,
            context.kernels.weight_gradient(*context.saved_tensors, gradient) if by_weight else None,
            gradient.sum((0, 2, 3)) if by_bias else None,
        )
