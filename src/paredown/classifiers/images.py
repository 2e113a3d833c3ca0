"""Images that need no model: random shapes, random views, and a pool that replays them. Values run from 0 to 1."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

_VIEWS = 8  # in one batch
_SHIFT = 8  # a view moves by up to one part in so many
_AT_ONCE = {True: 2**20, False: 2**27}  # pairs of a pixel and a shape, by whether it is a CPU


def random_shapes(count: int, shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Textured blots of all sizes that cover each other. Such "dead leaves" have the edges and spectrum of photos."""
    channels, height, width = shape
    blots, size = min(96, 3 * max(height, width) // 4), (height, width)
    if count > (most := max(1, _AT_ONCE[device.type == "cpu"] // (blots * height * width))):
        return torch.cat([random_shapes(len(part), shape, device) for part in torch.arange(count).split(most)])

    def normal(*sizes: int) -> Tensor:
        return torch.randn(count, *sizes, device=device)

    def uniform(*sizes: int) -> Tensor:
        return torch.rand(count, *sizes, device=device)

    places = torch.cartesian_prod(*(torch.linspace(0, 1, side, device=device) for side in size)).T
    places = places + interpolate(normal(2, 6, 6), size, mode="bicubic").flatten(2) * uniform(1, 1) / 20
    order = torch.arange(blots, device=device, dtype=torch.int16)  # later blots are smaller, and lie on top
    axes = 2 * normal(blots, 2, 2) * ((order + 1).sqrt() * (normal(blots) / 2).exp())[..., None, None]
    offsets = torch.baddbmm(-(axes @ uniform(blots, 2, 1)).flatten(1, 2), axes.flatten(1, 2), places)
    top = ((offsets.square_().view(count, blots, 2, -1).sum(2) < 1) * order[:, None]).amax(1).long()
    colours = normal(1, blots) + 0.4 * normal(channels, blots) + 0.3 * normal(channels, 1)
    images = colours.gather(2, top[:, None].expand(-1, channels, -1)).view(count, *shape)
    for side in (2**octave for octave in range(2, math.ceil(math.log2(max(size))) + 1)):
        roughness = (0.8 * uniform(blots).square() * uniform(1)).gather(1, top).view(count, 1, *size)
        images += roughness * interpolate(
            normal(1, side, side) + normal(channels, side, side) / 4, size, mode="bilinear"
        )
    return images.lerp(avg_pool2d(images, 3, 1, 1, count_include_pad=False), uniform(1, 1, 1)).sigmoid()


def random_views(images: Tensor, mirror: bool = True) -> Tensor:
    height, width = images.shape[2:]
    down, across = height // _SHIFT, width // _SHIFT
    views = []
    for part, chances in zip(
        pad(images, (across, across, down, down), mode="reflect").chunk(_VIEWS),
        torch.rand(_VIEWS, 3).tolist(),
        strict=False,
    ):
        view = part.narrow(2, int(chances[0] * (2 * down + 1)), height).narrow(
            3, int(chances[1] * (2 * across + 1)), width
        )
        views.append(view.flip(3) if mirror and chances[2] < 0.5 else view)
    return torch.cat(views)


class Pool(nn.Module):
    """The latest images, as bytes, with their labels."""

    images: Tensor
    labels: Tensor
    added: Tensor

    def __init__(self, capacity: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(capacity, *shape, dtype=torch.uint8))
        self.register_buffer("labels", torch.full([capacity], -1))
        self.register_buffer("added", torch.tensor(0))

    def __len__(self) -> int:
        return min(int(self.added), len(self.images))

    def add(self, images: Tensor, labels: Tensor | None = None) -> None:
        places = (self.added + torch.arange(len(images), device=self.added.device)) % len(self.images)
        self.images[places] = images if images.dtype == torch.uint8 else (255 * images.detach()).round().byte()
        self.labels[places] = -1 if labels is None else labels
        self.added += len(images)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        places = torch.randint(len(self), [count], device=self.added.device)
        return self.images[places] / 255, self.labels[places]
