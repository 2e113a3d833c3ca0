"""What the peers share: the sizes of a mix of depth and width, and the command that loads, prunes and saves.

A peer is a module with `can_narrow(model)`, `prune(model, batches, mix, width)`, and `survey(model, batches)`, which
scores once and returns each layer's influence and a function that cuts a copy to any layers and width.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
from protocol import WINDOW, get_layers, read_text, windows
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

PEERS = {"optipfair": "optipfair_peer", "torch-pruning": "torch_pruning_peer"}
TOKENS = 16_384


class Mix(NamedTuple):
    """Drop the `drop` least influential layers, but none of the first `spare`, and narrow the MLPs for the rest."""

    drop: int
    spare: int = 0  # cosine influence ranks GPT-2's layers 1 to 3 lowest, and the model is ruined without them

    def dropped(self, influence: list[float]) -> tuple[int, ...]:
        order = sorted(range(len(influence)), key=lambda layer: (layer < self.spare, influence[layer]))
        return tuple(sorted(order[: self.drop]))


def list_widths(model, parameters: int, can_narrow: bool) -> dict[int, int]:
    """For each number of layers that can be dropped, the narrowest MLP that leaves at least `parameters`."""
    layers = get_layers(model)
    per_layer = sum(weight.numel() for weight in layers[0].parameters())
    full = max(next(layers[0].mlp.parameters()).shape)
    per_neuron = sum(weight.numel() for weight in layers[0].mlp.parameters() if full in weight.shape) // full
    surplus = model.num_parameters() - parameters
    most = min(surplus // per_layer, len(layers) - 1)
    if not can_narrow:
        return {most: full}
    widths = {
        drop: full - (surplus - drop * per_layer) // (per_neuron * (len(layers) - drop)) for drop in range(most + 1)
    }
    return {drop: width for drop, width in widths.items() if width > 0}


def load(name: str, data: str, device: str, dtype: torch.dtype) -> tuple[nn.Module, object, list[torch.Tensor]]:
    """The model, its tokenizer and the calibration batches."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    samples = windows(read_text(data, "train"), tokenizer, TOKENS // WINDOW)
    return model, tokenizer, list(samples.to(device).split(2))


def run_command(description: str, can_narrow: Callable, prune: Callable) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--parameters", required=True, type=int, help="keep at least this many")
    parser.add_argument("--drop", type=int, default=0, help="layers to drop; the nearest count that reaches the size")
    parser.add_argument("--spare", type=int, default=0, help="leading layers that are not dropped")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("-o", "--output", required=True)
    options = parser.parse_args()

    model, tokenizer, batches = load(options.model, options.data, options.device, getattr(torch, options.dtype))
    if not (widths := list_widths(model, options.parameters, can_narrow(model))) or min(widths) < 0:
        parser.error(f"--parameters {options.parameters} cannot be reached by pruning this model")
    drop = min(widths, key=lambda drop: abs(drop - options.drop))
    prune(model, batches, Mix(drop, options.spare), widths[drop])
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
