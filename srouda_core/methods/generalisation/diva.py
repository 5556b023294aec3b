"""The domain invariant variational autoencoder (Ilse et al. 2020), around a classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.shards import Batch
from ...hardware import channels_last
from ...models.backbones import start_as_xavier
from ...models.classifier import Architecture, Head, Network, Outputs
from ..base import Losses

LATENT = 64
DECODER_WIDTH = 32


def gaussian_kl(mean: Tensor, log_variance: Tensor, prior: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ prior) for each row; `prior` holds its means, then its log-variances."""
    prior_mean, prior_log_variance = prior.chunk(2, 1)
    log_ratio = log_variance - prior_log_variance
    return (log_ratio.exp() + (mean - prior_mean).square() / prior_log_variance.exp() - 1 - log_ratio).sum(1) / 2


class Latent(nn.Module):
    """Makes a head's bottleneck a Gaussian, with a prior for each value of the label that the head predicts."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        width = head.neck[0].in_features
        assert isinstance(width, int)
        self.log_variance = nn.Linear(width, LATENT)
        self.prior = nn.Embedding(head.linear.out_features, 2 * LATENT)
        start_as_xavier(*head.modules())
        nn.init.zeros_(self.log_variance.weight)
        nn.init.constant_(self.log_variance.bias, -6)  # so that early noise does not drown the mean
        nn.init.zeros_(self.prior.weight)

    def forward(self, head: Head, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean, the log-variance, a sample, and the logits of that sample."""
        mean, log_variance = head.neck[:-1](embeddings), self.log_variance(embeddings).clamp(-20, 5)
        sample = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return mean, log_variance, sample, head.linear(head.neck[-1](sample))


class DIVA(nn.Module):
    """The class encoder is the classifier itself, which is all that a checkpoint needs."""

    def __init__(self, network: Network, domain_encoder: Architecture, gamma_d: float) -> None:
        super().__init__()
        self.domain_network, self.gamma_d = Network(domain_encoder, "pretrained"), gamma_d
        self.class_latent, self.domain_latent = Latent(network.head), Latent(self.domain_network.head)
        channels, side, _ = domain_encoder.input_shape
        self.expand = nn.Sequential(
            nn.Linear(2 * LATENT, DECODER_WIDTH * (side // 4) ** 2),
            nn.ReLU(),
            nn.Unflatten(1, (DECODER_WIDTH, side // 4, side // 4)),
        )
        self.draw = nn.Sequential(
            nn.Conv2d(DECODER_WIDTH, DECODER_WIDTH, 3, padding=1),
            nn.BatchNorm2d(DECODER_WIDTH),
            nn.ReLU(),
            nn.Conv2d(DECODER_WIDTH, channels * 16, 3, padding=1),
            nn.PixelShuffle(4),
        )

    def forward(self, network: Network, images: Tensor, batch: Batch) -> tuple[Outputs, Losses]:
        """The class outputs of `images`, which begin with the batch's, and every loss but that on the class."""
        size, encoder = len(batch.images), self.domain_network
        mean, log_variance, sample, logits = self.class_latent(network.head, network.embed(images))
        domain_mean, domain_log_variance, domain_sample, domain_logits = self.domain_latent(
            encoder.head, encoder.embed(batch.images)
        )
        drawn = self.draw(channels_last(self.expand(torch.cat([sample[:size], domain_sample], 1))))
        assert batch.domains is not None
        losses = {
            "reconstruction": F.binary_cross_entropy_with_logits(drawn, batch.images, reduction="sum") / size,
            "class_kl": gaussian_kl(mean[:size], log_variance[:size], self.class_latent.prior(batch.labels)).mean(),
            "domain_kl": gaussian_kl(domain_mean, domain_log_variance, self.domain_latent.prior(batch.domains)).mean(),
            "domain_label": self.gamma_d * F.cross_entropy(domain_logits, batch.domains),
        }
        return Outputs(sample, logits), losses
