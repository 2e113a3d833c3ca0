"""What the report shows of a run without data."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from paredown.classifiers.supply import Synthetic
from paredown.tasks.drawing import as_text
from paredown.tasks.pixels import to_image

_CLASSES, _EACH, _SIDE = 20, 8, 64  # rows, their images, and the pixels of each
_FILTERS = 64


@torch.no_grad()
def describe_supply(supply: Synthetic, count: int) -> dict[str, Any]:
    """`count` of its latest images are sorted into classes by the teacher."""
    teacher, images = supply.teacher, supply.latest(count)
    classes = torch.cat([teacher(supply.pixels.inputs(part / 255)).logits.argmax(1) for part in images.split(32)])
    rows = sorted(
        classes.bincount().argsort(descending=True, stable=True)[: min(_CLASSES, len(classes.unique()))].tolist()
    )
    names = teacher.model.config.id2label
    return {
        "coverage": round(supply.coverage, 3),
        "corrections": supply.memory.get("corrections", 0),
        "balance": [round(share, 5) for share in (supply.balance / supply.balance.sum().clamp(min=1)).tolist()],
        "samples": [{"class": names[row], "image": _strip(images[classes == row][:_EACH], _SIDE)} for row in rows],
    }


def first_filters(model: nn.Module) -> list[str]:
    """Those of its first convolution, in rows of 16, each stretched to the full range."""
    layer = next((m for m in model.modules() if isinstance(m, nn.Conv2d) and m.weight.shape[1] in (1, 3)), None)
    if layer is None:
        return []
    filters = layer.weight.detach().float()[:_FILTERS]
    filters = 0.5 + filters / (2 * filters.abs().amax((1, 2, 3), keepdim=True) + 1e-12)
    return [_strip(row, _SIDE // 2) for row in (255 * filters).byte().split(16)]


def _strip(images: Tensor, side: int) -> str:
    strip = Image.new("RGB", ((side + 2) * len(images) - 2, side), "white")
    for number, image in enumerate(map(to_image, images)):
        how = Image.Resampling.NEAREST if image.height <= side else Image.Resampling.LANCZOS
        strip.paste(image.resize((side, side), how), ((side + 2) * number, 0))
    return as_text(strip, 85)
