"""Finds a peer's best mix of depth and width at each size, and prints every mix that it tried.

    python benchmarks/mix_search.py optipfair MODEL --data train.txt --valid valid.txt --parameters 100000000

The peer scores the model once. Mixes are cut in memory and tried on two windows, coarse to fine, and the best on eight.
"""

import argparse
import copy
import functools
import importlib
import sys
from collections.abc import Callable

from peers import PEERS, Mix, list_widths, load
from protocol import loss, read_text, windows

from paredown.hardware import Hardware, choose_hardware

FINALISTS = 3


def prepare_search(peer: str, name: str, data: str, valid: str, hardware: Hardware) -> Callable[[int], Mix]:
    """A function from a parameter count to the peer's best mix."""
    module = importlib.import_module(PEERS[peer])
    model, tokenizer, batches = load(name, data, hardware.device, hardware.dtype)
    samples = windows(read_text(valid, "validation"), tokenizer, 8)
    influence, cut = module.survey(model, batches)
    spares = range(len(influence) // 3 + 1)

    @functools.cache
    def try_cut(dropped: tuple[int, ...], width: int, final: bool) -> float:
        pruned = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})  # a cut makes new tensors
        cut(pruned, dropped, width)
        value = loss(pruned, samples if final else samples[2::3])
        stage = "finalist" if final else "trial"
        print(f"{peer} {stage}: loss {value:.3f} with MLP {width} and without layers {list(dropped)}", file=sys.stderr)
        return value

    def search(parameters: int) -> Mix:
        widths, tried = list_widths(model, parameters, module.can_narrow(model)), {}

        def judge(mix: Mix, final: bool = False) -> float:
            return try_cut(mix.dropped(influence), widths[mix.drop], final)

        def best(*mixes: Mix) -> Mix:
            """Of these and all before them. Mixes that drop the same layers count once."""
            for mix in mixes:
                tried.setdefault(mix.dropped(influence), mix)
            return min(tried.values(), key=judge)

        mix = best(*(Mix(drop, spare) for drop in [*widths][::-4] for spare in (0, spares[-1])))
        mix = best(*(Mix(mix.drop, spare) for spare in spares))
        mix = best(*(Mix(drop, mix.spare) for drop in widths))  # all of them: at small sizes the loss has several dips
        best(*(Mix(mix.drop, spare) for spare in spares))
        return min(sorted(tried.values(), key=judge)[:FINALISTS], key=lambda mix: judge(mix, final=True))

    return search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--valid", required=True)
    parser.add_argument("--parameters", required=True, type=int, nargs="+")
    options = parser.parse_args()
    search = prepare_search(options.peer, options.model, options.data, options.valid, choose_hardware())
    for parameters in options.parameters:
        print(f"{options.peer} at {parameters} parameters: {search(parameters)}", flush=True)


if __name__ == "__main__":
    main()
