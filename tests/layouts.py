"""Tiny checkpoints in the published layouts of InternLM2.5 and GLM-4, and what each layout computes."""

import base64
import io
import json
from functools import cache

import sentencepiece
import torch
import toys
from safetensors.torch import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from torch.nn.functional import linear, silu
from transformers.convert_slow_tokenizer import bytes_to_unicode

PUBLISHED = {
    "internlm2": {  # internlm/internlm2_5-1_8b
        "architectures": ["InternLM2ForCausalLM"],
        "attn_implementation": "eager",
        "auto_map": {
            "AutoConfig": "configuration_internlm2.InternLM2Config",
            "AutoModel": "modeling_internlm2.InternLM2ForCausalLM",
            "AutoModelForCausalLM": "modeling_internlm2.InternLM2ForCausalLM",
        },
        "bias": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_act": "silu",
        "hidden_size": 2048,
        "initializer_range": 0.02,
        "intermediate_size": 8192,
        "max_position_embeddings": 32768,
        "model_type": "internlm2",
        "num_attention_heads": 16,
        "num_hidden_layers": 24,
        "num_key_value_heads": 8,
        "pad_token_id": 2,
        "pretraining_tp": 1,
        "rms_norm_eps": 1e-05,
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
        "rope_theta": 1000000,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "use_cache": True,
        "vocab_size": 92544,
    },
    "chatglm": {  # THUDM/glm-4-9b-chat-1m
        "_name_or_path": "THUDM/glm-4-9b-chat-1m",
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "architectures": ["ChatGLMModel"],
        "attention_dropout": 0.0,
        "attention_softmax_in_fp32": True,
        "attn_implementation": "sdpa",
        "auto_map": {
            "AutoConfig": "configuration_chatglm.ChatGLMConfig",
            "AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration",
            "AutoModelForCausalLM": "modeling_chatglm.ChatGLMForConditionalGeneration",
            "AutoModelForSeq2SeqLM": "modeling_chatglm.ChatGLMForConditionalGeneration",
            "AutoModelForSequenceClassification": "modeling_chatglm.ChatGLMForSequenceClassification",
        },
        "bias_dropout_fusion": True,
        "eos_token_id": [151329, 151336, 151338],
        "ffn_hidden_size": 13696,
        "fp32_residual_connection": False,
        "hidden_dropout": 0.0,
        "hidden_size": 4096,
        "kv_channels": 128,
        "layernorm_epsilon": 1.5625e-07,
        "model_type": "chatglm",
        "multi_query_attention": True,
        "multi_query_group_num": 4,
        "num_attention_heads": 32,
        "num_hidden_layers": 40,
        "num_layers": 40,
        "original_rope": True,
        "pad_token_id": 151329,
        "padded_vocab_size": 151552,
        "post_layer_norm": True,
        "rmsnorm": True,
        "rope_ratio": 10000,
        "seq_length": 1048576,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.44.0",
        "use_cache": True,
    },
}

