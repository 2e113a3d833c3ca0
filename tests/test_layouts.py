import json
import random
import re
import sys

import layouts
import pytest
import tiktoken
import torch
import toys
from layouts import CHATGLM_TOKENS, INTERNLM2_TOKENS, PUBLISHED, VOCAB
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from paredown import ParedownError
from paredown.checkpoint.layouts import LAYOUTS

MAKE = {"internlm2": layouts.make_internlm2, "chatglm": layouts.make_chatglm}
LOGITS = {"internlm2": layouts.internlm2_logits, "chatglm": layouts.chatglm_logits}
START = {"internlm2": ["<s>"], "chatglm": ["[gMASK]", "<sop>"]}
CHAT_TOKENS = {"internlm2": INTERNLM2_TOKENS, "chatglm": CHATGLM_TOKENS}
CHAT = [{"role": "user", "content": "你好 cat"}, {"role": "assistant", "content": " The owl。"}]
TEXTS = [
    "",
    "The cat's in the garden, and we'LL wait 1234567 days.",
    "你好。小猫在森林里睡觉——饕餮……也在———玩。",
    "def home(animal):\r\n\tif animal:\n        return  homes[animal]   \n\n",
    "Zoë 😀👩‍👩‍👧 ½ e\u0301\u3000\xa0",
    " a space first, and last ",
    "a [UNUSED_TOKEN_1]b",
    "<0x41>",
    "Zqxj",
    *(" " * count + word for count in range(1, 20) for word in ("", "cat")),
]
TEXTS += ["".join(random.Random(seed).choices("".join(TEXTS[:7]), k=30)) for seed in range(200)]

each_layout = pytest.mark.parametrize("kind", MAKE)


def load(kind, folder):
    """The native model in float32, and the published tensors that it has no use for."""
    layout, weights = LAYOUTS[kind], layouts.read_weights(folder)
    config = layout.config(layouts.read_config(folder))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    origins = {name: layout.origin(name, config) for name in model.state_dict()}
    model.load_state_dict({name: take(weights[published]) for name, (published, take) in origins.items()})
    return model, weights.keys() - {origin.name for origin in origins.values()}


def reference_encoder(kind, folder):
    if kind == "internlm2":
        return SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode
    ranks = layouts.train_ranks()
    return tiktoken.Encoding("toy", pat_str=layouts.CHATGLM_PATTERN, mergeable_ranks=ranks, special_tokens={}).encode


