"""A tiny model of every supported family. To add a family, add its line here."""

import torch
import toys
from transformers import AutoConfig

from paredown.families import FAMILIES
from paredown.tasks import TASKS

_COMMON = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "vocab_size": toys.VOCAB,
    "max_position_embeddings": 200,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_ROTARY = {"intermediate_size": 128, "num_key_value_heads": 2}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 8}
_GEMMA = _ROTARY | _SLIDING | {"query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0}
SETTINGS = {
    "llama": _ROTARY | {"tie_word_embeddings": True},
    "llama, with biases": _ROTARY | {"mlp_bias": True, "attention_bias": True},
    "mistral": _ROTARY | {"sliding_window": 5},
    "qwen2": _ROTARY,
    "qwen3": _ROTARY | _SLIDING | {"use_sliding_window": True, "tie_word_embeddings": True},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": _ROTARY | {"original_max_position_embeddings": 200},
    "glm": _ROTARY | {"head_dim": 8},
    "glm4": _ROTARY | {"head_dim": 8},
    "gpt2": {"n_inner": 128},
    "bert": {"intermediate_size": 128, "num_labels": 6},
    "distilbert": {"hidden_dim": 128, "num_labels": 6},
}


def make(name, **changes):
    """Its biases and gains are random too: at their initial values, a wrong cut of them would not show."""
    model_type = name.split(",")[0]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON | SETTINGS[name] | changes)
    model = TASKS[FAMILIES[model_type].task].loader.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model