VOCAB = 512  # rows of either embedding
# InternLM2's take over the last pieces. GLM-4's follow the ranks, and leave some rows unused.
INTERNLM2_TOKENS = dict(
    enumerate(
        ["<|plugin|>", "<|interpreter|>", "<|action_end|>", "<|action_start|>", "<|im_end|>", "<|im_start|>"], VOCAB - 6
    )
)
CHATGLM_RANKS = 480
CHATGLM_TOKENS = dict(
    enumerate(
        [
            *("<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
            *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
            *("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"),
        ],
        CHATGLM_RANKS,
    )
)
CHATGLM_PATTERN = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_INTERNLM2_TEMPLATE = (
    "<s>{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in GLM-4, nothing closes a turn: the model ends its answer by opening the next one.
_CHATGLM_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_TEXT = toys.sentences(200) + 20 * [
    "你好。小猫在花园里睡觉。小狗在院子里玩。",
    "狐狸住在森林里、蜜蜂住在草地上。",
    "def home(animal):\n    if animal:\n        return homes[animal]\n\n",
]


def make_internlm2(folder, **changes):
    config = PUBLISHED["internlm2"] | {
        "num_hidden_layers": 4,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 128,
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
    }
    config |= changes
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    fused = (heads + 2 * config["num_key_value_heads"]) * (hidden // heads)
    layer = {
        "attention_norm.weight": (hidden,),
        "attention.wqkv.weight": (fused, hidden),
        "attention.wo.weight": (hidden, hidden),
        "ffn_norm.weight": (hidden,),
        "feed_forward.w1.weight": (width, hidden),
        "feed_forward.w2.weight": (hidden, width),
        "feed_forward.w3.weight": (width, hidden),
    }
    if config["bias"]:
        layer |= {"attention.wqkv.bias": (fused,), "attention.wo.bias": (hidden,)}
    shapes = {f"model.layers.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {"model.tok_embeddings.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["output.weight"] = (config["vocab_size"], hidden)
    tokenizer = {
        "added_tokens_decoder": added_tokens({0: "<unk>", 1: "<s>", 2: "</s>"} | INTERNLM2_TOKENS),
        "additional_special_tokens": list(INTERNLM2_TOKENS.values()),
        "auto_map": {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
        "bos_token": "<s>",
        "chat_template": _INTERNLM2_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "eos_token": "</s>",
        "pad_token": "</s>",
        "tokenizer_class": "InternLM2Tokenizer",
        "unk_token": "<unk>",
    }
    generation = {"bos_token_id": 1, "eos_token_id": [2, VOCAB - 2], "pad_token_id": 2}
    return _publish(folder, config, _random_weights(shapes), generation, tokenizer, _train_pieces())


def make_chatglm(folder, **changes):
    """The number of layers may be given as `num_layers` or as `num_hidden_layers`: the published config has both."""
    ids = {text: index for index, text in CHATGLM_TOKENS.items()}
    ends = {
        "eos_token_id": [ids["<|endoftext|>"], ids["<|user|>"], ids["<|observation|>"]],
        "pad_token_id": ids["<|endoftext|>"],
    }
    layers = changes.get("num_layers", changes.get("num_hidden_layers", 4))
    config = PUBLISHED["chatglm"] | {
        "num_layers": layers,
        "num_hidden_layers": layers,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "multi_query_group_num": 2,
        "kv_channels": 16,
        "ffn_hidden_size": 128,
        "padded_vocab_size": VOCAB,
        "seq_length": 256,
    }
    config |= ends | changes
    hidden, width, size = config["hidden_size"], config["ffn_hidden_size"], config["kv_channels"]
    heads = config["num_attention_heads"]
    fused = (heads + 2 * (config["multi_query_group_num"] if config["multi_query_attention"] else heads)) * size
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attention.query_key_value.weight": (fused, hidden),
        "self_attention.dense.weight": (hidden, heads * size),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.dense_h_to_4h.weight": (2 * width, hidden),
        "mlp.dense_4h_to_h.weight": (hidden, width),
    }
    if config["add_qkv_bias"]:
        layer["self_attention.query_key_value.bias"] = (fused,)
    shapes = {f"transformer.encoder.layers.{n}.{name}": layer[name] for n in range(layers) for name in layer}
    shapes |= {
        "transformer.embedding.word_embeddings.weight": (config["padded_vocab_size"], hidden),
        "transformer.encoder.final_layernorm.weight": (hidden,),
        "transformer.output_layer.weight": (config["padded_vocab_size"], hidden),
    }
    weights = _random_weights(shapes)
    weights["transformer.rotary_pos_emb.inv_freq"] = 10000 ** -(torch.arange(0, size // 2, 2) / (size // 2))
    tokenizer = {
        "added_tokens_decoder": added_tokens(CHATGLM_TOKENS),
        "additional_special_tokens": list(ids),
        "auto_map": {"AutoTokenizer": ["tokenization_chatglm.ChatGLM4Tokenizer", None]},
        "chat_template": _CHATGLM_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "do_lower_case": False,
        "eos_token": "<|endoftext|>",
        "model_max_length": config["seq_length"],
        "pad_token": "<|endoftext|>",
        "padding_side": "left",
        "remove_space": False,
        "tokenizer_class": "ChatGLM4Tokenizer",
    }
    generation = ends | {"do_sample": True, "temperature": 0.8, "top_p": 0.8, "max_length": config["seq_length"]}
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in train_ranks().items())
    return _publish(folder, config, weights, generation, tokenizer, ranks)


def added_tokens(texts):
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": True}
    return {str(index): {"content": text} | flags for index, text in texts.items()}


@cache
def _train_pieces():
    """As InternLM2's: the text is taken as it is, NUL is a piece, and the user-defined pieces come last."""
    defined = ["——", "……", *(f"[UNUSED_TOKEN_{n}]" for n in range(10))]
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXT),
        model_writer=file,
        model_type="bpe",
        vocab_size=VOCAB - len(defined) - 1,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    model = ModelProto.FromString(file.getvalue())
    model.pieces.add(piece="\0", score=-VOCAB)
    for text in defined:
        model.pieces.add(piece=text, score=0, type=ModelProto.SentencePiece.USER_DEFINED)
    return model.SerializeToString()


@cache
def train_ranks():
    """The bytes of each token, and its rank."""
    tokenizer = Tokenizer(models.BPE())
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(CHATGLM_PATTERN), behavior="isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytewise])
    trainer = trainers.BpeTrainer(
        vocab_size=CHATGLM_RANKS - 1, initial_alphabet=bytewise.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(_TEXT, trainer)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.get, tokenizer.id_to_token(rank))) for rank in range(CHATGLM_RANKS - 1)]
    return {token: rank for rank, token in enumerate([*tokens, b"Zqxj"])}  # no merge leads to the last one


def _random_weights(shapes):
    """Norms differ from one another, so that mixing two of them up changes the logits."""
    generator = torch.Generator().manual_seed(0)
    return {name: 0.15 * torch.randn(shape, generator=generator) + ("norm" in name) for name, shape in shapes.items()}


def _publish(folder, config, weights, generation, tokenizer, vocabulary):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.to(getattr(torch, config["torch_dtype"])) for name, tensor in weights.items()}
    places = {name: f"model-0000{1 + 2 * n // len(weights)}-of-00002.safetensors" for n, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == shard}, folder / shard, {"format": "pt"})
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())}, "weight_map": places}
    files = {"config": config, "generation_config": generation, "tokenizer_config": tokenizer}
    for name, content in (files | {"model.safetensors.index": index}).items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    (folder / "tokenizer.model").write_bytes(vocabulary)
    for part in ("configuration", "modeling", "tokenization"):
        (folder / f"{part}_{config['model_type']}.py").write_text('raise RuntimeError("The bundled code was run.")\n')
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


