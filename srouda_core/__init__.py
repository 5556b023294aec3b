"""Robust unsupervised domain adaptation. The public names load on first use, because torch is slow to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attacks.named import attack
    from .models.checkpoint import load_model

__all__ = ["attack", "load_model"]

_HOMES = {"attack": ".attacks.named", "load_model": ".models.checkpoint"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
