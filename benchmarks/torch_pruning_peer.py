"""Torch-Pruning's Taylor importance, one MLP at a time, as a command that loads, prunes and saves.

    python benchmarks/torch_pruning_peer.py MODEL --data train.txt --parameters 100000000 --drop 1 -o folder

The importance is multivariable, summed batch by batch, and the MLPs lose a slice after each batch. That beats the
library's default, one cut by the summed gradient, on the same tokens. The library has no criterion for depth, so layers
go by ShortGPT's block influence. Each MLP has its own dependency graph: the whole model's takes over ten minutes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch_pruning as tp
from peers import Mix, run_command
from protocol import get_layers
from torch import nn
from transformers.pytorch_utils import Conv1D

TAYLOR = tp.importance.TaylorImportance(multivariable=True, normalizer=None)


def can_narrow(model) -> bool:
    return True


def prune(model, batches: list, mix: Mix, width: int) -> None:
    if mix.drop:
        drop_layers(model, mix.dropped(block_influence(model, batches)))
    with linear_mlps(model) as mlps:
        taylor(model, mlps, batches, width)


def survey(model, batches: list) -> tuple[list[float], Callable]:
    """For the search alone. Its single cut is a little worse than the slices of `prune`, but is scored only once."""
    with linear_mlps(model) as mlps:
        scores = taylor(model, mlps, batches)

    def cut(model, dropped: tuple[int, ...], width: int) -> None:
        drop_layers(model, dropped)
        with linear_mlps(model) as mlps:
            for mlp, score in zip(mlps, (s for layer, s in enumerate(scores) if layer not in dropped), strict=True):
                narrow(mlp, score, width)

    return block_influence(model, batches), cut


def taylor(model, mlps: list[nn.Module], batches: list, width: int | None = None) -> list[torch.Tensor]:
    """The importance of each MLP's neurons. Given a `width`, the MLPs narrow to it in equal steps on the way."""
    model.requires_grad_(False)
    example = torch.ones(1, 1, model.config.hidden_size, dtype=model.dtype, device=model.device)
    graphs = [tp.DependencyGraph().build_dependency(mlp.requires_grad_(), example) for mlp in mlps]
    full = projections(mlps[0])[-1].in_features
    scores = [torch.zeros(full, device=model.device) for _ in mlps]
    for step, ids in enumerate(batches, 1):
        model(ids, labels=ids, use_cache=False).loss.backward()
        for layer, (mlp, graph) in enumerate(zip(mlps, graphs, strict=True)):
            neurons = list(range(len(scores[layer])))
            scores[layer] += TAYLOR(graph.get_pruning_group(projections(mlp)[-1], tp.prune_linear_in_channels, neurons))
            mlp.zero_grad()
            if width:
                scores[layer] = narrow(mlp, scores[layer], full - (full - width) * step // len(batches))
    return scores


def narrow(mlp: nn.Module, scores: torch.Tensor, width: int) -> torch.Tensor:
    """Remove all but the `width` best neurons, and return the scores of those."""
    order = scores.argsort(descending=True)
    *inputs, output = projections(mlp)
    for linear in inputs:
        tp.prune_linear_out_channels(linear, order[width:].tolist())
    tp.prune_linear_in_channels(output, order[width:].tolist())
    return scores[order[:width].sort().values]


def projections(mlp: nn.Module) -> list[nn.Linear]:
    return [child for child in mlp.children() if isinstance(child, nn.Linear)]  # the one back to the stream is last


@contextmanager
def linear_mlps(model) -> Iterator[list[nn.Module]]:
    """The MLPs, with GPT-2's Conv1D, which the library does not know, as Linear meanwhile. Updates the config after."""
    mlps = [layer.mlp for layer in get_layers(model)]
    convs = [(mlp, name, child) for mlp in mlps for name, child in mlp.named_children() if isinstance(child, Conv1D)]
    for mlp, name, conv in convs:
        linear = nn.Linear(conv.nx, conv.nf, device="meta")
        linear.weight, linear.bias = nn.Parameter(conv.weight.T.contiguous()), conv.bias
        setattr(mlp, name, linear)
    yield mlps
    setattr(model.config, "n_inner" if convs else "intermediate_size", projections(mlps[0])[-1].in_features)
    for mlp, name, conv in convs:
        linear = getattr(mlp, name)
        conv.weight, conv.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        conv.nx, conv.nf = conv.weight.shape
        setattr(mlp, name, conv)


@torch.no_grad()
def block_influence(model, batches: list) -> list[float]:
    """One minus the mean cosine between each layer's input and output."""
    influence = dict.fromkeys(get_layers(model), 0.0)

    def add(layer: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        influence[layer] += 1 - torch.cosine_similarity(inputs[0].float(), output.float(), dim=-1).mean().item()

    hooks = [layer.register_forward_hook(add) for layer in influence]
    for ids in batches:
        model.base_model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return [total / len(batches) for total in influence.values()]


def drop_layers(model, dropped: tuple[int, ...]) -> None:
    layers, config = get_layers(model), model.config
    for layer in reversed(dropped):
        del layers[layer]
    config.num_hidden_layers = len(layers)
    if getattr(config, "layer_types", None):
        config.layer_types = [kind for layer, kind in enumerate(config.layer_types) if layer not in dropped]


if __name__ == "__main__":
    run_command(__doc__, can_narrow, prune)
