import pytest
import torch
from torch import nn

from srouda_core.training.muon import BLOCK, Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_their_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonalised((left * torch.logspace(0, -2, 8) @ right)[None])[0] @ right.T
    assert evened == pytest.approx(torch.diag(evened.diagonal()), abs=1e-3)
    assert 0.6 < evened.diagonal().min() <= evened.diagonal().max() < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("rows", [16, 2 * BLOCK])
def test_kernels_move_as_torchs_muon_moves_their_blocks_of_rows(layout, rows):
    start = torch.randn(2, rows, 8, 3, 3)
    kernels = [nn.Parameter(kernel.clone(memory_format=layout)) for kernel in start]
    matrices = [nn.Parameter(block.clone()) for block in start.view(-1, min(rows, BLOCK), 72)]
    ours = Muon([{"params": kernels, "lr": 0.1}], 0.05)
    theirs = torch.optim.Muon(matrices, 0.1, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        gradients = torch.randn_like(start)
        for weights in (kernels, matrices):
            for weight, gradient in zip(weights, gradients.view(-1, *weights[0].shape), strict=True):
                weight.grad = torch.empty_like(weight).copy_(gradient)
        ours.step(), theirs.step()
    moved, expected = (torch.stack(each).reshape(start.shape) - start for each in (kernels, matrices))
    assert (moved - expected).norm() < 0.03 * expected.norm()  # torch's iterates in bf16


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_a_gradient_of_low_rank_gains_no_other_directions(rank):
    matrix = torch.randn(BLOCK, rank) @ torch.randn(rank, 4608)
    values = torch.linalg.svdvals(orthogonalised(matrix[None])[0])
    assert (values[:rank] > 0.6).all() and values.max() < 1.25 and values[rank] < 0.01
