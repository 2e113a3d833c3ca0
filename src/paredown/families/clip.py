"""CLIP and SigLIP: a tower for images and one for texts, whose embeddings are compared."""

from dataclasses import replace
from typing import Any

from paredown.families.common import (
    DIMS,
    HEADS_FILL_STREAM,
    attributes,
    block_weights,
    linear,
    norms,
    patches,
    plain_mlp,
    scoped,
)
from paredown.family import Branch, Family, Tower

VOCAB = replace(DIMS["vocab"], field="text_config.vocab_size")
_DIMS = scoped("vision") | scoped("text") | {"vocab": VOCAB}
ATTENTION = Branch(
    "attention",
    "heads",
    ("self_attn",),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    norm="layer_norm1",
    resize=attributes("num_heads", "head_dim", "scale"),
)


def encoder_tower(name: str, attention: Branch = ATTENTION, **settings: Any) -> Tower:
    branches, scope = (attention, plain_mlp("layer_norm2")), f"{name}_"
    blocks, depth = f"{name}_model.encoder.layers", f"{name}_config.num_hidden_layers"
    return Tower(name, blocks, depth, block_weights(branches, scope), branches, scope=scope, **settings)


_ENDS = {
    **linear("vision_model.embeddings.patch_embedding", "vision_hidden", "?, ?, ?"),
    "vision_model.embeddings.position_embedding.weight": "?, vision_hidden",
    **norms("vision_model.post_layernorm", size="vision_hidden"),
    "text_model.embeddings.token_embedding.weight": "vocab, text_hidden",
    "text_model.embeddings.position_embedding.weight": "?, text_hidden",
    **norms("text_model.final_layer_norm", size="text_hidden"),
}
CLIP = Family(
    "retrieval",
    _DIMS,
    (encoder_tower("vision", tokens=lambda config: patches(config.vision_config) + 1), encoder_tower("text")),
    {
        **_ENDS,
        "vision_model.embeddings.class_embedding": "vision_hidden",
        **norms("vision_model.pre_layrnorm", size="vision_hidden"),
        "visual_projection.weight": "?, vision_hidden",
        "text_projection.weight": "?, text_hidden",
        "logit_scale": "",
    },
    (HEADS_FILL_STREAM,),
    kind="CLIPModel",
    narrows=False,
)
_POOL = "vision_model.head"
SIGLIP = Family(
    "retrieval",
    _DIMS | {"vision_pool": replace(_DIMS["vision_mlp"], per_block=False)},
    (
        encoder_tower("vision", pool=_POOL, tokens=lambda config: patches(config.vision_config)),
        encoder_tower("text"),
    ),
    {
        **_ENDS,
        f"{_POOL}.probe": "1, 1, vision_hidden",
        f"{_POOL}.attention.in_proj_weight": "?, vision_hidden",
        f"{_POOL}.attention.in_proj_bias": "?",
        **linear(f"{_POOL}.attention.out_proj", "vision_hidden", "?"),
        **norms(f"{_POOL}.layernorm", size="vision_hidden"),
        **linear(f"{_POOL}.mlp.fc1", "vision_pool", "vision_hidden"),
        **linear(f"{_POOL}.mlp.fc2", "vision_hidden", "vision_pool"),
        **linear("text_model.head", "?", "text_hidden"),
        "logit_scale": "1",
        "logit_bias": "1",
    },
    (HEADS_FILL_STREAM,),
    kind="SiglipModel",
    narrows=False,
)