def read_weights(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def internlm2_logits(folder, ids):
    """In float32, straight from the published tensors. `ids` is (batch, length)."""
    config, weights = read_config(folder), {name: tensor.float() for name, tensor in read_weights(folder).items()}
    heads, groups, eps = config["num_attention_heads"], config["num_key_value_heads"], config["rms_norm_eps"]
    size, length = config["hidden_size"] // heads, ids.shape[1]
    base, positions, scaling = config["rope_theta"], torch.arange(length), config["rope_scaling"] or {"type": None}
    if scaling["type"] == "linear":
        positions = positions / scaling["factor"]
    elif scaling["type"] == "dynamic" and (excess := length / config["max_position_embeddings"] - 1) > 0:
        base *= (1 + scaling["factor"] * excess) ** (size / (size - 2))
    turns = _turns(positions, base, size)

    def rotate(x):  # channel i pairs with channel i + size / 2
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    x = weights["model.tok_embeddings.weight"][ids]
    for n in range(config["num_hidden_layers"]):
        w = _under(weights, f"model.layers.{n}.")
        fused = _project(_norm(x, w["attention_norm.weight"], eps), w, "attention.wqkv")
        fused = fused.view(*ids.shape, groups, heads // groups + 2, size)  # in a group: its queries, a key, a value
        q, k, v = fused[..., :-2, :].flatten(2, 3), fused[..., -2, :], fused[..., -1, :]
        x = x + _project(_attend(rotate(q), rotate(k), v), w, "attention.wo")
        y = _norm(x, w["ffn_norm.weight"], eps)
        y = silu(_project(y, w, "feed_forward.w1")) * _project(y, w, "feed_forward.w3")
        x = x + _project(y, w, "feed_forward.w2")
    head = "model.tok_embeddings" if config["tie_word_embeddings"] else "output"
    return _project(_norm(x, weights["model.norm.weight"], eps), weights, head)


def chatglm_logits(folder, ids):
    """In float32, straight from the published tensors. `ids` is (batch, length)."""
    config, weights = read_config(folder), {name: tensor.float() for name, tensor in read_weights(folder).items()}
    heads, size, eps = config["num_attention_heads"], config["kv_channels"], config["layernorm_epsilon"]
    turns = _turns(torch.arange(ids.shape[1]), 10000 * config["rope_ratio"], size // 2)

    def rotate(x):  # only the first half of a head turns, and in it each channel pairs with its neighbour
        first, rest = x.chunk(2, -1)
        turned = torch.complex(first[..., 0::2], first[..., 1::2]) * turns
        return torch.cat([torch.view_as_real(turned).flatten(-2), rest], -1)

    x = weights["transformer.embedding.word_embeddings.weight"][ids]
    for n in range(config["num_layers"]):
        w = _under(weights, f"transformer.encoder.layers.{n}.")
        fused = _project(_norm(x, w["input_layernorm.weight"], eps), w, "self_attention.query_key_value")
        fused = fused.view(*ids.shape, -1, size)  # all queries, all keys, all values
        q, (k, v) = fused[:, :, :heads], fused[:, :, heads:].chunk(2, 2)
        x = x + _project(_attend(rotate(q), rotate(k), v), w, "self_attention.dense")
        gate, up = _project(_norm(x, w["post_attention_layernorm.weight"], eps), w, "mlp.dense_h_to_4h").chunk(2, -1)
        x = x + _project(silu(gate) * up, w, "mlp.dense_4h_to_h")
    x = _norm(x, weights["transformer.encoder.final_layernorm.weight"], eps)
    return _project(x, weights, "transformer.output_layer")


def _under(weights, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _project(x, weights, name):
    return linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _norm(x, weight, eps):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _turns(positions, base, channels):
    """(length, 1, channels / 2) complex numbers of length one."""
    return torch.exp(1j * positions[:, None, None] * float(base) ** -(torch.arange(0, channels, 2) / channels))


def _attend(q, k, v):
    """Each is (batch, length, heads, size). Neighbouring query heads share a key and a value."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)
