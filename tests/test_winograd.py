import pytest
import torch
from torch import nn
from torch.nn import functional as F

from srouda_core.models import winograd
from srouda_core.models.folded import Folded


@pytest.mark.parametrize("size", [(1, 1), (4, 4), (7, 7), (3, 14), (9, 5)])
def test_tiles_give_torchs_convolution_and_both_its_gradients(size):
    maps, weight = (
        torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in [(3, 5, *size), (7, 5, 3, 3)]
    )
    ours, theirs = winograd.Convolution.apply(maps, weight), F.conv2d(maps, weight, padding=1)
    mixture = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, [maps, weight], mixture) for each in (ours, theirs)))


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
