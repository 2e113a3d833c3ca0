"""OptiPFair's data-driven MLP pruning, as a command that loads, prunes and saves.

It runs in the precision that paredown picks for the machine, which is also its own fastest.
"""

import argparse

import optipfair
import torch
from protocol import WINDOW, read_text, windows
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "output", "device", "dtype"):
        parser.add_argument(name)
    parser.add_argument("parameters", type=int, help="the size to match")
    parser.add_argument("--drop", type=int, default=0, help="layers to drop first, by OptiPFair's layer importance")
    parser.add_argument("--tokens", type=int, default=16_384)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype)).to(options.device)
    model.config.use_cache = False
    samples = windows(read_text(options.data, "train"), tokenizer, options.tokens // WINDOW)
    batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples.split(2)]
    if options.drop:
        importance = optipfair.analyze_layer_importance(model, batches, show_progress=False)
        least = sorted(importance, key=importance.get)[: options.drop]
        model = optipfair.prune_model(model, pruning_type="DEPTH", layer_indices=least, show_progress=False)
    # Rounded in the peer's favour: it keeps at least as many parameters as paredown.
    config = model.config
    removed = (model.num_parameters() - options.parameters) // (3 * config.hidden_size * config.num_hidden_layers)
    percentage = 100 * (removed + 0.5) / config.intermediate_size
    model = optipfair.prune_model(model, pruning_percentage=percentage, dataloader=batches, show_progress=False)
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
