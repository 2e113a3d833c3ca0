"""Changes single weights, block by block: rounds them to four bits, or zeroes them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paredown.calibration import Calibration, Gram, token_weights
from paredown.checkpoint.source import Source
from paredown.progress import Advance
from paredown.shelf import Shelf
from paredown.solvers import settle
from paredown.structure import Structure
from paredown.taps import Site, tap
from paredown.tasks import Batch

LOWEST, HIGHEST = -8, 7
_RIDGE = 0.02
_CLIPS = 12  # scales that are tried for each group, down to about two thirds of its range


@dataclass(frozen=True)
class Rounded:
    weight: Tensor  # (outputs, inputs)
    scales: Tensor | None = None  # (outputs, groups)


Method = Callable[[Tensor, Tensor | None], Rounded]  # of a weight in its stored precision, and its inputs' Gram matrix


def to_four_bits(weight: Tensor, gram: Tensor | None, group: int, sparse: bool = False) -> Rounded:
    """Symmetric. If it is `sparse`, zeros stay. Without a Gram matrix, it is the libraries' plain rounding."""
    groups = weight.float().unflatten(1, (-1, group))

    def stored(scales: Tensor) -> Tensor:
        return scales.clamp(min=torch.finfo(weight.dtype).tiny).to(weight.dtype).float()

    def nearest(values: Tensor, scales: Tensor) -> Tensor:
        return (values / scales).round_().clamp_(LOWEST, HIGHEST).mul_(scales)

    widest = groups.abs().amax(2, keepdim=True) / ((HIGHEST - LOWEST) / 2)
    if gram is None:
        return Rounded(nearest(groups, scales := stored(widest)).flatten(1), scales[..., 0])
    scales, least, energy = widest, torch.full_like(widest, torch.inf), gram.diagonal().view(-1, group)
    for tried in (stored(widest * (1.06 - 0.035 * clip)) for clip in range(_CLIPS)):
        error = nearest(groups, tried).sub_(groups).square_().mul_(energy).sum(2, keepdim=True)
        scales, least = torch.where(error < least, tried, scales), torch.minimum(error, least)
    steps, order = scales[..., 0].T.contiguous(), gram.diagonal().argsort(descending=True)

    def decide(column: int, rows: Tensor, _: Tensor) -> Tensor:
        final = nearest(rows[0], steps[column // group])
        return final * (weight[:, column] != 0) if sparse else final

    return Rounded(settle(weight, gram, _RIDGE, order, decide), steps.T)


def to_sparse(weight: Tensor, gram: Tensor | None, sparsity: str | float) -> Rounded:
    """A share, or "N:M" for N zeros in every M neighbours. Without a Gram matrix, the smallest weights go."""
    count, span = map(int, sparsity.split(":")) if isinstance(sparsity, str) else (0, 128)
    kept: list[Tensor] = []

    def decide(column: int, rows: Tensor, ease: Tensor) -> Tensor:
        if column % span == 0:
            costs = (rows[:span] / ease[:span, None]).square()
            if isinstance(sparsity, str):
                ranks, zeros = costs.argsort(0).argsort(0), count * len(costs) // span
            else:
                ranks, zeros = costs.flatten().argsort().argsort().view_as(costs), round(sparsity * costs.numel())
            kept[:] = (ranks >= zeros).unbind()
        return rows[0] * kept[column % span]

    order = torch.arange(weight.shape[1], device=weight.device)
    return Rounded(
        settle(weight, torch.eye(len(order), device=weight.device) if gram is None else gram, _RIDGE, order, decide)
    )


def matrices(structure: Structure) -> list[str]:
    """The linear layers in all blocks."""
    return [name.removesuffix(".weight") for name in structure.matrices]


def row_lengths(structure: Structure) -> set[int]:
    """Of those in the main tower, or else in the widest."""
    tower = structure.part().tower
    return {structure.tensor_shape(name)[1] for name in structure.matrices if structure.weights[name].tower is tower}


@torch.no_grad()
def round_blocks(
    source: Source,
    model: Any,
    layers: Collection[str],
    method: Method,
    batches: Sequence[Batch],
    shelf: Shelf,
    advance: Advance,
) -> Iterator[dict[str, Rounded]]:
    """Each block's, in the order of the structure's groups. `model` is a copy on the device, and takes the new weights.

    So each block is calibrated on what the changed blocks before it really give.
    """
    structure, towers = source.structure, source.structure.family.towers
    for tower in towers:
        streams = Calibration(source.task, tower, batches, shelf, towers=towers)
        streams.enter(model, "stream")
        for number, block in enumerate(structure.blocks(model, tower)):
            prefix, found = tower.prefix(number), {}
            own = [name.removeprefix(prefix) for name in layers if name.startswith(prefix)]
            for names, gram in _grams(block, number, own, streams):
                modules: list[Any] = [block.get_submodule(name) for name in names]
                stored = source.read(f"{prefix}{name}.weight" for name in names).values()
                parts = [w if isinstance(m, nn.Linear) else w.T for m, w in zip(modules, stored, strict=True)]
                for name, module, part in zip(names, modules, parts, strict=True):
                    found[prefix + name] = rounded = method(part.to(model.device), gram)
                    if not isinstance(module, nn.Linear):  # GPT-2's are transposed
                        found[prefix + name] = rounded = Rounded(rounded.weight.T)
                    module.weight.data = rounded.weight.to(module.weight.dtype).contiguous()
            streams.advance(block, number, "stream")
            yield found
            advance(1)
        streams.discard("stream")


def _grams(block: nn.Module, number: int, names: list[str], streams: Calibration) -> list[tuple[list[str], Any]]:
    """The layers that read the same input, and its Gram matrix. That is None if no sample reaches them."""
    grams: dict[str, Gram] = {}
    firsts, latest = dict.fromkeys(names, ""), list[Any]()

    def note(name: str, weights: Tensor, inputs: Tensor) -> None:
        if not (latest and latest[1] is inputs):
            latest[:] = name, inputs
            rows = inputs * weights.to(inputs.dtype) if inputs.shape[:-1] == weights.shape[:-1] else inputs
            grams[name] = grams.get(name) or Gram(inputs.shape[-1], inputs.device)
            grams[name].add(rows.flatten(0, -2))
        firsts[name] = latest[0]

    for index in streams.all if names else ():
        weights = token_weights(stream := streams["stream", index], streams.counted(index))
        with tap(block, {Site(name, "input"): partial(note, name, weights) for name in names}):
            streams.call(block, number, stream, index)
    groups = {first: [name for name in names if firsts[name] == first] for first in firsts.values()}
    return [(group, grams[first].matrix() if first else None) for first, group in groups.items()]
