"""FID, CLIP score and diversity of drawings, in the embeddings of a CLIP or SigLIP."""

from collections.abc import Sequence
from typing import Any

import torch
from more_itertools import sliced
from PIL import Image
from torch import Tensor, nn

from paredown.checkpoint.source import Source
from paredown.errors import ParedownError, require_packages
from paredown.hardware import Hardware
from paredown.tasks.retrieval import Retrieval

DEFAULT_JUDGE = "google/siglip-base-patch16-224"
_TOGETHER = 16


class Judge:
    """Creating one makes every check that needs no weights."""

    def __init__(self, name: str) -> None:
        require_packages("Scoring drawings", "torchmetrics")
        self.source = Source(name)
        if not isinstance(self.source.task, Retrieval):
            raise ParedownError(f"--feature-model {self.source.name} does not embed images and texts. Give a CLIP.")
        self.eye: Any = self.source.encoder(self.source.sample_length(None))

    @torch.no_grad()
    def embed(self, hardware: Hardware, images: Sequence[Image.Image], texts: Sequence[str] = ()) -> list[Tensor]:
        """Of the images, and of any texts."""
        eye, model, device = self.eye, hardware.place(self.source.model), hardware.device
        seen = [
            eye.task.see(model, eye.processed(some).to(device, hardware.dtype))[0] for some in sliced(images, _TOGETHER)
        ]
        read = [eye.task.read(model, *eye.tokens(some, device)) for some in sliced(texts, _TOGETHER)]
        return [torch.cat(parts).float().cpu() for parts in (seen, read) if parts]


def frechet_distance(drawn: Tensor, reference: Tensor) -> float:
    from torchmetrics.image.fid import FrechetInceptionDistance

    features: Any = nn.Identity()
    features.num_features = drawn.shape[1]
    metric = FrechetInceptionDistance(features, sync_on_compute=False)
    metric.update(reference, real=True)
    metric.update(drawn, real=False)
    return max(0.0, metric.compute().item())


def clip_score(images: Tensor, texts: Tensor) -> float:
    """100 times the cosine of each drawing and its prompt, and at least 0."""
    from torchmetrics.functional import cosine_similarity

    return 100 * cosine_similarity(images, texts, reduction="none").clamp(min=0).mean().item()


def diversity(images: Tensor) -> float:
    """The mean cosine distance between two drawings."""
    from torchmetrics.functional import pairwise_cosine_similarity

    return 1 - pairwise_cosine_similarity(images).sum().item() / (len(images) * (len(images) - 1))
