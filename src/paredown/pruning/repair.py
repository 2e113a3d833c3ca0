"""Removes neurons block by block, and refits what stays so that the stream follows the original's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from paredown.calibration import Call, Gram, enter, token_weights
from paredown.plan import Plan, block_key
from paredown.progress import Advance, unwatched
from paredown.pruning.survey import Survey
from paredown.solvers import remove_columns, ridge_regression
from paredown.structure import Branch, Structure, Tower
from paredown.surgery import cut
from paredown.taps import Site, record
from paredown.tasks import Batch, Task

# Ridges, for as many tokens as there are neurons. They shrink in proportion as the tokens grow.
_RIDGE = 0.7
_DRIFT_RIDGE = 4.0
# Later blocks correct drift too; a block that takes all of it on itself overfits.
_DRIFT_SHARE = 0.6


@torch.no_grad()
def narrow(
    model: Any,
    structure: Structure,
    tower: Tower,
    task: Task,
    batches: Sequence[Batch],
    layers: list[int],
    width: int,
    survey: Survey,
    advance: Advance = unwatched,
) -> tuple[Plan, dict[str, Tensor]]:
    """The plan for keeping `layers` with `width` neurons each, and the refitted weights that go with it.

    Two streams pass through the tower: the original's and the pruned model's. Their difference is the drift, from
    neurons and layers that went earlier. Each kept MLP learns to cancel a part of it.
    """
    branch, blocks = tower.branch("mlp"), structure.blocks(model, tower)
    calls, original = enter(model, blocks[0], task, batches)
    pruned = list(original)
    scarcity = structure.size(branch.dim) / sum(batch.tokens for batch in batches)
    indices, refitted = {}, {}
    for number, block in enumerate(blocks):
        # Layers that are dropped after the last kept one can only be made up for by that one.
        spanned = blocks[number:] if number == layers[-1] else [block]
        if number in layers:
            gram, cross = _gather(block, spanned, branch, calls, original, pruned)
            name, key = f"{tower.prefix(number)}{branch.output}.weight", block_key(tower, number, branch.dim)
            weight = model.get_parameter(name).float()
            share = _DRIFT_SHARE if len(spanned) == 1 else 1.0
            weight = weight + share * ridge_regression(gram, cross, max(_DRIFT_RIDGE * scarcity, 0.01))
            metric = _metric(survey.sensitivity[number].to(weight))
            indices[key], weight = remove_columns(weight, gram, width, max(_RIDGE * scarcity, 0.003), metric)
            refitted[name] = weight.to("cpu")
            tensors = dict(block.named_parameters(tower.prefix(number)[:-1])) | {name: weight.to(model.dtype)}
            tensors = cut(structure, Plan(indices={key: indices[key]}), tensors)
            _finish(block, branch, tensors, tower.prefix(number), pruned)
        else:
            original[:] = [call(block, stream) for call, stream in zip(calls, original, strict=True)]
        advance(len(spanned))
        if number == layers[-1]:
            break
    return Plan({tower.name: layers}, indices), refitted


def _gather(
    block: nn.Module,
    spanned: Sequence[nn.Module],
    branch: Branch,
    calls: Sequence[Call],
    original: list[Tensor],
    pruned: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """X'X and X'drift for the neurons X. Moves `original` past the `spanned` blocks, and `pruned` up to the MLP."""
    before, active = Site(branch.norm, "input"), Site(branch.output, "input")
    weight = block.get_parameter(f"{branch.output}.weight")
    gram, cross = Gram(weight.shape[1], weight.device), weight.new_zeros(weight.T.shape, dtype=torch.float32)
    for index, call in enumerate(calls):
        with record(block, before, active) as seen:
            output = call(block, pruned[index])
        for teacher in spanned:
            original[index] = call(teacher, original[index])
        pruned[index] = seen[before]
        weights = token_weights(output, call.real).to(output.dtype)
        neurons, drift = ((x * weights).flatten(0, 1) for x in (seen[active], original[index] - output))
        gram.add(neurons)
        cross += neurons.T @ drift  # heavily damped and used once, so the model's own precision is enough
    return gram.matrix(), cross


def _finish(block: nn.Module, branch: Branch, tensors: dict[str, Tensor], prefix: str, pruned: list[Tensor]) -> None:
    """Move `pruned` through the MLP, computed with the cut `tensors`."""
    assert branch.norm_first
    prefix += branch.module + "."
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    norm, module = block.get_submodule(branch.norm), block.get_submodule(branch.module)
    for index, stream in enumerate(pruned):
        pruned[index] = stream + functional_call(module, own, (norm(stream),))


def _metric(sensitivity: Tensor) -> Tensor:
    """M such that |M e|^2 weighs an error e by its effect on the predictions, damped since tokens were few."""
    damped = sensitivity / sensitivity.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(0.3)
    return torch.linalg.cholesky(damped).T
