"""ViT and DeiT as classifiers, and Segmenter, whose encoder and decoder are made of their blocks."""

from dataclasses import replace

from paredown.families.common import (
    LABELS,
    TOWER_DIMS,
    attributes,
    block_weights,
    linear,
    norms,
    patches,
    plain_mlp,
    scoped,
)
from paredown.family import Branch, Family, Tower

_DIMS = TOWER_DIMS | {"head_dim": replace(TOWER_DIMS["head_dim"], key="")}
_BRANCHES = (
    Branch(
        "attention",
        "heads",
        ("attention",),
        ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "attention.o_proj",
        norm="layernorm_before",
        resize=attributes("num_attention_heads", "head_dim", "scaling"),
    ),
    plain_mlp("layernorm_after"),
)
_STORED = (
    (".layers.", ".encoder.layer."),
    (".q_proj.", ".attention.query."),
    (".k_proj.", ".attention.key."),
    (".v_proj.", ".attention.value."),
    (".o_proj.", ".output.dense."),
    (".mlp.fc1.", ".intermediate.dense."),
    (".mlp.fc2.", ".output.dense."),
)


def _ends(root: str, hidden: str) -> dict[str, str]:
    rows = ("cls_token", "distillation_token", "position_embeddings")
    return {
        **{f"{root}.embeddings.{name}": f"1, ?, {hidden}" for name in rows},
        **linear(f"{root}.embeddings.patch_embeddings.projection", hidden, "?, ?, ?"),
        **norms(f"{root}.layernorm", size=hidden),
    }


def _classifier(kind: str, root: str, extra: int, *heads: str) -> Family:
    """`extra` tokens come before the patches."""
    tower = Tower(
        "vision",
        f"{root}.layers",
        "num_hidden_layers",
        block_weights(_BRANCHES, ""),
        _BRANCHES,
        norm=f"{root}.layernorm",
        tokens=lambda config: patches(config) + extra,
    )
    outer = _ends(root, "hidden")
    for head in heads:
        outer |= linear(head, "labels", "hidden")
    dims = _DIMS | {"labels": LABELS}
    return Family("image classification", dims, (tower,), outer, kind=kind, narrows=False, stored=_STORED)


VIT = _classifier("ViTForImageClassification", "vit", 1, "classifier")
DEIT = _classifier("DeiTForImageClassification", "deit", 2, "classifier")
DEIT_WITH_TEACHER = _classifier(
    "DeiTForImageClassificationWithTeacher", "deit", 2, "cls_classifier", "distillation_classifier"
)


def _segmenter_tower(name: str, **settings: object) -> Tower:
    weights = block_weights(_BRANCHES, f"{name}_")
    tower = Tower(name, f"{name}.layers", f"{name}_config.num_hidden_layers", weights, _BRANCHES, scope=f"{name}_")
    return replace(tower, **settings)  # type: ignore[arg-type]


SEGMENTER = Family(
    "segmentation",
    scoped("encoder", _DIMS) | scoped("decoder", _DIMS) | {"labels": LABELS},
    (
        _segmenter_tower("encoder", tokens=lambda config: patches(config.encoder_config) + 1 + config.distilled),
        _segmenter_tower(
            "decoder", follows=("encoder",), tokens=lambda config: patches(config.encoder_config) + config.num_labels
        ),
    ),
    {
        **_ends("encoder", "encoder_hidden"),
        **linear("decoder.projection", "decoder_hidden", "encoder_hidden"),
        "decoder.classes": "1, labels, decoder_hidden",
        **norms("decoder.layernorm", size="decoder_hidden"),
        "decoder.patch_projection.weight": "?, decoder_hidden",
        "decoder.class_projection.weight": "?, decoder_hidden",
        **norms("decoder.mask_norm", size="labels"),
    },
    kind="Segmenter",
    stored=(("encoder.layers.", "encoder.encoder.layer."), *_STORED[1:]),
    narrows=False,
)
