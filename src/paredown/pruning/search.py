"""Prices every candidate shape from the survey, and names the few that are worth a trial."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from paredown.family import Shape
from paredown.pruning.shapes import Candidate, Shapes
from paredown.pruning.survey import Scores
from paredown.pruning.towers import CROSS_HEADS, HEADS, HIDDEN, KV_HEADS, LAYERS, MLP, TowerShapes
from paredown.pruning.width import Axes

# The survey knows nothing of repair, which wins back more on some axes than on others.
_PRICES = {LAYERS: 1.05, MLP: 1.0, HEADS: 2.3, HIDDEN: 1.3}
# For a survey that knows it. A lost head errs alike in all of an image's tokens, whose errors it takes as independent.
_REPAIRED_PRICES = dict.fromkeys(_PRICES, 1.0) | {HEADS: 2.3, HIDDEN: _PRICES[HIDDEN]}
_TEXT_PRICE = 2.5  # beside a tower for images: new texts are less like those surveyed than new images are
_LEAST_HEADS = 0.25  # of a typical layer's cost
_DOUBT = 1.6  # how far a price may be off, either way


@dataclass(frozen=True)
class Design:
    """A candidate, with the layers that it keeps and the sizes of each, by tower."""

    candidate: Candidate
    blocks: dict[str, dict[int, dict[str, int]]]
    estimate: float  # of the KL divergence
    is_uneven: bool = False


class Search:
    """`costs` are by tower. One measure serves them all, so they share one budget."""

    def __init__(
        self, shapes: Shapes, candidates: Sequence[Candidate], costs: Mapping[str, Scores], axes: Axes | None
    ) -> None:
        self.shapes, self.candidates = shapes, candidates
        self.towers = {name: _Tower(own, candidates, costs[name]) for name, own in shapes.towers.items()}
        self.narrowing, self.main = torch.zeros(len(candidates)), shapes.structure.main
        if axes and self.main:
            cost = cache(axes.cost)
            self.narrowing = torch.tensor([cost(shape[HIDDEN]) for shape in self.towers[self.main.name].asked])
        repaired = any(each.repaired for each in costs.values())
        self.prices = (_REPAIRED_PRICES if repaired else _PRICES) | {
            name: 1.0 if own.part.tower.tokens else _TEXT_PRICE for name, own in shapes.towers.items() if len(costs) > 1
        }

    def finalists(self, count: int) -> list[Design]:
        """The cheapest; the cheapest with whole heads and stream; and those that win if one price is off."""
        estimates, layers = self._estimates(self.prices)
        winners = {int(estimates.argmin())}
        plain = torch.stack([tower.plain for tower in self.towers.values()]).all(0)
        plainest = estimates.masked_fill(~plain, torch.inf)
        if count > 1 and plainest.min() < _DOUBT * estimates.min():
            winners.add(int(plainest.argmin()))
        for doubt in (_DOUBT, _DOUBT**2):
            if len(winners) == count:
                break
            prices = [self.prices | {key: price * f} for key, price in self.prices.items() for f in (doubt, 1 / doubt)]
            rivals = {int(self._estimates(changed)[0].argmin()) for changed in prices} - winners
            winners |= set(sorted(rivals, key=lambda index: (estimates[index], index))[: count - len(winners)])
        return sorted((self._design(index, estimates, layers) for index in sorted(winners)), key=lambda d: d.estimate)

    def uneven_finalists(self, count: int, budget: Callable[[Design], int]) -> list[Design]:
        """The cheapest even shape may drop a layer that an uneven one would rather thin. So the deepest competes."""
        designs = self.finalists(count)
        if (deepest := max(self.by_depth(), key=lambda design: sum(map(len, design.blocks.values())))) not in designs:
            designs.append(deepest)
        return sorted((self.uneven(design, budget(design)) for design in designs), key=lambda d: d.estimate)[:count]

    def by_depth(self) -> list[Design]:
        """The cheapest of each depth."""
        estimates, layers = self._estimates(self.prices)
        depths = sum(kept.sum(1) for kept in layers.values())
        best = {int(depths[index]): index for index in estimates.argsort(descending=True).tolist()}  # type: ignore[index]
        return [self._design(index, estimates, layers) for index in best.values()]

    def rescored(self, design: Design, scores: Mapping[str, Scores]) -> Design:
        """With the layers that have the highest of some other scores."""
        blocks = dict(design.blocks)
        for name, own in self.shapes.towers.items():
            if not own.layers:
                (kept,) = _best_layers(scores[name].layers[None], torch.tensor([len(blocks[name])]), own.pattern)
                blocks[name] = dict.fromkeys(kept.nonzero()[:, 0].tolist(), own.part.own(design.candidate.shape))
        return Design(design.candidate, blocks, design.estimate)

    def uneven(self, design: Design, budget: int) -> Design:
        """Each block gets the sizes at which one more parameter is worth the same as in the others."""
        menus = {
            name: tower.menu(design.candidate.shape, [*design.blocks[name]], self.prices)
            for name, tower in self.towers.items()
        }
        # What the blocks have beyond their smallest sizes. A tower with a size of its own keeps that to itself.
        pools = [[menu] for name, menu in menus.items() if self.shapes.has_own_size(name)]
        pools.append([menu for name, menu in menus.items() if not self.shapes.has_own_size(name)])
        spare = [0] * (len(pools) - 1) + [budget - design.candidate.parameters]
        left = sum(
            _spend(pool, more + sum(menu.room for menu in pool)) for pool, more in zip(pools, spare, strict=True)
        )
        blocks = {name: dict(zip(design.blocks[name], menu.shapes, strict=True)) for name, menu in menus.items()}
        estimate = design.estimate - sum(menu.gain for menu in menus.values())
        return Design(Candidate(design.candidate.shape, budget - left), blocks, estimate, True)

    def _estimates(self, prices: Mapping[str, float]) -> tuple[Tensor, dict[str, Tensor]]:
        """Each candidate's cost, and which layers it keeps at that cost."""
        total, layers = prices[HIDDEN] * prices.get(self.main.name if self.main else "", 1) * self.narrowing, {}
        for name, tower in self.towers.items():
            costs, layers[name] = tower.estimates(prices)
            total = total + prices.get(name, 1) * costs
        return total, layers

    def _design(self, index: int, estimates: Tensor, layers: Mapping[str, Tensor]) -> Design:
        blocks = {
            name: dict.fromkeys(kept[index].nonzero()[:, 0].tolist(), self.towers[name].asked[index])
            for name, kept in layers.items()
        }
        return Design(self.candidates[index], blocks, estimates[index].item())


