"""How the student's loss on the source (Eq. 12) depends on the pseudo-labels that it has just learnt from."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from ..hardware import full_precision
from ..models.classifier import computing_in, evaluating

Weights = dict[str, Tensor]

PROBE_LENGTH = 0.01


def weights_of(student: nn.Module) -> Weights:
    return {name: parameter.detach().clone() for name, parameter in student.named_parameters()}


def source_loss(student: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with evaluating(student):
        return F.cross_entropy(student(images), labels)


def label_gradient(
    student: nn.Module, before: Weights, adversarial: Tensor, loss_after: Tensor, probe_length: float = PROBE_LENGTH
) -> Tensor:
    """d loss_after / d q[i, c] for soft labels q and an SGD step from `before`, without the factor η/B.

    That is ⟨g, ∇ log p_c(x′_i)⟩, with g the gradient of the loss after the step. Two passes along g give it
    for every image and class at once.
    """
    gradients = torch.autograd.grad(loss_after, list(student.parameters()), materialize_grads=True)
    with torch.no_grad(), evaluating(student), computing_in(student, torch.float32), full_precision(adversarial.device):
        delta = probe_length / nn.utils.get_total_norm(gradients).clamp(min=1e-12)

        def log_probabilities(sign: int) -> Tensor:
            moved = {
                name: weight + sign * delta * g for (name, weight), g in zip(before.items(), gradients, strict=True)
            }
            return F.log_softmax(functional_call(student, moved, adversarial), 1)

        return (log_probabilities(1) - log_probabilities(-1)) / (2 * delta)


def exact_meta_loss(teacher_logits: Tensor, gradient: Tensor) -> Tensor:
    """Its gradient moves the teacher's probabilities against `gradient`, scaled to unit variance."""
    centred = gradient - gradient.mean(1, keepdim=True)
    return (teacher_logits.softmax(1) * centred / centred.std().clamp(min=1e-12)).sum(1).mean()


def scalar_meta_loss(teacher_logits: Tensor, improvement: Tensor) -> Tensor:
    """Meta Pseudo Labels: the teacher holds to its labels as far as they lowered the student's source loss."""
    return improvement * F.cross_entropy(teacher_logits, teacher_logits.argmax(1))
