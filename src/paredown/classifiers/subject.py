"""A classifier at work. All that is known of its inside comes from watching one pass."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from paredown.hardware import Hardware, lower_precision
from paredown.taps import Site, record, tap
from paredown.tasks.pixels import Pixels

Grid = tuple[int, ...]  # the positions of some features: height and width, or tokens
POOLED: Grid = ()  # those that the last linear layer reads
_MOST_NORMS = 20  # whose statistics are matched: each costs two more passes over its input
_STANDS_OUT = 1.2
_FLOOR = 1e-3  # of a channel's variance, as a share of its layer's: dead channels must not rule the loss


@dataclass(frozen=True)
class Seen:
    logits: Tensor
    features: dict[Grid, Tensor]  # with the channels last
    surprises: list[Tensor] = field(default_factory=list)  # how far the batch is from what each norm remembers


class Subject:
    """`model` is a copy on the device, in fp32. This is no module, so that a teacher stays out of an objective."""

    def __init__(self, model: Any, pixels: Pixels, hardware: Hardware) -> None:
        self.model, self.pixels, self.hardware = model.eval(), pixels, hardware
        self.blank = torch.zeros(2, *pixels.shape, device=hardware.device)
        self.classes: int = model.config.num_labels
        self.sites: dict[Grid, Site] = {}  # the last features on each grid
        self.norms: dict[Site, Any] = {}
        self.new: list[Tensor] = []  # its random parameters, if the others are trained
        self.head = ""  # the last linear layer
        try:
            self._lay_out(torch.channels_last)  # twice as fast
        except RuntimeError:  # it flattens with view
            self._lay_out(torch.contiguous_format)

    def __call__(self, inputs: Tensor, grids: Iterable[Grid] = (), surprise: bool = False) -> Seen:
        sites, surprises = {grid: self.sites[grid] for grid in grids}, list[Tensor]()

        def compare(norm: Any, maps: Tensor) -> None:
            surprises.append(_surprise(norm, maps))

        norms = {site: partial(compare, norm) for site, norm in self.norms.items() if surprise}
        with record(self.model, *sites.values()) as seen, tap(self.model, norms):
            logits = self._logits(inputs)
        features = {grid: seen[site].movedim(1, -1) if len(grid) == 2 else seen[site] for grid, site in sites.items()}
        return Seen(logits, features, surprises)

    @property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def train(self, learns: bool) -> None:
        """A frozen norm keeps its statistics too."""
        self.model.train(learns)
        for module in self.model.modules() if learns else ():
            module.training = all(parameter.requires_grad for parameter in module.parameters(recurse=False))

    @contextmanager
    def frozen(self) -> Iterator[None]:
        trained = self.trained
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
        for parameter in trained:
            parameter.requires_grad_(True)

    @property
    def matrices(self) -> dict[str, Tensor]:
        return {name: m.weight for name, m in self.model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}

    @property
    def looks_random(self) -> bool:
        """Training gives a matrix a direction that stands out. A random one's largest singular value is known."""
        parts = (weight.detach().flatten(1)[:128, :512].cpu() for weight in self.matrices.values())
        return not any(
            torch.linalg.matrix_norm(part, 2) > _STANDS_OUT * part.std() * sum(side**0.5 for side in part.shape)
            for part in parts
            if min(part.shape) >= 8
        )

    def _logits(self, inputs: Tensor) -> Tensor:
        with lower_precision(self.hardware.device, self.hardware.dtype):
            return self.model(inputs.contiguous(memory_format=self.layout)).logits.float()

    @torch.no_grad()
    def _lay_out(self, layout: torch.memory_format) -> None:
        self.layout, calls = layout, list[tuple[Site, torch.Size]]()
        modules = dict(self.model.named_modules())
        for module in modules.values():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.contiguous(memory_format=layout)

        def note(site: Site, value: Tensor) -> None:
            calls.append((site, value.shape if value.is_floating_point() else torch.Size()))

        taps = {site: partial(note, site) for site in (Site(n, s) for n in modules for s in ("input", "output"))}
        with tap(self.model, taps), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self._logits(self.blank)
        self.flops, times = counter.get_total_flops() // len(self.blank), Counter(site for site, _ in calls)
        norms = []
        for site, shape in (call for call in calls if times[call[0]] == 1 and call[1][:1] == self.blank.shape[:1]):
            module, grid = modules[site.module], tuple(shape[2:] if len(shape) == 4 else shape[1:-1])
            # Without a convolution, four axes may well have the channels last.
            known = len(shape) == 3 or (len(shape) == 4 and any(isinstance(m, nn.Conv2d) for m in module.modules()))
            if site.side == "output" and known and math.prod(grid) > 1:
                self.sites[grid] = site
            elif site.side == "input" and isinstance(module, nn.Linear) and len(shape) == 2:
                self.sites[POOLED], self.head = site, site.module
            elif site.side == "input" and isinstance(module, nn.BatchNorm2d) and module.running_var is not None:
                norms.append((site, module))
        self.norms = dict(norms[:: math.ceil(len(norms) / _MOST_NORMS) or 1])


def _surprise(norm: Any, maps: Tensor) -> Tensor:
    """In the channels' own deviations, so that one weight serves every layer of every teacher."""
    fast = maps.is_cpu or maps.is_cuda  # no other device has those kernels
    mean, variance = _Moments.apply(maps) if fast else torch.var_mean(maps.float(), (0, 2, 3), correction=0)[::-1]
    floor = _FLOOR * norm.running_var.mean() + norm.eps
    usual = norm.running_var + floor
    shift, spread = (mean - norm.running_mean) * usual.rsqrt(), ((variance + floor) / usual).log() / 2
    return (shift.norm() + spread.norm()) / len(usual) ** 0.5


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance. Both ways use batch norm's kernels, which read the maps once and copy none."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = maps.new_zeros(2, maps.shape[1], dtype=torch.float32)
        mean, variance = torch.batch_norm_update_stats(maps, mean, variance, 1)
        ctx.save_for_backward(maps, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Tensor:
        (maps, mean), (by_mean, by_variance) = ctx.saved_tensors, slopes
        count = maps.numel() / len(mean)
        return nn.functional.batch_norm(
            maps, mean, torch.ones_like(mean), 2 * by_variance / count, by_mean / count, eps=1e-12
        )