@dataclass
class _Menu:
    """The sizes that a tower's kept blocks can have."""

    options: list[dict[str, int]]
    sizes: Tensor  # (options,)
    costs: Tensor  # (options, blocks)
    chosen: Tensor  # (blocks,)
    room: int  # the parameters of the even shape, less those of the smallest
    even: float  # the cost of that shape

    @property
    def gain(self) -> float:
        return self.even - self.costs[self.chosen, torch.arange(len(self.chosen))].sum().item()

    @property
    def shapes(self) -> list[dict[str, int]]:
        return [self.options[option] for option in self.chosen]

    def best_step(self, room: int) -> tuple[float, int, int]:
        """What it saves for each parameter, the option and the block."""
        extra = self.sizes[:, None] - self.sizes[self.chosen]
        worth = (self.costs[self.chosen, torch.arange(len(self.chosen))] - self.costs) / extra
        worth = worth.masked_fill((extra <= 0) | (extra > room), -torch.inf)
        return worth.max().item(), *divmod(int(worth.argmax()), len(self.chosen))


def _spend(menus: Sequence[_Menu], room: int) -> int:
    """Take the step that saves most for each parameter, while any helps and fits. Returns the room that is left."""
    while menus:
        (worth, option, block), menu = max(((m.best_step(room), m) for m in menus), key=lambda pair: pair[0][0])
        if worth < 0:  # a larger option may be a worse one, with more of one part and less of another
            break
        room -= int(menu.sizes[option] - menu.sizes[menu.chosen[block]])
        menu.chosen[block] = option
    return room


