"""A model as graphs with plain tensors for inputs and outputs, which is what ONNX and torch.export can hold."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from paredown.checkpoint.source import Source
from paredown.data.subjects import blank_picture
from paredown.errors import ParedownError
from paredown.tasks import TASKS
from paredown.tasks.sight import vision_states

Tensors = dict[str, Tensor]
_OUTPUTS = "logits", "logits_per_image", "image_embeds", "text_embeds", "itm_score"
_SIZES = (3, 5, 4), (1, 7, 0), (2, 1, 6)  # rows, tokens and earlier tokens: to trace, and twice to verify


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    examples: list[Tensors]  # the first is traced, and the others have other shapes

    @property
    def axes(self) -> dict[str, list[int]]:
        """Those of each input that may have any size."""
        shapes = {name: [example[name].shape for example in self.examples] for name in self.examples[0]}
        return {
            name: [at for at, sizes in enumerate(zip(*s, strict=True)) if len(set(sizes)) > 1]
            for name, s in shapes.items()
        }


class _Part(nn.Module):
    """Holds only the modules that its function uses, so that no other weights are stored."""

    def __init__(self, function: Callable[..., Tensors], *modules: nn.Module) -> None:
        super().__init__()
        self.function, self.used = function, nn.ModuleList(modules)

    def forward(self, **inputs: Tensor) -> Tensors:
        return self.function(**inputs)


def check_graphs(source: Source) -> None:
    if source.task is TASKS["visual questions"]:
        raise ParedownError(f"The forward pass of {source.name} gives no answers, so it cannot be exported as a graph.")


def graphs(source: Source, model: Any) -> dict[str, Graph]:
    """By name. A language model and a classifier have one. `model` is in fp32, on the CPU."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if not source.writes:
            return {"model": _whole(source, model)}
        return {"model": _decoder(source, model)} | (_seeing(source, model) if source.task.talks else {})


def _ids(source: Source, rows: int, tokens: int) -> Tensor:
    return torch.randint(4, source.structure.size("vocab"), (rows, tokens))


def _whole(source: Source, model: Any) -> Graph:
    taken, pairs = signature(model.forward).parameters, source.task is TASKS["image pairs"]

    def example(rows: int, tokens: int, _: int) -> Tensors:
        inputs = {"pixel_values": torch.randn(rows, *[2] * pairs, *source.pixels.shape)} if source.task.sees else {}
        if source.tokenizer is not None:
            inputs["input_ids"] = _ids(source, rows, tokens + 2)
            inputs["attention_mask"] = (torch.arange(tokens + 2) < tokens + 2 - torch.arange(rows)[:, None]).long()
        return inputs | ({"token_type_ids": inputs["input_ids"] % 2} if "token_type_ids" in taken else {})

    def run(**inputs: Tensor) -> Tensors:
        output = model(**inputs | ({"pixel_values": inputs["pixel_values"].flatten(0, 1)} if pairs else {}))
        return {name: output[name] for name in _OUTPUTS if name in output}

    return Graph(_Part(run, model), [example(*sizes) for sizes in _SIZES])


def _decoder(source: Source, model: Any) -> Graph:
    """It takes and gives the keys and values of each layer. A chat model that sees reads embeddings."""
    structure, talks, tower = source.structure, source.task.talks, source.structure.tower
    decoder, head = model.get_submodule(tower.root) if talks else model.base_model, source.task.head(model)
    for module in decoder.modules():  # no graph can hold its choice of frequencies. Within the context, there is none
        vars(module).update({"rope_type": "default"} if getattr(module, "rope_type", None) == "dynamic" else {})
    heads = "kv_heads" if "kv_heads" in structure.family.dims else "heads"
    shapes = [structure.block_shape(tower, number) for number in range(structure.depth(tower))]

    def example(rows: int, tokens: int, earlier: int) -> Tensors:
        positions = torch.arange(earlier + tokens) - torch.arange(rows)[:, None]  # later rows are padded on the left
        ids = _ids(source, rows, tokens)
        inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if talks else {"input_ids": ids}
        inputs |= {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, earlier:].clamp(min=0)}
        for number, shape in enumerate(shapes):
            size = rows, structure.size(heads, shape), earlier, structure.size("head_dim", shape)
            inputs |= {f"past_{side}_{number}": torch.randn(size) for side in ("key", "value")}
        return inputs

    def run(**inputs: Tensor) -> Tensors:
        cache = DynamicCache()
        for number in range(len(shapes)):
            past = inputs.pop(f"past_key_{number}"), inputs.pop(f"past_value_{number}")
            cache.update(*past, number)
            cache.layers[number].keys, cache.layers[number].values = past
        argument = "cache" if "cache" in signature(decoder.forward).parameters else "past_key_values"
        hidden = decoder(**inputs, use_cache=True, **{argument: cache}).last_hidden_state
        outputs = {"logits": head(hidden)} | ({"hidden_states": hidden} if source.task.draws else {})
        for number, layer in enumerate(cache.layers):
            outputs |= {f"present_key_{number}": layer.keys, f"present_value_{number}": layer.values}
        return outputs

    return Graph(_Part(run, decoder, head), [example(*sizes) for sizes in _SIZES])


def _seeing(source: Source, model: Any) -> dict[str, Graph]:
    """What leads to the decoder's embeddings; and for Janus, from its hidden states to a picture."""
    family, eye = source.structure.family, source.encoder(source.context)
    tile = eye.tiles(blank_picture().rgb()).shape[1:]  # type: ignore[attr-defined]
    vision, aligner = model.get_submodule(family.towers[0].root), model.get_submodule(family.aligner)

    def graph(takes: str, gives: str, make: Callable[[int, int], Tensor], function: Any, *modules: Any) -> Graph:
        part = _Part(lambda **inputs: {gives: function(inputs[takes])}, *modules or [function])
        return Graph(part, [{takes: make(rows, tokens)} for rows, tokens, _ in _SIZES])

    def look(pixels: Tensor) -> Tensor:
        return aligner(vision_states(model, family.towers[0], pixels))

    found = {
        "tokens": graph("input_ids", "inputs_embeds", lambda *size: _ids(source, *size), model.get_input_embeddings()),
        "vision": graph(
            "pixel_values", "inputs_embeds", lambda rows, _: torch.randn(rows, *tile), look, vision, aligner
        ),
    }
    if not source.task.draws:
        return found
    inner, config, hidden = model.model, model.config, source.structure.size("hidden")

    def codes(rows: int, count: int) -> Tensor:
        return torch.randint(config.vq_config.num_embeddings, (rows, count))

    embed = model.prepare_embeddings_for_image_generation, inner.generation_embeddings, inner.generation_aligner
    paint, count = (model.decode_image_tokens, inner.vqmodel), config.vision_config.num_image_tokens
    return found | {
        "codes": graph("codes", "inputs_embeds", codes, *embed),
        "code_head": graph("hidden_states", "logits", lambda rows, _: torch.randn(rows, hidden), inner.generation_head),
        "picture": graph("codes", "pixels", lambda rows, _: codes(rows, count), *paint),
    }
