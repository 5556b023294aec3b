"""Which device and number format to compute with."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

# With more, malloc also hands the memory back after each pass, and the next one faults it in again.
ACTIVATION_BYTES_A_THREAD = 24 << 20


def pick_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def pick_precision(device: torch.device, setting: str = "auto") -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is slower than fp32."""
    if setting != "auto":
        return torch.bfloat16 if setting == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """True fp32: no autocast, and none of the TF32 that cuDNN uses by default."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def chunk_size(images: Tensor, activation_bytes: int = 0) -> int:
    """Images to pass through a model at once: on a CPU, as many as keep the activations in cache.

    `activation_bytes` is what one image takes inside the model, where that is known.
    """
    pixels = images.shape[2:].numel()
    if images.is_cuda:
        return min(4096, max(8, (1 << 23) // pixels))
    if activation_bytes:
        return min(128, max(1, ACTIVATION_BYTES_A_THREAD * max(2, torch.get_num_threads()) // activation_bytes))
    return min(128, max(4, 8 * 224 * 224 // pixels))


def channels_last(images: Tensor) -> Tensor:
    return images.to(memory_format=torch.channels_last) if images.dim() == 4 else images


def seed_device(seed: int, device: torch.device) -> None:
    """Like torch.manual_seed, and cheap enough to call at every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Random numbers from `seed` inside the block; the caller's stream goes on after it."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_device(seed, device)
        yield


@contextmanager
def tuned() -> Iterator[None]:
    """Process-wide settings for long work. Afterwards they are as they were, or as glibc would have made them."""
    trim_threshold, mmap_threshold = -1, -3
    mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: 0
    # By default glibc returns every large tensor to the kernel, and each step faults the pages in again.
    mallopt(mmap_threshold, 1 << 25)  # the most that every glibc accepts
    mallopt(trim_threshold, 1 << 29)
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
        mallopt(trim_threshold, 1 << 26)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
