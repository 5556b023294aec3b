"""Robust unsupervised domain adaptation. The public names load on first use, because torch is slow to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UserError

if TYPE_CHECKING:
    from .attacks.bounds import certify
    from .attacks.named import attack
    from .evaluation.any_model import evaluate
    from .evaluation.prediction import predict
    from .models.checkpoint import load_model
    from .run import adapt

__version__ = "0.5.6"
__all__ = ["UserError", "adapt", "attack", "certify", "evaluate", "load_model", "predict"]

_HOMES = {
    "adapt": "run",
    "attack": "attacks.named",
    "certify": "attacks.bounds",
    "evaluate": "evaluation.any_model",
    "load_model": "models.checkpoint",
    "predict": "evaluation.prediction",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
