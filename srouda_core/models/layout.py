"""A memory layout that makes convolutions over small feature maps faster on a CPU.

oneDNN's kernels run along a row of the image, and a row of four pixels starves them. With the batch as the
innermost of three spatial axes they run along the batch, and skip the padding too. Outside a layer, tensors
keep their N×C×H×W shape; only their strides differ.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..hardware import cpu_has_bf16
from . import winograd
from .classifier import Network

WIDEST_MAP = 8
SMALLEST_BATCH = 16


def pays(maps: Tensor) -> bool:
    """In native bf16 alone. On a CPU without, the layout costs up to twice the time."""
    return maps.is_cpu and cpu_has_bf16() and (maps.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu"))


def suits_batch_inner(layer: nn.Conv2d, maps: Tensor) -> bool:
    small = maps.shape[3] <= WIDEST_MAP * layer.stride[1] and len(maps) >= SMALLEST_BATCH
    return small and layer.groups == 1 and pays(maps)


def is_batch_inner(maps: Tensor) -> bool:
    return len(maps) > 1 and maps.permute(2, 3, 0, 1).is_contiguous()


def as_volume(maps: Tensor) -> Tensor:
    """N×C×H×W as one channels-last volume, 1×C×H×W×N."""
    return maps.permute(2, 3, 0, 1).contiguous()[None].permute(0, 4, 1, 2, 3)


def as_maps(volume: Tensor) -> Tensor:
    return volume.squeeze(0).permute(3, 0, 1, 2)


def is_plain(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


class Conv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        trains = self.training and isinstance(maps, Tensor) and is_plain(self)
        if trains and winograd.pays(self, maps):
            kernels = winograd.Kernels(self.weight.detach(), winograd.geometry_of(self, maps))
            return winograd.Convolution.apply(maps, kernels, self.weight, self.bias)  # type: ignore[no-any-return]
        if not (trains and suits_batch_inner(self, maps)):
            return super().forward(maps)
        if maps.shape[2] < self.kernel_size[0]:  # here oneDNN's bf16 weight gradient reads memory that it never wrote
            return super().forward(maps.contiguous(memory_format=torch.channels_last))
        if maps.requires_grad and not is_batch_inner(maps):  # the layers before need their own layout back
            maps = maps.view_as(maps)
            maps.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        stride, padding, dilation = (*self.stride, 1), (*map(int, self.padding), 0), (*self.dilation, 1)
        return as_maps(F.conv3d(as_volume(maps), self.weight[..., None], self.bias, stride, padding, dilation))


class _BackToMaps(torch.autograd.Function):
    """A permutation that autograd does not take for a view: it would copy around each in-place ReLU of one."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        return rows.permute(3, 1, 0, 2).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.permute(2, 1, 3, 0)


class BatchNorm2d(nn.BatchNorm2d):
    """Keeps the layout. The statistics are the same, whichever of the other axes is called the batch."""

    def forward(self, maps: Tensor) -> Tensor:
        if not (self.training and isinstance(maps, Tensor) and is_batch_inner(maps)):
            return super().forward(maps)
        return _BackToMaps.apply(super().forward(maps.permute(2, 1, 3, 0)))  # type: ignore[no-any-return]


@contextmanager
def fast_layout(model: nn.Module) -> Iterator[None]:
    """For training. Other backbones than these may assume the usual strides. The stock layers return afterwards."""
    backbones = [module.backbone for module in model.modules() if isinstance(module, Network)]
    suited = [backbone for backbone in backbones if type(backbone).__name__ in ("Sequential", "ResNet")]
    fast: dict[type, type] = {nn.Conv2d: Conv2d, nn.BatchNorm2d: BatchNorm2d}
    stock = {layer: type(layer) for backbone in suited for layer in backbone.modules() if type(layer) in fast}
    for layer, kind in stock.items():
        layer.__class__ = fast[kind]
    try:
        yield
    finally:
        for layer, kind in stock.items():
            layer.__class__ = kind
