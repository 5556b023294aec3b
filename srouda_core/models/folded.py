"""A layer with fixed weights, the batch norm and ReLU behind it folded in."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..hardware import channels_last, cpu_has_avx512_without_bf16
from . import winograd
from .layout import as_maps, as_volume, suits_batch_inner

# With this few input channels a convolution's own backward pass fills a fraction of each vector.
FEW_CHANNELS = 4
BLOCK_VALUES = 16


def _is_pointwise(layer: nn.Conv2d) -> bool:
    return (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((1, 1), (1, 1), (0, 0), 1)


class Folded(nn.Module):
    def __init__(self, layer: Any, norm: Any, relu: bool, precision: torch.dtype) -> None:
        super().__init__()
        self.originals, self.relu, self.precision = (layer, norm), relu, precision  # a tuple: not submodules
        self.refresh()

    @property
    def layer(self) -> Any:
        return self.originals[0]

    @torch.no_grad()
    def refresh(self) -> None:
        layer, norm = self.originals
        weight, bias = layer.weight, layer.bias
        if norm is not None:
            scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
            bias = ((0 if bias is None else bias) - norm.running_mean) * scale + (norm.bias if norm.affine else 0)
        self.weight = weight.detach().to(self.precision)
        self.bias = None if bias is None else bias.detach().to(self.precision)
        self.packed: dict[Any, Tensor] = {}
        self.tiled: dict[winograd.Geometry, winograd.Kernels] = {}

    def forward(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        with torch.autocast(inputs.device.type, enabled=False):
            inputs = inputs.to(self.precision)
            onednn = inputs.is_cpu and torch.backends.mkldnn.is_available()
            if isinstance(layer, nn.Linear):
                outputs = F.linear(inputs, self.weight, self.bias)
            elif inputs.is_cpu and _is_pointwise(layer) and cpu_has_avx512_without_bf16():
                outputs = F.linear(inputs.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias)
                return (outputs.relu_() if self.relu else outputs).permute(0, 3, 1, 2)
            elif winograd.pays(layer, inputs):
                if (shape := winograd.geometry_of(layer, inputs)) not in self.tiled:
                    self.tiled[shape] = winograd.Kernels(self.weight, shape)
                outputs = winograd.Convolution.apply(inputs, self.tiled[shape], None, self.bias)
            elif onednn and (layer.groups, layer.dilation) == (1, (1, 1)):
                return _PackedConvolution.apply(inputs, self)  # type: ignore[no-any-return]
            else:
                geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
                outputs = F.conv2d(channels_last(inputs), self.weight, self.bias, *geometry)
        return outputs.relu_() if self.relu else outputs


class _PackedConvolution(torch.autograd.Function):
    """oneDNN's convolution and its transpose, by the operators that torch.compile uses, with weights packed once."""

    @staticmethod
    def forward(context: Any, maps: Tensor, folded: Folded) -> Tensor:
        layer, inner = folded.layer, suits_batch_inner(folded.layer, maps)
        inputs = as_volume(maps) if inner else channels_last(maps)
        stride, padding, ones = [*layer.stride, *[1] * inner], [*layer.padding, *[0] * inner], [1] * (2 + inner)
        weight = folded.weight[..., None] if inner else folded.weight
        key = ("forward", inner, len(maps) > 2)  # the packing that suits a probe's batch may not suit a real one
        if key not in folded.packed:
            folded.packed[key] = torch.ops.mkldnn._reorder_convolution_weight(
                weight, padding, stride, ones, 1, inputs.shape
            )
        activation = "relu" if folded.relu else "none"
        outputs = torch.ops.mkldnn._convolution_pointwise(
            inputs, folded.packed[key], folded.bias, padding, stride, ones, 1, activation, [], ""
        )
        outputs = as_maps(outputs).detach() if inner else outputs
        spare = [
            (size + 2 * pad - kernel) % step
            for size, pad, kernel, step in zip(inputs.shape[2:], padding, weight.shape[2:], stride, strict=True)
        ]
        context.folded, context.inner, context.weight, context.size = folded, inner, weight, maps.shape[2:]
        context.geometry = (padding, spare, stride, ones, 1)
        context.save_for_backward(*[outputs] * folded.relu)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        folded, lay_out = context.folded, as_volume if context.inner else channels_last
        given, gradient = gradient, lay_out(gradient)
        if folded.relu:
            # In place only in a copy of our own: autograd may have handed the same gradient to another branch.
            into = {"grad_input": gradient} if gradient.data_ptr() != given.data_ptr() else {}
            gradient = torch.ops.aten.threshold_backward(gradient, lay_out(context.saved_tensors[0]), 0, **into)
        stride, kernel = folded.layer.stride, folded.layer.kernel_size
        square = stride[0] == stride[1] and kernel[0] == kernel[1]
        if square and not context.inner and folded.layer.in_channels <= FEW_CHANNELS:
            return _stem_gradient(folded, gradient, context.size), None
        key = ("backward", context.inner, len(gradient) > 2)
        if key not in folded.packed:
            pack = torch.ops.mkldnn._reorder_convolution_transpose_weight
            folded.packed[key] = pack(context.weight, *context.geometry, gradient.shape)
        spread = torch.ops.mkldnn._convolution_transpose_pointwise(
            gradient, folded.packed[key], None, *context.geometry, "none", [], ""
        )
        return as_maps(spread) if context.inner else spread, None


def _stem_gradient(folded: Folded, gradient: Tensor, size: tuple[int, int]) -> Tensor:
    """One convolution with a channel for each pixel of a small block of the image, which fills the vectors."""
    layer, (top, left) = folded.layer, folded.layer.padding
    stride = layer.stride[0]
    step = max(1, math.isqrt(BLOCK_VALUES // layer.in_channels) // stride)  # of the gradient, from block to block
    block = step * stride
    if "blocks" not in folded.packed:
        spare = -layer.kernel_size[0] % stride
        by_phase = F.pad(folded.weight, (0, spare, 0, spare)).unflatten(2, (-1, stride)).unflatten(4, (-1, stride))
        by_phase = by_phase.flip(2, 4).permute(1, 3, 5, 0, 2, 4)
        shifted = [F.pad(by_phase, (x, step - 1 - x, y, step - 1 - y)) for y in range(step) for x in range(step)]
        by_pixel = torch.stack(shifted).unflatten(0, (step, step)).permute(2, 0, 3, 1, 4, 5, 6, 7)
        folded.packed["blocks"] = channels_last(by_pixel.flatten(0, 4))
    blocks = folded.packed["blocks"]
    reach = blocks.shape[-1] - step
    if any((side + reach) % step for side in gradient.shape[2:]):  # or the last block would be left out
        gradient = F.pad(gradient, (0, step - 1, 0, step - 1))
    spread = F.pixel_shuffle(F.conv2d(gradient, blocks, stride=step, padding=reach), block)
    return F.pad(spread, (-left, size[1] + left - spread.shape[3], -top, size[0] + top - spread.shape[2]))
