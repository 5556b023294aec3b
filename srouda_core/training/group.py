"""The processes of one torchrun job. With one process, everything here does nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as distributed
from torch import Tensor

from ..hardware import pick_device, pick_precision

# The others wait while the first process prepares or evaluates.
PATIENCE = timedelta(days=2)


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


@contextmanager
def joined() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    device = pick_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def wait_for_all() -> None:
    if size() > 1:
        distributed.barrier()


def average_(tensors: Sequence[Tensor]) -> None:
    """Replaces each tensor by its mean over the processes, in one exchange."""
    if size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.div_(size()).split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def of_first[Value](value: Value) -> Value:
    """The first process's value."""
    values = [value]
    if size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def hardware(precision: str) -> object:
    """What of the machine decides the weights that training gives."""
    return pick_device().type, pick_precision(pick_device(), precision), size()
