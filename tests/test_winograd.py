import pytest
import torch
from torch import nn
from torch.nn import functional as F

from srouda_core.models import winograd
from srouda_core.models.folded import Folded


@pytest.mark.parametrize("side", [5, 7, 8, 16, 17])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 1, 0), (5, 1, 0), (5, 2, 2), (5, 3, 1)])
def test_tiles_give_torchs_convolution_and_its_gradients(side, kernel, stride, padding):
    maps, weight, bias = inputs = [
        torch.randn(shape, dtype=torch.double, requires_grad=True)
        for shape in [(3, 5, side, side), (7, 5, kernel, kernel), 7]
    ]
    kernels = winograd.Kernels(weight.detach(), winograd.Geometry(side, kernel, stride, padding))
    ours, theirs = winograd.Convolution.apply(maps, kernels, weight, bias), F.conv2d(*inputs, stride, padding)
    mixture = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, mixture) for each in (ours, theirs)))


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("size", [(28, 28), (9, 14), (31, 7)])
@pytest.mark.parametrize("geometry", [(1, 1, 0), (3, 1, 1), (5, 1, 0), (4, 2, 1), (5, 2, 2), (7, 2, 3), (2, 3, 0)])
def test_a_first_layers_gradient_is_autograds(channels, size, geometry):
    layer, images = nn.Conv2d(channels, 6, *geometry), torch.randn(2, channels, *size, requires_grad=True)
    ours, theirs = Folded(layer, None, False, torch.float32)(images), layer(images)
    mixture = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, images, mixture) for each in (ours, theirs)))


def test_a_folded_layer_follows_its_weights_in_tiles_too(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()).eval()
    folded, maps = Folded(model[0], model[1], True, torch.float32), torch.randn(8, 64, 8, 8, requires_grad=True)
    for _ in range(2):
        ours, theirs = folded(maps), model(maps)
        assert folded.tiled
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
        gradients = (torch.autograd.grad(each.square().sum(), maps) for each in (ours, theirs))
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
        nn.init.normal_(model[0].weight, std=0.02)
        folded.refresh()


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"padding": 1}, {"groups": 2}])
def test_a_pointwise_layer_as_a_matrix_product_is_torchs_convolution(monkeypatch, options):
    monkeypatch.setattr("srouda_core.models.folded.cpu_has_avx512_without_bf16", lambda: True)
    layer, maps = nn.Conv2d(8, 6, 1, **options), torch.randn(3, 8, 5, 7, requires_grad=True)
    ours, theirs = Folded(layer, None, True, torch.float32)(maps), layer(maps).relu()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), maps) for each in (ours, theirs)))
