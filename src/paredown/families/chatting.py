"""Chat models that see: a vision tower, an aligner, and a Llama that reads the image as tokens. Janus also draws."""

import copy
from dataclasses import replace
from typing import Any

from paredown.errors import ParedownError
from paredown.families.clip import ATTENTION, encoder_tower
from paredown.families.common import HEADS_DIVIDE_STREAM, HEADS_FILL_STREAM, linear, norms, patches, scoped
from paredown.families.decoders import LLAMA
from paredown.family import Branch, Bridge, Dim, Family, Rule

_TEXT_DIMS = {name.removeprefix("text_"): dim for name, dim in scoped("text", LLAMA.dims).items()}
_DIMS = scoped("vision") | _TEXT_DIMS
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")
_RULES = (
    Rule(lambda s, c: "vocab_size" in s or HEADS_FILL_STREAM.holds(s, c), HEADS_FILL_STREAM.reason),
    Rule(lambda s, c: "vocab_size" not in s or HEADS_DIVIDE_STREAM.holds(s, c), HEADS_DIVIDE_STREAM.reason),
)


def _chatting(
    kind: str,
    task: str,
    vision: str,
    text: str,
    weights: dict[str, str],
    bridges: tuple[Bridge, ...] = (),
    dims: dict[str, Dim] = _DIMS,
    attention: Branch = ATTENTION,
    output: str = "",
    **settings: Any,
) -> Family:
    """`vision` and `text` are the towers' modules."""
    seeing = encoder_tower("vision", attention, root=vision, output=vision + output, tokens=_image_tokens)
    writing = replace(
        LLAMA.towers[0],
        blocks=f"{text}.layers",
        depth="text_config.num_hidden_layers",
        per_layer=("text_config.layer_types",),
        norm=f"{text}.norm",
        follows=("vision",),
        root=text,
    )
    outer = {
        **linear(f"{vision}.embeddings.patch_embedding", "vision_hidden", "?, ?, ?"),
        f"{vision}.embeddings.position_embedding.weight": "?, vision_hidden",
        **norms(f"{vision}.post_layernorm", size="vision_hidden"),
        f"{text}.embed_tokens.weight": "vocab, hidden",
        f"{text}.norm.weight": "hidden",
        "lm_head.weight": "vocab, hidden",
    }
    for bridge in bridges:
        outer |= linear(bridge.first, bridge.dim, "hidden" if bridge.reads else "?")
        outer |= linear(bridge.second, "?" if bridge.reads else "hidden", bridge.dim)
    dims = dims | dict.fromkeys((bridge.dim for bridge in bridges), _DIMS["hidden"])
    towers = replace(seeing, blocks=f"{vision}.encoder.layers"), writing
    return Family(task, dims, towers, outer | weights, _RULES, kind=kind, bridges=bridges, **settings)


def _image_tokens(config: Any) -> int:
    return patches(config.vision_config) + (config.vision_config.model_type == "clip_vision_model")


def _checked(config: Any) -> Any:
    if (kind := config.text_config.model_type) not in _LIKE_LLAMA:
        raise ParedownError(
            f"The language model in this {config.model_type} is a {kind}. It must be one of {', '.join(_LIKE_LLAMA)}."
        )
    config = copy.deepcopy(config)
    if "_pad_token_id" in vars(config):  # Idefics3's default is no token of SmolVLM's
        config._pad_token_id = config.text_config.pad_token_id
    return config


def _live_llava(published: Any) -> Any:
    """LLaVA reads its vision tower before the last block, and never calls a pooling head."""
    config = _checked(published)
    vision, layer = config.vision_config, config.vision_feature_layer
    if vision.model_type not in ("clip_vision_model", "siglip_vision_model") or not isinstance(layer, int):
        raise ParedownError("Of LLaVA, only models that read one layer of a CLIP or SigLIP tower are supported.")
    vision.num_hidden_layers, config.vision_feature_layer = layer % (vision.num_hidden_layers + 1), -1
    if vision.model_type == "siglip_vision_model":
        vision.vision_use_head = False
    return config


def _live_janus(published: Any) -> Any:
    config = _checked(published)
    if (config.vision_config.depth, config.vq_config.num_hidden_layers) != (2, 2):
        raise ParedownError("Of Janus, only models whose aligners have two layers are supported, as published.")
    return config


def _write_janus_width(config: Any, size: int) -> None:
    config.vision_config.projection_dim = config.vq_config.projection_dim = size
    config.vq_config.image_token_embed_dim = size


def _write_mlp_ratio(config: Any, size: int) -> None:
    """The width is the ratio's product with the stream's, rounded down."""
    hidden = config.vision_config.hidden_size
    config.vision_config.mlp_ratio = (size + 0.5 * (int(hidden * (size / hidden)) < size)) / hidden


def _resize_janus(module: Any, heads: int, size: int) -> None:
    vars(module).update(num_heads=heads, head_dim=size, embed_dim=heads * size, scale=size**-0.5)


IDEFICS3 = _chatting(
    "Idefics3ForConditionalGeneration",
    "talking",
    "model.vision_model",
    "model.text_model",
    {"model.connector.modality_projection.proj.weight": "hidden, ?"},
    aligner="model.connector",
    live=_checked,
)
LLAVA = _chatting(
    "LlavaForConditionalGeneration",
    "talking",
    "model.vision_tower",
    "model.language_model",
    {"model.vision_tower.embeddings.class_embedding": "vision_hidden"}
    | norms("model.vision_tower.pre_layrnorm", size="vision_hidden"),
    (Bridge("aligner", "model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"),),
    output=".encoder",
    aligner="model.multi_modal_projector",
    live=_live_llava,
    unused=r"vision_tower\.(vision_model\.)?(encoder\.layers|head)\.",
    stored=(
        ("", ""),
        ("model.language_model.", "language_model.model."),
        ("lm_head.", "language_model.lm_head."),
        ("model.vision_tower.", "vision_tower.vision_model."),
        ("model.multi_modal_projector.", "multi_modal_projector."),
    ),
)
JANUS = _chatting(
    "JanusForConditionalGeneration",
    "drawing",
    "model.vision_model",
    "model.language_model",
    {"model.generation_embeddings.weight": "?, ?"},
    (
        Bridge("aligner", "model.aligner.fc1", "model.aligner.hidden_layers.0"),
        Bridge("code_aligner", "model.generation_aligner.fc1", "model.generation_aligner.hidden_layers.0"),
        Bridge("code_head", "model.generation_head.proj_out", "model.generation_head.vision_head", reads=True),
    ),
    _DIMS
    | {
        "hidden": replace(_DIMS["hidden"], write=_write_janus_width),
        "vision_mlp": replace(
            _DIMS["vision_mlp"],
            key=None,
            default=lambda config: int(config.vision_config.hidden_size * config.vision_config.mlp_ratio),
            write=_write_mlp_ratio,
        ),
    },
    replace(ATTENTION, output="self_attn.projection_layer", resize=_resize_janus),
    aligner="model.aligner",
    frozen="model.vqmodel",
    live=_live_janus,
)
