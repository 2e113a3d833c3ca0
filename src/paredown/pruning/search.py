"""Prices every candidate shape from the survey, and names the few that are worth a trial."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paredown.pruning.shapes import HEADS, HIDDEN, KV_HEADS, LAYERS, MLP, Candidate, Shapes
from paredown.pruning.survey import Scores
from paredown.pruning.width import Axes

# The survey knows nothing of repair, which wins back more on some axes than on others.
_PRICES = {LAYERS: 1.05, MLP: 1.0, HEADS: 2.3, HIDDEN: 1.3}
_LEAST_HEADS = 0.25  # of a typical layer's cost
_DOUBT = 1.6  # how far a price may be off, either way


@dataclass(frozen=True)
class Design:
    """A candidate, with the layers that it keeps and the sizes of each."""

    candidate: Candidate
    blocks: dict[int, dict[str, int]]
    estimate: float  # of the KL divergence


class Search:
    def __init__(self, shapes: Shapes, candidates: Sequence[Candidate], costs: Scores, axes: Axes | None) -> None:
        self.shapes, self.candidates, self.costs, self.full = shapes, candidates, costs, shapes.full
        self.removed = torch.nn.functional.pad(costs.mlp.sort().values.cumsum(1), (1, 0))  # by block and count
        attention = {key: self._attention(c.shape) for key, c in {_heads(c.shape): c for c in candidates}.items()}
        self.parts = {
            MLP: torch.stack([self._mlp(candidate.shape) for candidate in candidates]),
            HEADS: torch.stack([attention[_heads(candidate.shape)] for candidate in candidates]),
            HIDDEN: torch.tensor([axes.cost(candidate.shape[HIDDEN]) if axes else 0.0 for candidate in candidates]),
        }

    def finalists(self, count: int) -> list[Design]:
        """The cheapest; the cheapest with whole heads and stream; and those that win if one axis's price is off."""
        estimates, layers = self._estimates(_PRICES)
        winners = {int(estimates.argmin())}
        plain = torch.tensor(
            [(c.shape[HEADS], c.shape[HIDDEN]) == (self.full[HEADS], self.full[HIDDEN]) for c in self.candidates]
        )
        plainest = estimates.masked_fill(~plain, torch.inf)
        if count > 1 and plainest.min() < _DOUBT * estimates.min():
            winners.add(int(plainest.argmin()))
        for doubt in (_DOUBT, _DOUBT**2):
            if len(winners) == count:
                break
            prices = [_PRICES | {axis: price * f} for axis, price in _PRICES.items() for f in (doubt, 1 / doubt)]
            rivals = {int(self._estimates(changed)[0].argmin()) for changed in prices} - winners
            winners |= set(sorted(rivals, key=lambda index: (estimates[index], index))[: count - len(winners)])
        return sorted((self._design(index, estimates, layers) for index in sorted(winners)), key=lambda d: d.estimate)

    def by_depth(self) -> list[Design]:
        """The cheapest of each depth."""
        estimates, layers = self._estimates(_PRICES)
        best = {self.candidates[index].shape[LAYERS]: index for index in estimates.argsort(descending=True).tolist()}
        return [self._design(index, estimates, layers) for index in best.values()]

    def rescored(self, design: Design, scores: Tensor) -> Design:
        """With the layers that have the highest of some other scores."""
        if self.shapes.layers:
            return design
        (kept,) = _best_layers(scores[None], torch.tensor([len(design.blocks)]), self.shapes.pattern)
        return Design(
            design.candidate, dict.fromkeys(kept.nonzero()[:, 0].tolist(), design.candidate.shape), design.estimate
        )

    def uneven(self, design: Design, budget: int) -> Design:
        """Each block gets the sizes at which one more parameter is worth the same as in the others."""
        shape, shapes, kept = design.candidate.shape, self.shapes, list(design.blocks)
        options = [frame | {MLP: width} for frame in shapes.frames(shape[HIDDEN]) for width in shapes.widths]
        outer = shapes.structure.count(shape | {LAYERS: 0})
        sizes = torch.tensor([shapes.structure.count(option | {LAYERS: 1}) - outer for option in options])
        attention = {key: self._attention(option) for key, option in {_heads(o): o for o in options}.items()}
        costs = torch.stack([_PRICES[MLP] * self._mlp(o) + _PRICES[HEADS] * attention[_heads(o)] for o in options])
        costs = costs[:, kept].double()
        chosen, room = sizes.argmin().repeat(len(kept)), budget - outer - len(kept) * int(sizes.min())
        while True:  # take the step that saves most for each parameter, while any fits
            extra = sizes[:, None] - sizes[chosen]
            worth = (costs[chosen, torch.arange(len(kept))] - costs) / extra
            worth = worth.masked_fill((extra <= 0) | (extra > room), -torch.inf)
            if worth.max() == -torch.inf:
                break
            option, block = divmod(int(worth.argmax()), len(kept))
            chosen[block], room = option, room - int(extra[option, block])
        blocks = {number: options[option] | {LAYERS: len(kept)} for number, option in zip(kept, chosen, strict=True)}
        return Design(Candidate(shape, budget - room), blocks, design.estimate)

    def _estimates(self, prices: Mapping[str, float]) -> tuple[Tensor, Tensor]:
        """Each candidate's cost, and which layers it keeps at that cost."""
        dropping = prices[LAYERS] * self.costs.layers
        keeping = prices[MLP] * self.parts[MLP] + prices[HEADS] * self.parts[HEADS]
        if given := self.shapes.layers:
            kept = torch.isin(torch.arange(len(dropping)), torch.tensor(given)).expand_as(keeping)
        else:
            depths = torch.tensor([candidate.shape[LAYERS] for candidate in self.candidates])
            kept = _best_layers(dropping - keeping, depths, self.shapes.pattern)
        return torch.where(kept, keeping, dropping).sum(1) + prices[HIDDEN] * self.parts[HIDDEN], kept

    def _design(self, index: int, estimates: Tensor, layers: Tensor) -> Design:
        candidate = self.candidates[index]
        blocks = dict.fromkeys(layers[index].nonzero()[:, 0].tolist(), candidate.shape)
        return Design(candidate, blocks, estimates[index].item())

    def _mlp(self, shape: Mapping[str, int]) -> Tensor:
        return self.removed[:, self.full[MLP] - shape[MLP]]

    def _attention(self, shape: Mapping[str, int]) -> Tensor:
        heads, groups = _heads(shape)
        costs = self.costs.heads.unflatten(1, (_heads(self.full)[1], -1)).double()
        kept = costs.topk(heads // groups).values.sum(2).topk(groups).values.sum(1)
        # Heads overlap much: those that stay make up for the first few that go, but ever less for the later ones.
        share = 1 - heads / self.full[HEADS]
        measured = (costs.sum((1, 2)) - kept).float() * max(0.25, share) ** 2
        # A head may serve only rare text, such as code, which a small survey can miss.
        return measured.clamp(min=_LEAST_HEADS * share**2 * self.costs.layers.median().item())


def _heads(shape: Mapping[str, int]) -> tuple[int, int]:
    return shape[HEADS], shape.get(KV_HEADS, shape[HEADS])


def _best_layers(worth: Tensor, depths: Tensor, pattern: Sequence[str]) -> Tensor:
    """For each row of `worth` (rows, layers), a mask of the best `depths` layers whose kinds follow `pattern`."""
    rows, layers = worth.shape
    best = torch.full((rows, layers + 1), -torch.inf, dtype=torch.float64)  # by the number that is kept so far
    best[:, 0], taken = 0, []
    for layer, kind in enumerate(pattern):
        taking = (best[:, :-1] + worth[:, layer, None]).masked_fill(
            torch.tensor([k != kind for k in pattern]), -torch.inf
        )
        taken.append(torch.nn.functional.pad(taking > best[:, 1:], (1, 0)))
        best[:, 1:] = best[:, 1:].maximum(taking)
    kept, left = torch.zeros(rows, layers, dtype=torch.bool), depths.clone()
    for layer in reversed(range(layers)):
        kept[:, layer] = taken[layer][torch.arange(rows), left]
        left -= kept[:, layer].long()
    return kept