class _Tower:
    """What each candidate's cuts cost in one tower."""

    def __init__(self, shapes: TowerShapes, candidates: Sequence[Candidate], costs: Scores) -> None:
        self.shapes, self.costs, self.full = shapes, costs, shapes.full
        self.removed = torch.nn.functional.pad(costs.mlp.sort().values.cumsum(1), (1, 0))  # by block and count
        self.asked = [shapes.part.own(candidate.shape) for candidate in candidates]
        self.parts = self._parts(self.asked)
        self.plain = torch.tensor([all(shape[f] == self.full[f] for f in (HEADS, HIDDEN)) for shape in self.asked])

    def estimates(self, prices: Mapping[str, float]) -> tuple[Tensor, Tensor]:
        dropping = prices[LAYERS] * self.costs.layers
        keeping = sum(prices[axis] * costs for axis, costs in self.parts.items())
        if given := self.shapes.layers:
            kept = torch.isin(torch.arange(len(dropping)), torch.tensor(given)).expand(len(self.asked), -1)
        else:
            depths = torch.tensor([shape[LAYERS] for shape in self.asked])
            kept = _best_layers(dropping - keeping, depths, self.shapes.pattern)
        return torch.where(kept, keeping, dropping).sum(1), kept

    def menu(self, whole: Shape, kept: list[int], prices: Mapping[str, float]) -> _Menu:
        shapes, part = self.shapes, self.shapes.part
        even = part.own(whole)
        frames = (frame | {LAYERS: len(kept)} for frame in shapes.frames(even[HIDDEN]))
        options = [frame | {MLP: width} for frame in frames for width in shapes.widths]
        sizes = torch.tensor(list(map(part.block_count, options)))
        parts = self._parts([*options, even])
        costs = torch.stack([prices[axis] * each[:, kept] for axis, each in parts.items()]).sum(0).double()
        costs *= prices.get(part.tower.name, 1)
        room = len(kept) * (part.block_count(even) - int(sizes.min()))
        return _Menu(options, sizes, costs[:-1], sizes.argmin().repeat(len(kept)), room, costs[-1].sum().item())

    def _parts(self, shapes: Sequence[Shape]) -> dict[str, Tensor]:
        """(shapes, blocks), by axis."""
        attention = {key: self._attention(*key) for key in set(map(_heads, shapes))}
        neurons = self.removed[:, [self.full[MLP] - shape[MLP] for shape in shapes]].T
        return {MLP: neurons, HEADS: torch.stack([attention[_heads(shape)] for shape in shapes])}

    def _attention(self, heads: int, groups: int, crossing: int) -> Tensor:
        costs = self._cut_heads(self.costs.heads.unflatten(1, (_heads(self.full)[1], -1)), heads, groups)
        return costs + self._cut_heads(self.costs.cross_heads[..., None], crossing, crossing) if crossing else costs

    def _cut_heads(self, costs: Tensor, heads: int, groups: int) -> Tensor:
        """`costs` is (blocks, groups, heads of a group)."""
        costs = costs.double()
        kept = costs.topk(heads // groups).values.sum(2).topk(groups).values.sum(1)
        if self.costs.repaired:
            return (costs.sum((1, 2)) - kept).float()
        # Heads overlap much: those that stay make up for the first few that go, but ever less for the later ones.
        share = 1 - heads / costs[0].numel()
        measured = (costs.sum((1, 2)) - kept).float() * max(0.25, share) ** 2
        # A head may serve only rare text, such as code, which a small survey can miss.
        return measured.clamp(min=_LEAST_HEADS * share**2 * self.costs.layers.median().item())


def _heads(shape: Mapping[str, int]) -> tuple[int, int, int]:
    return shape[HEADS], shape.get(KV_HEADS, shape[HEADS]), shape.get(CROSS_HEADS, 0)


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
