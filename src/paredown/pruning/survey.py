"""Estimates what each layer, neuron, head and direction is worth to the model's predictions, from one backward pass.

The loss is a random projection whose squared gradient is, on average, the Fisher information. Removing a term v from a
place whose gradient is g then raises the KL divergence by about (g.v)^2 / 2.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from paredown.calibration import Calibration, Gram, product, token_weights
from paredown.errors import ParedownError
from paredown.losses import CONCENTRATION, RowLoss, cross_entropy, log_probabilities, output_loss
from paredown.progress import Advance, unwatched
from paredown.pruning.refit import DAMPING
from paredown.solvers import removal_prices
from paredown.structure import Part
from paredown.taps import Site, record, tap
from paredown.tasks import Batch

_EMPHASIS = 0.25  # the most weight that the tokens which a head reads get together, as a share of the others'
_MOST_EMPHASIS = 6.0
# An image classifier is sure of most images, so its own Fisher information comes from a few. Pruning is no small step.
_SOFTENING = 3.0
_DAMPING = 0.3


@dataclass(frozen=True)
class Scores:
    """Whatever scores least goes first."""

    layers: Tensor  # (blocks,)
    mlp: Tensor  # (blocks, neurons)
    heads: Tensor  # (blocks, query heads)
    hidden: Tensor  # (channels,)
    cross_heads: Tensor  # (blocks, heads of cross-attention)
    repaired: bool = field(default=False, kw_only=True)  # they allow for what repair wins back

    @classmethod
    def zeros(cls, part: Part) -> "Scores":
        depth, size = part.depth, part.size
        crossing = size("cross_heads") if "cross_heads" in part.dims else 0
        shapes = (depth,), (depth, size("mlp")), (depth, size("heads")), (size("hidden"),), (depth, crossing)
        return cls(*map(torch.zeros, shapes))


class Survey:
    """The statistics that are gathered once, and serve every shape."""

    def __init__(self, part: Part, calibration: Calibration, method: str, widths: bool) -> None:
        """`widths`: whether the stream may be narrowed, for which more is gathered."""
        self.part, self.calibration, self.method, self.widths = part, calibration, method, widths
        repaired = calibration.task.sees and method == "obs"
        self.costs = replace(Scores.zeros(part), repaired=repaired)  # KL for each prediction
        self.scores = Scores.zeros(part) if method in ("magnitude", "activation") else self.costs
        size = part.size("hidden") * widths
        self.spread = torch.zeros(size, size)  # the covariance of the normalised stream, over all blocks
        self.reading = torch.zeros(size, size)  # the Fisher information of relative errors in what is read from it
        self.information = torch.zeros(part.depth, 2)  # in each block's output: of other tokens, and of those read
        self.scale = 0.5 / max(1, sum(len(batch.labels) for batch in calibration.batches.values()))
        self.bridges: dict[str, tuple[Gram, int]] = {}  # of their neurons' activity, and its rows; by dimension

    def sensitivity(self, block: int) -> Tensor:
        """(hidden, hidden): the Fisher information of relative errors in the block's output."""
        return self.calibration["sensitivity", block]

    def emphasis(self, block: int) -> float:
        """In an image or its text, a head reads one token, which in the later blocks matters more than all others."""
        batches = [batch for batch in self.calibration.batches.values() if not batch.kind]
        read = sum(int(batch.scored.sum()) for batch in batches)
        others = sum(batch.tokens for batch in batches) - read
        if not (self.calibration.task.sees and read and others):
            return 1.0
        elsewhere, there = self.information[block].tolist()
        if self.calibration.prose:  # there, it is the answers that are read
            return min(max(1.0, there / max(elsewhere, 1e-30) * others / read), _MOST_EMPHASIS)
        return max(1.0, min(1.0, there / max(elsewhere, 1e-30)) * others / read * _EMPHASIS)

    def ends(self, drawing: bool = False) -> list[Tensor]:
        """For each prediction of that kind, or else of any: the last stream, and the features that the head reads."""
        streams = self.calibration
        own = [index for index, batch in streams.batches.items() if bool(batch.kind) == drawing] or streams.all
        return [torch.cat([streams[name, index] for index in own]) for name in ("last", "features")]

    @torch.no_grad()
    def gather(self, model: Any, seed: int, advance: Advance = unwatched) -> "Survey":
        """Block by block: forwards, keeping each block's input, and then backwards. `advance` counts 4 a block."""
        streams, blocks = self.calibration, self.part.blocks(model)
        self.centred = any(isinstance(module, nn.LayerNorm) for module in blocks[0].modules())
        with self._watching_bridges(model, reads=False):
            streams.enter(model, 0)
        for number, block in enumerate(blocks):
            streams.advance(block, number, number, into=number + 1)
            advance(1)
        with self._watching_bridges(model, reads=True):
            self._start_backwards(model, len(blocks), seed)
        for number, block in reversed(list(enumerate(blocks))):
            self._block(block, number)
            streams.discard(number + 1)
            advance(3)
        streams.discard(0, "gradient")
        if not self.costs.layers.isfinite().all():
            raise ParedownError("The model's activations are not finite. Its weights may be damaged.")
        self.spread /= self.spread.trace().clamp(min=1e-30)
        return self

    def _watching_bridges(self, model: Any, reads: bool) -> AbstractContextManager[None]:
        def count(dim: str, activity: Tensor) -> None:
            rows = nn.functional.pad(activity.detach().flatten(0, -2), (0, 1), value=1)
            gram, tokens = self.bridges.get(dim) or (Gram(rows.shape[1], rows.device), 0)
            gram.add(rows)
            self.bridges[dim] = gram, tokens + len(rows)

        bridges = (bridge for bridge in self.part.family.bridges if self.widths and bridge.reads == reads)
        return tap(model, {Site(bridge.second, "input"): partial(count, bridge.dim) for bridge in bridges})

    def _start_backwards(self, model: Any, last: int, seed: int) -> None:
        streams, generator = self.calibration, torch.Generator().manual_seed(seed)
        balance = streams.balance(streams.all)
        for index, batch in streams.inputs.items():
            stream = streams[last, index].detach().requires_grad_()
            with torch.enable_grad():
                features = streams.leave(model, stream, index)
                loss = self._loss(model, features, batch, generator) * (balance[batch.kind] / 2 / self.scale) ** 0.5
                (gradient,) = torch.autograd.grad(loss, stream)
            streams["gradient", index] = gradient
            if self.widths:
                streams["last", index], streams["features", index] = stream.detach()[batch.scored], features.detach()
                self._read(stream.detach(), gradient.float(), index)

    def _loss(self, model: Any, features: Tensor, batch: Batch, generator: torch.Generator) -> Tensor:
        task: Any = self.calibration.task
        if batch.embeds and self.method == "gradient":
            return task.contrast(model, features, batch)
        if batch.embeds:
            turns = normalize(features.float()) * torch.randn(features.shape, generator=generator).to(features.device)
            return turns.sum(1) @ (CONCENTRATION * batch.row_weights).sqrt()
        loss_for = _own_loss(batch.labels) if self.method == "gradient" else _fisher_loss(generator)
        softening = _SOFTENING if self.costs.repaired and isinstance(task.head(model), nn.Identity) else 1
        return output_loss(features / softening, task.head(model, batch.kind), loss_for)

    def _block(self, block: nn.Module, number: int) -> None:
        streams, part = self.calibration, self.part
        every = {branch.dim: Site(branch.output, "input") for branch in part.tower.branches}
        sensitivity, grams = torch.zeros(()), dict[str, Gram]()
        for index, batch in streams.batches.items():
            before, gradient = streams[number, index].detach().requires_grad_(), streams["gradient", index]
            with torch.enable_grad(), record(block, *every.values()) as seen:
                after = streams.call(block, number, before, index)
            sites = {dim: site for dim, site in every.items() if site in seen}  # a text alone meets no cross-attention
            earlier, *inner = torch.autograd.grad(after, [before, *map(seen.__getitem__, sites.values())], gradient)
            streams["gradient", index], gradient = earlier, gradient.float()
            self.costs.layers[number] += self._cost((gradient * (after.float() - before)).sum(-1))
            for (dim, site), slope in zip(sites.items(), inner, strict=True):
                units = part.size(dim), -1
                if self.costs.repaired:
                    rows = nn.functional.pad(seen[site], (0, 1), value=1) * token_weights(after, batch.real).to(after)
                    grams[dim] = grams.get(dim) or Gram(rows.shape[-1], rows.device)
                    grams[dim].add(rows.flatten(0, 1))
                varying = (seen[site] - seen[site][batch.real].mean(0)) * batch.real[
                    ..., None
                ]  # repair restores a mean
                getattr(self.costs, dim)[number] += self._cost((slope.float() * varying).unflatten(-1, units).sum(-1))
                if self.method == "activation":
                    sizes = seen[site][batch.real].float().unflatten(-1, units).norm(dim=-1)
                    getattr(self.scores, dim)[number] += sizes.sum(0).cpu()
            relative = self._relative(gradient, after, index)
            sensitivity = sensitivity + product(relative, relative, after.dtype)
            if streams.task.sees and not batch.kind:
                squares = relative.float().square().sum(1)
                self.information[number].index_add_(0, batch.scored[self._usual(index)].long().cpu(), squares.cpu())
            if self.widths:
                self._read(before, earlier.float() - gradient, index)
            if self.method == "activation":
                self.scores.layers[number] += (
                    (1 - cosine_similarity(before.float(), after.float(), -1))[batch.real].sum().cpu()
                )
                self.scores.hidden.add_((after * token_weights(after, batch.real)).abs().sum((0, 1)).cpu())
        streams["sensitivity", number] = sensitivity.cpu() * self.scale
        if grams:
            self._price_repaired(block, number, grams, sensitivity * self.scale)
        if self.method == "magnitude":
            self._weigh(block, number)

    def _price_repaired(self, block: nn.Module, number: int, grams: dict[str, Gram], sensitivity: Tensor) -> None:
        """Price each unit by the error that least squares would leave. In images, that wins back far more in some
        layers than in others."""
        tokens = sum(batch.tokens for batch in self.calibration.batches.values())
        metric, damping = metric_of(sensitivity) * (sensitivity.diagonal().mean() / tokens).sqrt(), DAMPING[True]
        self.costs.layers[number] = 0
        for branch in self.part.tower.branches:
            output, gram = block.get_submodule(branch.output), grams[branch.dim].matrix()
            weight = nn.functional.pad(output.get_parameter("weight").float(), (0, 1))  # a bias is never removed
            gain = block.get_parameter(f"{branch.closing_norm}.weight") if branch.closing_norm else 1
            ridge = damping.ridge(damping.removal, len(gram), tokens)
            prices = removal_prices(metric * gain @ weight, gram, ridge, self.part.size(branch.dim))
            getattr(self.costs, branch.dim)[number] = prices
            self.costs.layers[number] += prices.sum()

    def _read(self, stream: Tensor, gradient: Tensor, index: int) -> None:
        """Count one place at which the stream is read. `gradient` is the part that comes through that reading."""
        real, relative = self.calibration.batches[index].real, self._relative(gradient, stream, index)
        information = product(relative, relative, stream.dtype).cpu() * self.scale
        plain = stream.float() - stream.float().mean(-1, keepdim=True) * self.centred
        unit = (plain * token_weights(stream, real))[real].to(stream.dtype)
        self.reading += information
        self.spread += product(unit, unit, stream.dtype).cpu() * information.trace() / len(unit)
        self.costs.hidden.add_(self._cost(gradient * stream))

    def _relative(self, gradient: Tensor, stream: Tensor, index: int) -> Tensor:
        real, usual = self.calibration.batches[index].real, self._usual(index)
        return (gradient[usual] / token_weights(stream, real)[usual]).nan_to_num(0, 0, 0).to(stream.dtype)

    def _usual(self, index: int) -> Tensor:
        """In a language model, the first token's stream is of another kind."""
        real = self.calibration.batches[index].real
        return real & (real.cumsum(1) > self.calibration.prose)

    def _cost(self, effects: Tensor) -> Tensor:
        return effects.square().sum((0, 1)).cpu() * self.scale

    def _weigh(self, block: nn.Module, number: int) -> None:
        """The sum of squares of the weights that go with each unit."""
        structure, tower = self.part.whole, self.part.tower
        for local, tensor in block.named_parameters():
            axes, squares = (
                structure.weights[tower.prefix(number) + local].axes,
                tensor.float().square().cpu(),
            )
            self.scores.layers[number] += squares.sum()
            for position, axis in enumerate(axes if tensor.ndim == 2 else ()):
                lengths = [torch.Size(map(structure.size, segment)).numel() for segment in axis]
                for (name, *_), part in zip(axis, squares.sum(1 - position).split(lengths), strict=True):
                    if (dim := name.removeprefix(tower.scope)) in ("mlp", "heads", "cross_heads", "hidden"):
                        total = self.scores.hidden if dim == "hidden" else getattr(self.scores, dim)[number]
                        total += part.view(len(total), -1).sum(1)


