"""BERT and DistilBERT with a head that classifies a text. Their norms follow each sum."""

from dataclasses import replace

from paredown.families.common import CLASSIC_DIMS, HEADS_FILL_STREAM, LABELS, block_weights, linear, norms
from paredown.family import Branch, Dim, Family, Tower

_DIMS = CLASSIC_DIMS | {
    "pooled": CLASSIC_DIMS["hidden"],
    "labels": LABELS,
}


def _classifier(root: str, blocks: str, attention: Branch, mlp: Branch, pooler: str, dims: dict[str, Dim]) -> Family:
    weights = block_weights((attention, mlp), "")
    tower = Tower("text", blocks, "num_hidden_layers", weights, (attention, mlp), readers=(pooler, "classifier"))
    outer = {
        f"{root}.embeddings.word_embeddings.weight": "vocab, hidden",
        f"{root}.embeddings.position_embeddings.weight": "positions, hidden",
        f"{root}.embeddings.token_type_embeddings.weight": "segments, hidden",
        **norms(f"{root}.embeddings.LayerNorm"),
        **linear(pooler, "pooled", "hidden"),
        **linear("classifier", "labels", "pooled"),
    }
    return Family("classification", _DIMS | dims, (tower,), outer, rules=(HEADS_FILL_STREAM,))


BERT = _classifier(
    "bert",
    "bert.encoder.layer",
    Branch(
        "attention",
        "heads",
        ("attention.self", "attention.output.dense"),
        ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.output.dense",
        sum_norm="attention.output.LayerNorm",
    ),
    Branch(
        "mlp",
        "mlp",
        ("intermediate", "output.dense"),
        ("intermediate.dense",),
        "output.dense",
        sum_norm="output.LayerNorm",
    ),
    "bert.pooler.dense",
    {"segments": Dim("type_vocab_size", "parts that one input may have")},
)
DISTILBERT = _classifier(
    "distilbert",
    "distilbert.transformer.layer",
    Branch(
        "attention",
        "heads",
        ("attention",),
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        sum_norm="sa_layer_norm",
    ),
    Branch("mlp", "mlp", ("ffn",), ("ffn.lin1",), "ffn.lin2", sum_norm="output_layer_norm"),
    "pre_classifier",
    {"mlp": replace(_DIMS["mlp"], key="hidden_dim")},
)
