"""A smaller network of the same kind: without the residual blocks that matter least, and if need be thinner."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paredown.assembly import outline
from paredown.checkpoint.source import Source
from paredown.classifiers.subject import Subject
from paredown.errors import ParedownError
from paredown.sizes import format_count

_TOLERANCE = 0.03  # of the original's size, by which the result may fall short
_WIDTHS = 64  # steps between nothing and the original's

Kept = dict[str, list[int]]  # blocks, by their stage's path


class Shrinking:
    """Making one needs no weights. `most` is the number of parameters that may remain."""

    def __init__(self, source: Source, most: int) -> None:
        self.source, self.most, model = source, most, source.skeleton
        stages = source.structure.family.stages
        if not (stages and stages.widths(model)):
            raise ParedownError(
                f"paredown cannot choose a smaller {source.structure.config.model_type} by itself. Name the student, "
                f"as a model or a config: paredown distill STUDENT --teacher {source.name}"
            )
        self.stages, self.widths = stages, stages.widths(model)
        self.depths = {path: len(model.get_submodule(path)) for path in stages.blocks(model)}
        self.least = most - _TOLERANCE * source.structure.count()
        # Dropping blocks leaves all other weights as they are. So it comes first, wherever it can reach the size.
        self.thinner = self._count(self._config([1] * len(self.depths))) > most
        if self.thinner:
            self.widths = self._thin()
        sized = outline(source.structure.kind, self._config([*self.depths.values()]))
        self.total = _size(sized)
        self.each = [_size(sized.get_submodule(path)[-1]) for path in self.depths]

    @torch.no_grad()
    def choose(self, teacher: Subject, inputs: Tensor) -> Kept:
        """By how far the logits move when a block is skipped. A stage's first block always stays."""
        batches, damages = inputs.split(16), dict[str, list[tuple[float, int]]]()

        def logits() -> Tensor:
            found = torch.cat([teacher(batch).logits for batch in batches])
            return found - found.mean(1, keepdim=True)

        right = logits()
        for path, depth in self.depths.items():
            blocks: Any = teacher.model.get_submodule(path)
            damages[path] = []
            for number in range(1, depth):
                block, blocks[number] = blocks[number], nn.Identity()
                damages[path].append(((logits() - right).square().mean().item(), number))
                blocks[number] = block
            damages[path].sort()

        def cost(dropped: Sequence[int]) -> tuple[bool, float, float]:
            size = self.total - sum(count * each for count, each in zip(dropped, self.each, strict=True))
            listed = zip(damages.values(), dropped, strict=True)
            return size > self.most, max(0, self.least - size), sum(d for stage, n in listed for d, _ in stage[:n])

        best = min(itertools.product(*map(range, self.depths.values())), key=cost)
        return {
            path: sorted([0, *(n for _, n in damages[path][count:])]) for path, count in zip(damages, best, strict=True)
        }

    def config(self, kept: Kept) -> Any:
        return self._config(list(map(len, kept.values())))

    def _config(self, depths: list[int], widths: list[int] | None = None) -> Any:
        config = copy.deepcopy(self.source.structure.config)
        self.stages.resize(config, depths, widths or self.widths)
        return config

    def _count(self, config: Any) -> int:
        return _size(outline(self.source.structure.kind, config))

    def _thin(self) -> list[int]:
        """The widest that fit at the full depth."""
        depths, step = [*self.depths.values()], 8 if min(self.widths) >= 64 else 1
        for share in range(_WIDTHS - 1, 0, -1):
            widths = [max(step, round(width * share / _WIDTHS / step) * step) for width in self.widths]
            if (count := self._count(self._config(depths, widths))) <= self.most:
                return widths
        raise ParedownError(
            f"--keep leaves too little: the least {self.source.name} has {format_count(count)} parameters."
        )


def renumbered(tensors: Mapping[str, Tensor], kept: Kept) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        if path := next((path for path in kept if name.startswith(f"{path}.")), None):
            block, _, rest = name.removeprefix(f"{path}.").partition(".")
            if int(block) not in kept[path]:
                continue
            name = f"{path}.{kept[path].index(int(block))}.{rest}"
        result[name] = tensor
    return result


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
