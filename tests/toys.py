"""Tiny models, a tokenizer and text, all built on the spot."""

import itertools
import json
import random
import string
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import BertTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Qwen2Tokenizer

from paredown.data.samples import Sample
from paredown.families import FAMILIES
from paredown.hardware import choose_hardware
from paredown.structure import Structure
from paredown.tasks import TASKS

TASK = TASKS["language"]
CPU = choose_hardware("cpu", "float32")
VOCAB = 320
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Keeps a whole job on a toy to a second or so.
QUICK = {"seq_len": 64, "eval_tokens": 256, "own_tokens": 256, "quiet": True, "device": "cpu", "dtype": "float32"}

HOMES = {"cat": "garden", "dog": "yard", "fox": "forest", "owl": "barn", "bee": "meadow", "eel": "river"}


def sentences(count, seed=0):
    """Text with something to learn: each animal has its own home."""
    rng = random.Random(seed)
    animals = rng.choices(list(HOMES), k=count)
    verbs = rng.choices(["sleeps", "hides", "plays", "waits"], k=count)
    return [f"The {a} {v} in the {HOMES[a]} on day {rng.randrange(1000)}." for a, v in zip(animals, verbs, strict=True)]


def make_tokenizer(seed=0, template=TEMPLATE, size=VOCAB):
    """Its pad token is its end token, as in many published models."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(300, seed), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def make_qwen_tokenizer():
    """transformers reads the tokenizer of every qwen2 folder in Qwen's own way."""
    spec = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    named = dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|end|>")
    return Qwen2Tokenizer(vocab=spec["vocab"], merges=list(map(tuple, spec["merges"])), **named)


def make_glm_tokenizer():
    """llama.cpp's converter looks for these two tokens."""
    tokenizer = make_tokenizer(size=VOCAB - 2)
    tokenizer.add_tokens(["<|endoftext|>", "<|user|>"], special_tokens=True)
    return tokenizer


def make_wordpiece():
    letters = [prefix + letter for letter in string.ascii_lowercase + string.digits + ".?" for prefix in ("", "##")]
    words = sorted({word for text in sentences(300) for word in text.lower()[:-1].split() if len(word) > 1})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *reversed(words)][:VOCAB]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def make_sentencepiece():
    """As Llama 2's: a start token, spaces that belong to the next word, and a template with no generation prompt."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["</s>", "<s>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=special, initial_alphabet=list(string.printable))
    tokenizer.train_from_iterator(sentences(300), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = (
        "<s>{% for m in messages %}"
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}"
    )
    names = dict(zip(("eos_token", "bos_token", "unk_token"), special, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **names)


def make_llama(seed=0, **changes):
    settings = {
        "num_hidden_layers": 4,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 128,
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**settings | changes)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def teach(model, tokenizer, steps=150):
    ids = torch.tensor(tokenizer("\n".join(sentences(3000)))["input_ids"])
    rows = ids[: len(ids) // 64 * 64].view(-1, 64)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (8,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def save(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def structure_of(model):
    return Structure(FAMILIES[model.config.model_type], model)


def random_samples(lengths, seed=0):
    rng = random.Random(seed)
    return [Sample(tuple(rng.choices(range(VOCAB), k=length)), (True,) * length) for length in lengths]


def random_ids(rows=2, length=12):
    return torch.tensor([sample.ids for sample in random_samples([length] * rows)])


def same_weights(one, other):
    first, second = one.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def even_clock(monkeypatch, tick=0.1):
    """On a machine that slows down, a timed run stops early, and its recorded command then trains for longer."""
    clock = SimpleNamespace(monotonic=itertools.count(0, tick).__next__)
    for module in ("work", "training", "classifying"):
        monkeypatch.setattr(f"paredown.commands.{module}.time", clock)
    monkeypatch.setattr("paredown.training.fit.time", clock)
