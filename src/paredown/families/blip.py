"""BLIP: a vision tower, and one or two BERTs that attend to the tower before them. The BERTs share one config."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from paredown.families.clip import VOCAB, encoder_tower
from paredown.families.common import HEADS_FILL_STREAM, TOWER_DIMS, block_weights, linear, norms, patches, scoped
from paredown.family import Branch, Dim, Family, Rule, Tower


def _attend(module: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """The stock vision attention takes its head size from the stream's width, so it cannot be resized."""
    parts = module.qkv(hidden_states).unflatten(-1, (3, module.num_heads, -1))
    queries, keys, values = (part.transpose(1, 2) for part in parts.unbind(2))
    weights = ((queries * keys.shape[-1] ** -0.5) @ keys.mT).softmax(-1)
    return module.projection((module.dropout(weights) @ values).transpose(1, 2).flatten(2)), weights


def _resize_vision(module: Any, heads: int, size: int) -> None:
    vars(module).update(num_heads=heads, head_dim=size, forward=partial(_attend, module))


def _resize_text(module: Any, heads: int, size: int) -> None:
    vars(module).update(num_attention_heads=heads, attention_head_size=size, all_head_size=heads * size)


def _attention(name: str, dim: str, module: str) -> Branch:
    readers, output = tuple(f"{module}.self.{part}" for part in ("query", "key", "value")), f"{module}.output.dense"
    norm = f"{module}.output.LayerNorm"
    return Branch(name, dim, (f"{module}.self", output), readers, output, sum_norm=norm, resize=_resize_text)


_VISION = encoder_tower(
    "vision",
    Branch(
        "attention",
        "heads",
        ("self_attn",),
        ("self_attn.qkv",),
        "self_attn.projection",
        norm="layer_norm1",
        resize=_resize_vision,
    ),
    tokens=lambda config: patches(config.vision_config) + 1,
)
_TEXT_BRANCHES = (
    _attention("attention", "heads", "attention"),
    _attention("cross-attention", "cross_heads", "crossattention"),
    Branch(
        "mlp",
        "mlp",
        ("intermediate", "output.dense"),
        ("intermediate.dense",),
        "output.dense",
        sum_norm="output.LayerNorm",
    ),
)
_CROSS_DIMS = {
    "cross_heads": Dim("cross_heads", "heads of cross-attention", True, None, lambda c: c.num_attention_heads),
    "cross_head_dim": replace(TOWER_DIMS["head_dim"], field="cross_head_dim", meaning="width of one of those"),
}
_DIMS = scoped("vision") | scoped("text", TOWER_DIMS | _CROSS_DIMS) | {"vocab": VOCAB}
_ONE_SIZE = Rule(
    lambda s, _: (
        "cross_heads" not in s or (s["cross_heads"], s["cross_head_dim"]) == (s["num_attention_heads"], s["head_dim"])
    ),
    "cross-attention must have the heads of self-attention",
)
_DECODER, _HEAD = "text_decoder.bert", "text_decoder.cls.predictions"
_WRITES = {
    **linear(f"{_HEAD}.transform.dense", "?", "text_hidden"),
    **norms(f"{_HEAD}.transform.LayerNorm", size="?"),
    **linear(f"{_HEAD}.decoder", "vocab", "text_hidden"),
    f"{_HEAD}.bias": "vocab",
}


def _blip(kind: str, task: str, berts: dict[str, str], heads: dict[str, str]) -> Family:
    """`berts` has the module of each text tower, in the order in which they run."""
    towers = [_VISION]
    outer = {
        "vision_model.embeddings.class_embedding": "1, 1, vision_hidden",
        "vision_model.embeddings.position_embedding": "1, ?, vision_hidden",
        **linear("vision_model.embeddings.patch_embedding", "vision_hidden", "?, ?, ?"),
        **norms("vision_model.post_layernorm", size="vision_hidden"),
    }
    for name, root in berts.items():
        blocks, weights = f"{root}.encoder.layer", block_weights(_TEXT_BRANCHES, "text_")
        follows, depth = tuple(tower.name for tower in towers), "text_config.num_hidden_layers"
        towers.append(Tower(name, blocks, depth, weights, _TEXT_BRANCHES, scope="text_", follows=follows))
        outer[f"{root}.embeddings.word_embeddings.weight"] = "vocab, text_hidden"
        outer[f"{root}.embeddings.position_embeddings.weight"] = "?, text_hidden"
        outer |= norms(f"{root}.embeddings.LayerNorm", size="text_hidden")
    return Family(task, _DIMS, tuple(towers), outer | heads, (HEADS_FILL_STREAM, _ONE_SIZE), kind=kind, narrows=False)


BLIP_CAPTIONS = _blip("BlipForConditionalGeneration", "captioning", {"text": _DECODER}, _WRITES)
BLIP_QUESTIONS = _blip(
    "BlipForQuestionAnswering", "visual questions", {"question": "text_encoder", "answer": _DECODER}, _WRITES
)
BLIP_RETRIEVAL = _blip(
    "BlipForImageTextRetrieval",
    "retrieval with matching",
    {"text": "text_encoder"},
    linear("vision_proj", "?", "vision_hidden")
    | linear("text_proj", "?", "text_hidden")
    | linear("itm_head", "2", "text_hidden"),
)
BLIP_PAIR = _blip(
    "BlipForImagePairs",
    "image pairs",
    {"text": "text_encoder"},
    {"sides": "2, 1, vision_hidden"} | linear("pair_head.0", "?", "text_hidden") | linear("pair_head.2", "2", "?"),
)