def change_tokenizer(folder, **changes):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("internlm2", {}),
        ("internlm2", {"num_key_value_heads": 4, "rope_scaling": None, "num_hidden_layers": 11}),
        ("internlm2", {"num_key_value_heads": 1, "rope_scaling": {"type": "linear", "factor": 4}}),
        ("internlm2", {"max_position_embeddings": 8}),  # past its end, where the dynamic rope sets in
        ("internlm2", {"bias": True, "hidden_size": 48, "num_attention_heads": 6, "rms_norm_eps": 0.01}),
        ("internlm2", {"tie_word_embeddings": True}),
        ("chatglm", {}),
        ("chatglm", {"rope_ratio": 500, "multi_query_group_num": 1, "num_layers": 2, "layernorm_epsilon": 0.01}),
        ("chatglm", {"rope_ratio": 1, "multi_query_attention": False, "add_qkv_bias": False}),
        ("chatglm", {"kv_channels": 8, "num_attention_heads": 6, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_the_native_model_computes_what_the_layout_means(kind, changes, tmp_path):
    folder, ids = MAKE[kind](tmp_path, **changes), toys.random_ids(length=24)
    model, unused = load(kind, folder)
    torch.testing.assert_close(model(ids).logits, LOGITS[kind](folder, ids), atol=1e-4, rtol=1e-4)
    assert unused == {name for name in layouts.read_weights(folder) if re.fullmatch(LAYOUTS[kind].ignored, name)}


@pytest.mark.parametrize(
    ("kind", "native", "parameters"), [("internlm2", "llama", 1_889_110_016), ("chatglm", "glm", 9_483_857_920)]
)
def test_the_published_configs_give_the_published_models(kind, native, parameters, tmp_path):
    LAYOUTS[kind].config(PUBLISHED[kind]).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert (config.model_type, model.num_parameters(), model.dtype) == (native, parameters, torch.bfloat16)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id", "rope_ratio"):
        assert getattr(config, key, None) == PUBLISHED[kind].get(key)
    assert "auto_map" not in config.to_dict()


@each_layout
def test_a_part_of_a_fused_tensor_owns_its_memory_and_needs_the_right_heads(kind, tmp_path):
    config = LAYOUTS[kind].config(layouts.read_config(MAKE[kind](tmp_path)))
    name, take = LAYOUTS[kind].origin("model.layers.3.self_attn.k_proj.weight", config)
    fused = layouts.read_weights(tmp_path)[name]
    keys = take(fused)
    assert keys.is_contiguous() and keys.untyped_storage().nbytes() == keys.nbytes
    with pytest.raises(ParedownError, match=f"{name} has {2 * len(fused)} rows"):
        take(fused.repeat(2, 1))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("chatglm", {"position_encoding_2d": True}, "ChatGLM-6B"),
        ("chatglm", {"padded_vocab_size": 65024}, "ChatGLM2 or ChatGLM3"),
        ("chatglm", {"rmsnorm": False}, "LayerNorm"),
        ("chatglm", {"post_layer_norm": False}, "final norm"),
        ("chatglm", {"add_bias_linear": True}, "add_bias_linear"),
        ("chatglm", {"apply_residual_connection_post_layernorm": True}, "residuals after"),
        ("chatglm", {"fp32_residual_connection": True}, "float32"),
        ("chatglm", {"pre_seq_len": 128}, "prefix tuning"),
        ("chatglm", {"vision_config": {"hidden_size": 1792}}, "images"),
        ("chatglm", {"quantization_bit": 4}, "quantized"),
        ("chatglm", {"ffn_hidden_size": "wide"}, "not valid"),
        ("internlm2", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ("internlm2", {"architectures": ["InternLM2ForRewardModel"]}, "InternLM2ForRewardModel"),
        ("internlm2", {"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ("internlm2", {"num_attention_heads": 24}, "not a multiple"),
    ],
    ids=str,
)
def test_what_the_native_class_cannot_express_is_refused(kind, changes, cause):
    with pytest.raises(ParedownError, match=cause):
        LAYOUTS[kind].config(PUBLISHED[kind] | changes)


@each_layout
def test_a_missing_size_is_not_guessed(kind):
    with pytest.raises(ParedownError, match="has no hidden_size"):
        LAYOUTS[kind].config({key: value for key, value in PUBLISHED[kind].items() if key != "hidden_size"})


@each_layout
@pytest.mark.parametrize("reload", [False, True])
def test_the_tokenizer_matches_the_published_one(kind, reload, tmp_path):
    folder = MAKE[kind](tmp_path / "published")
    files = sorted(folder.iterdir())
    tokenizer, encode = LAYOUTS[kind].tokenizer(folder), reference_encoder(kind, folder)
    assert sorted(folder.iterdir()) == files
    if reload:
        tokenizer.save_pretrained(tmp_path / "saved")
        LAYOUTS[kind].config(layouts.read_config(folder)).save_pretrained(tmp_path / "saved")
        before, tokenizer = tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")
        assert tokenizer.backend_tokenizer.to_str() == before.backend_tokenizer.to_str()
    assert type(tokenizer) is PreTrainedTokenizerFast and len(tokenizer) <= VOCAB
    start = tokenizer.convert_tokens_to_ids(START[kind])
    for text in TEXTS:
        assert tokenizer(text)["input_ids"] == start + encode(text), text
        assert tokenizer.decode(start + encode(text), skip_special_tokens=True) == text
    for index, text in CHAT_TOKENS[kind].items():
        ids = tokenizer.encode(f"a {text} 你好", add_special_tokens=False)
        assert ids == [*encode("a "), index, *encode(" 你好")]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "a  你好"
        assert index in tokenizer.all_special_ids
    assert tokenizer.eos_token_id == tokenizer.pad_token_id == layouts.read_config(folder)["pad_token_id"]
    assert tokenizer.padding_side == "left"
    wanted = {
        "internlm2": ["<s>", "<|im_start|>", "user\n你好 cat", "<|im_end|>", "\n", "<|im_start|>", "assistant\n"],
        "chatglm": ["[gMASK]", "<sop>", "<|user|>", "\n你好 cat", "<|assistant|>"],
    }[kind]
    known = {text: [index] for index, text in ({1: "<s>"} | CHAT_TOKENS[kind]).items()}
    chat = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    assert chat == [index for part in wanted for index in known.get(part) or encode(part)]


def test_nul_keeps_its_own_piece(tmp_path):
    tokenizer = LAYOUTS["internlm2"].tokenizer(layouts.make_internlm2(tmp_path))
    pieces = [piece.piece for piece in ModelProto.FromString((tmp_path / "tokenizer.model").read_bytes()).pieces]
    assert tokenizer.encode("\0") == [1, pieces.index("\0")]
    assert tokenizer.decode(tokenizer.encode("a\0b")) == "<s>a\0b"


def test_a_base_model_has_no_chat_tokens_and_may_end_its_texts(tmp_path):
    layouts.make_internlm2(tmp_path)
    settings = {"add_bos_token": False, "add_eos_token": True, "eos_token": {"content": "</s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, text = LAYOUTS["internlm2"].tokenizer(tmp_path), "<|im_start|>[UNUSED_TOKEN_9]"
    assert tokenizer.encode(text) == [*reference_encoder("internlm2", tmp_path)(text), 2]
    assert tokenizer.encode("<s></s>", add_special_tokens=False) == [1, 2]
    assert tokenizer.chat_template is None


def test_replaced_pieces_that_are_listed_past_the_embeddings_are_left_out(tmp_path):
    again = {VOCAB + n: f"[UNUSED_TOKEN_{4 + n}]" for n in range(6)}
    layouts.make_internlm2(tmp_path)
    change_tokenizer(tmp_path, added_tokens_decoder=layouts.added_tokens(INTERNLM2_TOKENS | again))
    assert len(LAYOUTS["internlm2"].tokenizer(tmp_path)) == VOCAB


@each_layout
def test_a_template_in_a_file_of_its_own_comes_first(kind, tmp_path):
    (MAKE[kind](tmp_path) / "chat_template.jinja").write_text("{{ messages[1].content }}")
    assert LAYOUTS[kind].tokenizer(tmp_path).apply_chat_template(CHAT, tokenize=False) == " The owl。"


@each_layout
@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_or_damaged_tokenizer_file_is_refused(kind, file, content, tmp_path):
    (MAKE[kind](tmp_path) / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(ParedownError, match=file):
        LAYOUTS[kind].tokenizer(tmp_path)


@each_layout
@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"added_tokens_decoder": layouts.added_tokens({900: "<far>"})}, "the id 900"), ({"pad_token": "<new>"}, "no id")],
)
def test_a_token_never_gets_another_id_than_the_published_one(kind, changes, cause, tmp_path):
    change_tokenizer(MAKE[kind](tmp_path), **changes)
    with pytest.raises(ParedownError, match=cause):
        LAYOUTS[kind].tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("spec", "setting", "value", "cause"),
    [
        ("normalizer_spec", "add_dummy_prefix", True, "adds a space"),
        ("normalizer_spec", "remove_extra_whitespaces", True, "normalizes"),
        ("trainer_spec", "byte_fallback", False, "no byte fallback"),
        ("trainer_spec", "model_type", "UNIGRAM", "not a BPE model"),
    ],
)
def test_another_kind_of_sentencepiece_model_is_refused(spec, setting, value, cause, tmp_path):
    file = layouts.make_internlm2(tmp_path) / "tokenizer.model"
    model = ModelProto.FromString(file.read_bytes())
    model.MergeFrom(ModelProto(**{spec: {setting: value}}))
    file.write_bytes(model.SerializeToString())
    with pytest.raises(ParedownError, match=cause):
        LAYOUTS["internlm2"].tokenizer(tmp_path)


@pytest.mark.parametrize("module", ["sentencepiece.sentencepiece_model_pb2", "google.protobuf.message"])
def test_a_missing_extra_is_met_with_the_command_that_installs_it(module, tmp_path, monkeypatch):
    layouts.make_internlm2(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ParedownError, match=re.escape('pip install "paredown[all]"')):
        LAYOUTS["internlm2"].tokenizer(tmp_path)
