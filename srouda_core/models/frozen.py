"""A fast stand-in for a model in eval mode, for passes that need no weight gradients."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from ..hardware import autocast, full_precision
from . import layout
from .classifier import computing_in, evaluating
from .folded import Folded

DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Identity)
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the outputs' spread
ASTRAY = {torch.float32: 0.05, torch.bfloat16: 0.5}  # of the gradient's length; rounding flips some ReLUs


def _attention(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """On a CPU, two matrix products are faster than the fused kernel at the lengths that images have."""
    if not queries.is_cpu or any(isinstance(option, Tensor) or option for option in options.values()):
        return F.scaled_dot_product_attention(queries, keys, values, **options)
    weights: Tensor = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    return weights.softmax(-1) @ values


def _has_hooks(model: nn.Module) -> bool:
    """Folding would drop them."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind, None) for module in model.modules() for kind in kinds)


class _Tracer(fx.Tracer):
    def create_node(self, kind: str, target: Any, *arguments: Any, **options: Any) -> fx.Node:
        """Inside a custom autograd.Function gradients are off, and only its forward pass would be recorded."""
        if not torch.is_grad_enabled():
            raise fx.proxy.TraceError("the model decides its own gradient")
        return super().create_node(kind, target, *arguments, **options)


def _fold(model: nn.Module, precision: torch.dtype) -> fx.GraphModule:
    root = nn.Sequential(model)  # tracing writes constants to the root, so give it its own
    with torch.enable_grad():
        traced = fx.GraphModule(root, _Tracer().trace(root))
    graph = traced.graph

    def module_of(node: fx.Node) -> Any:
        return traced.get_submodule(str(node.target)) if node.op == "call_module" else None

    def bypass(node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)

    def absorb(node: fx.Node, *kinds: Any) -> Any:
        """Takes the node's only user out of the graph if it is of these kinds, and gives its module or function."""
        if len(node.users) != 1:
            return None
        (user,) = node.users
        module = module_of(user)
        kind = user.target if module is None else type(module)
        if kind not in kinds or not getattr(module, "track_running_stats", True):
            return None
        bypass(user)
        return module or user.target

    def is_foldable(module: Any) -> bool:
        return type(module) is nn.Linear or (type(module) is nn.Conv2d and layout.is_plain(module))

    for node in [node for node in graph.nodes if type(module_of(node)) in DROPOUTS]:
        bypass(node)
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        node.target = _attention if len(node.args) == 3 else node.target
    layers = [node for node in graph.nodes if is_foldable(module_of(node))]
    for number, node in enumerate(layers):
        layer = module_of(node)
        norm = absorb(node, nn.BatchNorm1d if type(layer) is nn.Linear else nn.BatchNorm2d)
        relu = absorb(node, nn.ReLU, F.relu, torch.relu, "relu") is not None
        node.target = f"folded{number}"
        # Logits keep fp32: in bf16, close classes would tie.
        traced.add_module(node.target, Folded(layer, norm, relu, torch.float32 if node is layers[-1] else precision))
    traced.recompile()
    return traced


def _logits_and_gradient(model: Callable[[Tensor], Tensor], probe: Tensor, gradient: bool) -> tuple[Tensor, Tensor]:
    """The gradient of a fixed mixture of the logits, by the input; zero unless it is wanted."""
    with torch.set_grad_enabled(gradient):
        leaf = probe.detach().requires_grad_(gradient)
        logits = model(leaf.clone())
        if not (gradient and logits.requires_grad):
            return logits, torch.zeros_like(probe)
        mixture = torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()
        return logits.detach(), torch.autograd.grad((logits * mixture).sum(), leaf, materialize_grads=True)[0]


class Frozen:
    """Gives `model`'s eval-mode logits, in fp32, and never changes it. Call it inside `evaluating(model)`.

    Where the model can be traced, batch norm is folded, dropout is gone and the weights are cast once.
    A stand-in that fails on the `probe` images, or disagrees with the model, gives way to a plainer one.
    `foreign` models may have a backward pass of their own, which tracing drops, so their gradient must agree too.
    """

    def __init__(self, model: nn.Module, precision: torch.dtype, probe: Tensor, foreign: bool = False) -> None:
        self.precision, self.activations = precision, 0
        with evaluating(model), computing_in(model, torch.float32), full_precision(probe.device):
            expected, slope = _logits_and_gradient(model, probe, foreign)
            for folds in (False,) if foreign and _has_hooks(model) else (True, False):
                try:
                    self.module: nn.Module = _fold(model, precision) if folds else model
                    logits, gradient = _logits_and_gradient(self._measured, probe, foreign)
                except Exception:  # tracing and channels-last fail on other people's models in many ways
                    continue
                error, astray = (logits - expected).square().mean().sqrt(), (gradient - slope).norm()
                if error <= TOLERANCE[precision] * expected.std() + 1e-5 and astray <= ASTRAY[precision] * slope.norm():
                    break
            else:
                self.module, self.precision = model, torch.float32

    def _layers(self) -> list[Folded]:
        return [layer for layer in self.module.children() if isinstance(layer, Folded)]

    def _measured(self, images: Tensor) -> Tensor:
        """The logits. Notes how many values the folded layers give for one image."""
        sizes: list[int] = []
        with ExitStack() as hooks:
            for layer in self._layers():
                hooks.enter_context(layer.register_forward_hook(lambda _layer, _in, out: sizes.append(out.numel())))
            logits = self(images)
        self.activations = sum(sizes) // len(images)
        return logits

    def refresh(self) -> None:
        """Takes up the model's present weights."""
        for layer in self._layers():
            layer.refresh()

    def __call__(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.precision):
            logits: Tensor = self.module(images)
        return logits if logits.dtype == torch.float64 else logits.float()
