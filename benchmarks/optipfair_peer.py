"""OptiPFair's layer importance and data-driven MLP pruning, as a command that loads, prunes and saves.

    python benchmarks/optipfair_peer.py MODEL --data train.txt --parameters 100000000 --drop 1 -o folder

One pass over the data feeds both scores: scoring the neurons again after the layers have gone is slower and no better.
OptiPFair narrows only gated MLPs, so GPT-2 loses whole layers alone, as many as still leave the size.
"""

import logging
from collections.abc import Callable

import optipfair
from optipfair.pruning import mlp_glu
from optipfair.pruning.utils import validate_model_for_glu_pruning as can_narrow
from peers import Mix, run_command
from protocol import get_layers

logging.getLogger().setLevel(logging.ERROR)  # importing optipfair turns on every library's INFO messages


def survey(model, batches: list) -> tuple[list[float], Callable]:
    hooks = mlp_glu.setup_mlp_hooks_for_importance(model, model.device) if can_narrow(model) else []
    inputs = [{"input_ids": ids, "use_cache": False} for ids in batches]
    influence = optipfair.analyze_layer_importance(model, inputs, show_progress=False)
    norms = mlp_glu.get_activation_norms() if hooks else {}
    for hook in hooks:
        hook.remove()

    def cut(model, dropped: tuple[int, ...], width: int) -> None:
        for layer in norms.keys() - dropped:
            mlp = get_layers(model)[layer].mlp
            percentage = 100 * (1 - (width - 0.5) / len(norms[layer]))  # the library rounds the removed count down
            if width < len(norms[layer]):
                *narrow, _ = mlp_glu.prune_neuron_pairs(mlp, percentage, activation_norms=norms[layer])
                mlp.gate_proj, mlp.up_proj, mlp.down_proj = narrow
                model.config.intermediate_size = width
        if dropped:
            optipfair.prune_model(model, pruning_type="DEPTH", layer_indices=list(dropped), show_progress=False)

    return list(influence.values()), cut


def prune(model, batches: list, mix: Mix, width: int) -> None:
    influence, cut = survey(model, batches)
    cut(model, mix.dropped(influence), width)


if __name__ == "__main__":
    run_command(__doc__, can_narrow, prune)
