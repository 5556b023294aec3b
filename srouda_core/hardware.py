"""Which device and number format to compute with."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .errors import UserError

# With more, malloc also hands the memory back after each pass, and the next one faults it in again.
ACTIVATIONS_A_THREAD = 12 << 20
LARGEST_REUSED = 1 << 25  # bytes: the most that every glibc lets malloc keep; a larger block is faulted in anew
GPU_BYTES_A_PIXEL = 2400  # counted for an fp32 attack step on a ResNet-50
GPU_SHARE = 0.25


_asked: ContextVar[str | None] = ContextVar("device", default=None)


def pick_device(name: str | None = None) -> torch.device:
    """The named device, the one that `use_device` was given, or else the best."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or _asked.get() or "auto"
    kind, _, index = (next(filter(present.get, present)) if name == "auto" else name.lower()).partition(":")
    if not present.get(kind) or (index and (kind != "cuda" or index not in map(str, range(torch.cuda.device_count())))):
        raise UserError(
            f"--device: '{name}' is not here. Choose from: auto, {', '.join(filter(present.get, present))}."
        )
    return torch.device(kind, int(index or os.environ.get("LOCAL_RANK", "0"))) if kind == "cuda" else torch.device(kind)


@contextmanager
def use_device(name: str | None) -> Iterator[None]:
    pick_device(name)
    with _asked.set(name or _asked.get()):
        yield


@cache
def cpu_has_bf16() -> bool:
    """In the processor, and not turned off in oneDNN."""
    in_processor = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    return bool(in_processor) and any(word in limit for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))


def cpu_has_avx512_without_bf16() -> bool:
    """Xeons up to Ice Lake, whose matrix products are far faster than their convolutions."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not cpu_has_bf16()


def pick_precision(device: torch.device, setting: str = "auto") -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is slower than fp32."""
    if setting != "auto":
        return torch.bfloat16 if setting == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def gpu_memory(device: torch.device) -> int:
    """In bytes: all of it, since what is free now would make results depend on other programs."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return int(torch.cuda.get_device_properties(device).total_memory)


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """True fp32: no autocast, and neither the TF32 that cuDNN uses by default nor any that the caller has turned on."""
    backends: Any = torch.backends
    on_gpu = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    switches = on_gpu if device.type == "cuda" else (backends.mkldnn.conv, backends.mkldnn.matmul)
    coarse = [(switch, switch.fp32_precision) for switch in switches if switch.fp32_precision not in ("ieee", "none")]
    for switch, _ in coarse:
        switch.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, before in coarse:
            switch.fp32_precision = "none"  # which follows a setting further up, if that is where it came from
            if switch.fp32_precision != before:
                switch.fp32_precision = before


def quick_to_copy(images: Tensor, wanted: int) -> int:
    """As many of the wanted images as fit in a block that malloc reuses. Arithmetic on more is four times as slow."""
    fitting = max(1, (LARGEST_REUSED - 4096) // (images.shape[1:].numel() * torch.float32.itemsize))
    return min(wanted, fitting) if images.is_cpu else wanted


def chunk_size(images: Tensor, activations: int = 0) -> int:
    """Images to pass through a model at once: on a CPU, as many as keep the activations in cache.

    `activations` is the number of values that one image makes inside the model, where that is known.
    """
    pixels = images.shape[2:].numel()
    if not images.is_cpu:
        return min(4096, max(1, int(GPU_SHARE * gpu_memory(images.device)) // (GPU_BYTES_A_PIXEL * pixels)))
    if activations:
        cached = ACTIVATIONS_A_THREAD * max(2, torch.get_num_threads()) // activations
        return quick_to_copy(images, min(128, max(1, cached)))
    return min(128, max(4, 8 * 224 * 224 // pixels))


def channels_last(images: Tensor) -> Tensor:
    return images.to(memory_format=torch.channels_last) if images.dim() == 4 else images


def seed_device(seed: int, device: torch.device) -> None:
    """Like torch.manual_seed, and cheap enough to call at every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Random numbers from `seed` inside the block; the caller's stream goes on after it."""
    with (
        torch.random.fork_rng([]) if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    ):
        seed_device(seed, device)
        yield


def _glibc(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)


def release_memory() -> None:
    """Between pieces of work whose tensors differ in size, so that the next does not pile up on the last one's gaps."""
    gc.collect()  # traced models hold their weights in cycles
    _glibc("malloc_trim", 0)


@contextmanager
def tuned(device: str | None = None) -> Iterator[None]:
    """The device, and process-wide settings for long work. They end with the block, as far as glibc lets them."""
    trim_threshold, mmap_threshold = -1, -3
    # By default glibc returns every large tensor to the kernel, and each step faults the pages in again.
    _glibc("mallopt", mmap_threshold, LARGEST_REUSED)
    _glibc("mallopt", trim_threshold, 1 << 29)
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        with use_device(device):
            yield
    finally:
        torch.backends.cudnn.deterministic = before
        _glibc("mallopt", trim_threshold, 1 << 26)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    if device.type == "mps":
        return "Apple GPU"
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
