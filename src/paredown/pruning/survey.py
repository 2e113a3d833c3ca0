"""Estimates what each layer and each neuron is worth to the model's predictions, from one backward pass.

With labels drawn from the model itself, the squared gradient is the Fisher information. Removing a term v from a
place whose gradient is g then raises the KL divergence by about (g.v)^2 / 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from paredown.calibration import product, token_weights
from paredown.errors import ParedownError
from paredown.losses import draw, output_loss
from paredown.progress import Advance, unwatched
from paredown.pruning.shapes import Candidate
from paredown.structure import Structure, Tower
from paredown.taps import Site, record, tap
from paredown.tasks import Batch, Task

# Repair wins back more of a lost neuron than of a lost layer, and the estimate knows nothing of repair.
_LAYER_PENALTY = 1.15


@dataclass(frozen=True)
class Survey:
    layers: Tensor  # (blocks,): KL for each token from removing the block
    neurons: Tensor  # (blocks, mlp): the same for one neuron
    sensitivity: Tensor  # (blocks, hidden, hidden): the Fisher information of relative errors in the block's output

    def choose(self, candidates: Sequence[Candidate]) -> tuple[Candidate, list[int]]:
        """The candidate with the least estimated damage, and the layers that it keeps."""
        ascending = self.neurons.sort().values

        def arrange(candidate: Candidate) -> tuple[float, Candidate, list[int]]:
            narrowing = ascending[:, : ascending.shape[1] - candidate.width].sum(1)
            saving = _LAYER_PENALTY * self.layers - narrowing  # from keeping a block rather than dropping it
            layers = candidate.layers or sorted(saving.topk(candidate.depth).indices.tolist())
            return -saving[layers].sum().item(), candidate, layers

        return min(map(arrange, candidates), key=lambda option: option[0])[1:]


def survey(
    model: Any,
    structure: Structure,
    tower: Tower,
    task: Task,
    batches: Sequence[Batch],
    seed: int,
    advance: Advance = unwatched,
) -> Survey:
    branch, depth, hidden = tower.branch("mlp"), structure.depth(tower), structure.size("hidden")
    entry = Site(f"{tower.blocks}.0", "input")
    outputs = [Site(f"{tower.blocks}.{block}", "output") for block in range(depth)]
    actives = [Site(tower.prefix(block) + branch.output, "input") for block in range(depth)]
    layers, neurons = torch.zeros(depth), torch.zeros(depth, structure.size(branch.dim))
    sensitivity = torch.zeros(depth, hidden, hidden)
    generator = torch.Generator().manual_seed(seed)

    def sampled_loss(logits: Tensor, _: slice) -> Tensor:
        logits = logits.float()
        return cross_entropy(logits, draw(logits.detach().softmax(-1), generator), reduction="none")

    for batch in batches:
        start = {entry: lambda stream: stream.detach().requires_grad_()}  # the weights need no gradient
        with torch.enable_grad(), tap(model, start), record(model, entry, *outputs, *actives) as seen:
            loss = output_loss(task.features(model, batch), task.head(model), lambda _: sampled_loss)
            found = torch.autograd.grad(loss, [seen[site] for site in outputs + actives])
        gradients = dict(zip(outputs + actives, found, strict=True))
        for block, (before, after, active) in enumerate(zip([entry, *outputs], outputs, actives, strict=False)):
            stream, gradient = seen[after].detach().float(), gradients[after].float()
            layers[block] += (gradient * (stream - seen[before].detach())).sum(-1).square().sum().cpu()
            neurons[block] += (gradients[active].float() * seen[active].detach()).square().sum((0, 1)).cpu()
            weights = token_weights(stream, batch.real)
            usual = batch.real & (batch.real.cumsum(1) > 1)  # the first token's stream is of another kind
            relative = (gradient[usual] / weights[usual]).nan_to_num(0, 0, 0).to(model.dtype)
            sensitivity[block] += product(relative, relative, model.dtype).cpu()
        advance(batch.tokens)
    if not layers.isfinite().all():
        raise ParedownError("The model's activations are not finite. Its weights may be damaged.")
    scale = 0.5 / sum(len(batch.labels) for batch in batches)
    return Survey(layers * scale, neurons * scale, sensitivity * scale)
