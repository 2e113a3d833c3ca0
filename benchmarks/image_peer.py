"""Torch-Pruning on a ViT classifier or a SigLIP, at its best settings for a size.

    python benchmarks/image_peer.py MODEL --data train.parquet --keep 0.6 -o model.pt

It tries two importances, shares of heads and of the text tower, dropped layers, and MLPs of one width or ranked
together, on 100 images that it sets aside. The winner is then cut in slices while all other images are scored, and the
better of the two results is kept. Its shapes need not fit a config, so the model is pickled, as the library advises.
"""

import argparse
import copy
import itertools
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch_pruning as tp
from image_protocol import Pictures, is_dual, score
from transformers import AutoConfig, SiglipModel, ViTForImageClassification

IMPORTANCES = {
    "taylor": tp.importance.TaylorImportance(multivariable=True, normalizer=None),
    "magnitude": tp.importance.MagnitudeImportance(p=2, normalizer=None),
}
BATCH, SURVEYED = 8, 192  # images


@dataclass(frozen=True)
class Setting:
    importance: str = "taylor"
    heads: int = 0  # removed from each layer
    layers: int = 0  # removed from each tower: those whose MLPs matter least
    together: bool = False  # the neurons of a tower are ranked together, each layer's over their mean
    text: float = 0.5  # the text tower's share of the neurons that go


def towers(model) -> list[torch.nn.ModuleList]:
    return (
        [model.vision_model.encoder.layers, model.text_model.encoder.layers] if is_dual(model) else [model.vit.layers]
    )


def attention(layer):
    module = getattr(layer, "self_attn", None) or layer.attention
    return module, getattr(module, "out_proj", None) or module.o_proj


def importances(model, pictures: Pictures, rows: slice, kind: str) -> list[list[list[torch.Tensor]]]:
    """Of attention's channels and of the neurons, by tower and layer."""
    if kind == "taylor" and is_dual(model):
        texts = pictures.ids[torch.searchsorted(pictures.owners, torch.arange(len(pictures.rows))[rows])]
        model(input_ids=texts, pixel_values=pictures.pixels[rows], return_loss=True).loss.backward()
    elif kind == "taylor":
        model(pictures.pixels[rows], labels=pictures.labels[rows]).loss.backward()

    def of(module, output) -> torch.Tensor:
        example = torch.ones(1, 2, output.out_features, dtype=model.dtype)
        graph = tp.DependencyGraph().build_dependency(module, example, output_transform=lambda out: out[0])
        group = graph.get_pruning_group(output, tp.prune_linear_in_channels, list(range(output.in_features)))
        return IMPORTANCES[kind](group).float()

    found = [[[of(*attention(layer)), of(layer.mlp, layer.mlp.fc2)] for layer in tower] for tower in towers(model)]
    model.zero_grad()
    return found


def added(scores, more):
    return more if scores is None else torch.utils._pytree.tree_map(torch.add, scores, more)


def cut(model, scores, setting: Setting, parameters: float, whole: int) -> None:
    """Down to `parameters`, in place. `scores` are cut along with it. Each tower had `whole` layers."""
    for tower, own in zip(towers(model), scores, strict=True):
        while len(tower) > whole - setting.layers:
            least = min(range(len(own)), key=lambda number: own[number][1].sum())
            del tower[least], own[least]
        for layer, pair in zip(tower, own, strict=True):
            module, output = attention(layer)
            heads = pair[0].view(-1, module.head_dim)
            gone = heads.sum(1).argsort()[: len(heads) - output.out_features // module.head_dim + setting.heads]
            channels = torch.arange(heads.numel()).view_as(heads)[gone].flatten()
            pair[0] = _remove([module.q_proj, module.k_proj, module.v_proj], output, pair[0], channels)
    each = 2 * towers(model)[0][0].mlp.fc1.in_features + 1
    neurons = max(0, (sum(p.numel() for p in model.parameters()) - parameters) / each)
    shares = (1 - setting.text, setting.text) if is_dual(model) else (1,)
    for tower, own, share in zip(towers(model), scores, shares, strict=True):
        counts = [int(neurons * share / len(tower)) + 1] * len(tower)
        if setting.together:
            relative = [pair[1] / pair[1].mean() for pair in own]
            threshold = torch.cat(relative).kthvalue(min(sum(counts), sum(map(len, relative)))).values
            counts = [int((values <= threshold).sum()) for values in relative]
        for layer, pair, count in zip(tower, own, counts, strict=True):
            pair[1] = _remove([layer.mlp.fc1], layer.mlp.fc2, pair[1], pair[1].argsort()[:-1][:count])


def _remove(inputs, output, scores: torch.Tensor, gone: torch.Tensor) -> torch.Tensor:
    for linear in inputs:
        tp.prune_linear_out_channels(linear, gone.tolist())
    tp.prune_linear_in_channels(output, gone.tolist())
    return scores[~torch.isin(torch.arange(len(scores)), gone)]


def prune(name: str, data: Path, keep: float) -> torch.nn.Module:
    kind = SiglipModel if AutoConfig.from_pretrained(name).model_type == "siglip" else ViTForImageClassification
    original = kind.from_pretrained(name, dtype=torch.bfloat16)
    pictures, valid = Pictures(name, data, slice(100, None)), Pictures(name, data, slice(100))
    total, depth = sum(p.numel() for p in original.parameters()), len(towers(original)[0])
    batches = [slice(start, start + BATCH) for start in range(0, len(pictures.rows), BATCH)]
    surveys = {"magnitude": importances(original, pictures, batches[0], "magnitude"), "taylor": None}
    for rows in batches[: SURVEYED // BATCH]:
        surveys["taylor"] = added(surveys["taylor"], importances(original, pictures, rows, "taylor"))

    def judged(model, label) -> tuple[float, torch.nn.Module]:
        figures = score(model, valid)
        size = sum(p.numel() for p in model.parameters())
        print(label, f"{size / total:.1%}", figures, flush=True)
        return (sum(figures.values()) if size <= 1.002 * keep * total else -1), model

    def tried(setting: Setting) -> tuple[float, torch.nn.Module]:
        model = copy.deepcopy(original)
        cut(model, copy.deepcopy(surveys[setting.importance]), setting, keep * total, depth)
        return judged(model, setting)

    axes = {"importance": IMPORTANCES, "heads": (0, 2, 4), "together": (False, True), "layers": (0, 1, 2)}
    axes = ({"text": (0.4, 0.5, 0.6)} if is_dual(original) else {}) | axes
    setting, best = Setting(), tried(Setting())
    for axis, value in itertools.chain.from_iterable(itertools.product([axis], axes[axis]) for axis in axes):
        if (other := replace(setting, **{axis: value})) != setting and (result := tried(other))[0] > best[0]:
            setting, best = other, result
    model, scores = copy.deepcopy(original), None
    for number, rows in enumerate(batches, 1):
        scores = added(scores, importances(model, pictures, rows, setting.importance))
        if number % 10 == 0 or number == len(batches):
            done = number / len(batches)
            early = min(1, 1.5 * done)  # heads and layers go in large steps, which the neurons after them even out
            partly = replace(setting, heads=int(setting.heads * early), layers=int(setting.layers * early))
            cut(model, scores, partly, total * (1 - (1 - keep) * done), depth)
    return max(best, judged(model, f"in slices, {setting}"), key=lambda result: result[0])[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep", type=float, default=0.6)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments, start = parser.parse_args(), time.monotonic()
    torch.save(prune(arguments.model, arguments.data, arguments.keep), arguments.output)
    print(f"{time.monotonic() - start:.0f} s")