def metric_of(sensitivity: Tensor) -> Tensor:
    """Its root at a mean of 1, damped since tokens were few."""
    damped = sensitivity / sensitivity.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(_DAMPING)
    return torch.linalg.cholesky(damped).T


def _fisher_loss(generator: torch.Generator) -> Callable[[slice], RowLoss]:
    """Sum of sqrt(p) log p with random signs. It varies far less than the loss of labels drawn from p."""
    signs = torch.empty(0)

    def loss(logits: Tensor, _: slice) -> tuple[Tensor, Tensor]:
        nonlocal signs
        rows, classes = logits.shape
        if not len(signs):  # each row reads its own window of one long sequence
            signs = (torch.randint(2, (classes + 65_536,), generator=generator) * 2.0 - 1).to(logits.device)
        windows = signs.unfold(0, classes, 1)[torch.randint(65_536, (rows,), generator=generator)]
        predicted = log_probabilities(logits)
        weights = (predicted / 2).exp_().mul_(windows)
        return (predicted * weights).sum(), weights - predicted.exp_().mul_(weights.sum(-1, keepdim=True))

    return lambda _: loss


def _own_loss(labels: Tensor) -> Callable[[slice], RowLoss]:
    """The task's loss, which gives the classic Taylor score. A row with no label takes the model's own answer."""

    def loss(logits: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        values, gradient = cross_entropy(logits, torch.where(known < 0, logits.argmax(-1), known))
        return values.sum(), gradient

    return lambda rows: lambda logits, at: loss(logits, labels[rows][at])
