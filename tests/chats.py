"""Tiny chat models that see, with processors and templates in the manner of the published ones."""

import random

import pictures
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil

from paredown.data.subjects import QUESTIONS

NAMES = ["smolvlm", "llava", "janus"]
QUICK = pictures.QUICK | {"caption_prompt": "what is it?"}
SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SPECIAL += ["<image_placeholder>", "<begin_of_image>", "<end_of_image>"]
_TEXT = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 448}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.1}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "image_size": 16, "patch_size": 4}
_VISION |= {"initializer_range": 0.1}
_MLP = {"intermediate_size": 128}
CODES = {"num_embeddings": 24, "latent_channels": 8, "base_channels": 32, "num_res_blocks": 1, "embed_dim": 4}
_PARTS = "{% for p in m.content %}{{ IMAGE if p.type == 'image' else p.text }}{% endfor %}"
_TEMPLATES = {
    "smolvlm": "<s>{% for m in messages %}{{ m.role }}: PARTS<end_of_utterance>\n{% endfor %}",
    "llava": "{% for m in messages %}{{ m.role }}: PARTS {% endfor %}",
    "janus": "{% for m in messages %}{{ m.role }}: PARTS{% if not loop.last or add_generation_prompt %}"
    "{{ '</s>' if m.role == 'assistant' else '\n' }}{% endif %}{% endfor %}",
}


def make_tokenizer(special=SPECIAL, **roles):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = f"{pictures.WORDS} {' '.join(pictures.COLOURS)} user assistant it"
    trainer = trainers.BpeTrainer(
        vocab_size=440,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f" {words}"] * 50 + list(QUESTIONS), trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", special.index("<s>"))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=roles
    )


def make_processor(name, special=SPECIAL, splits=False):
    image = "<image_placeholder>" if name == "janus" else "<image>"
    template = _TEMPLATES[name].replace("PARTS", _PARTS.replace("IMAGE", repr(image)))
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if name == "smolvlm":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = Idefics3ImageProcessorPil(do_image_splitting=splits, **sizes)
        return transformers.Idefics3Processor(images, make_tokenizer(), image_seq_len=4, chat_template=template)
    if name == "llava":
        images = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        tokenizer = make_tokenizer(image_token=image)
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    tokenizer = make_tokenizer(special, image_token=image, boi_token="<begin_of_image>", eoi_token="<end_of_image>")
    images = JanusImageProcessorPil(size={"height": 16, "width": 16}, min_size=4, **halves)
    return transformers.JanusProcessor(
        images, tokenizer, template, use_default_system_prompt=False, num_image_tokens=16
    )


def make_config(name, text=None, **changes):
    text = _TEXT | (text or {})
    if name == "smolvlm":
        settings = {"vision_config": _VISION | _MLP, "scale_factor": 2, "image_token_id": 3}
        return transformers.Idefics3Config(text_config=text, **settings | changes)
    if name == "llava":
        settings = {"vision_config": _VISION | _MLP | {"model_type": "clip_vision_model"}, "image_token_index": 3}
        return transformers.LlavaConfig(text_config=text, image_seq_length=16, **settings | changes)
    width = text["hidden_size"]
    codes = CODES | {"channel_multiplier": [1, 1, 1], "projection_dim": width, "image_token_embed_dim": width}
    settings = {"vision_config": _VISION | {"projection_dim": width, "num_image_tokens": 16}, "vq_config": codes}
    settings |= {"image_token_id": 7, "tie_word_embeddings": False}
    return transformers.JanusConfig(text_config=text, **settings | changes)


def make(name, seed=0, **changes):
    """Its biases and gains are random too: at their initial values, a wrong cut of them would not show."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(make_config(name, **changes)).eval()
    for path, parameter in model.named_parameters():
        if parameter.ndim == 1 or any(part in path for part in ("aligner", "projector", "connector", "generation_")):
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=1, eos_token_id=6 if name == "smolvlm" else 2, pad_token_id=0
    )
    return model


def save(name, folder, model=None, processor=None):
    for part in (model or make(name), processor or make_processor(name)):
        part.save_pretrained(folder)
    return folder


def rows(count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        image, _, colour, side = pictures.draw(rng)
        colour = pictures.COLOURS[colour]
        texts = {"questions": ["what colour?", "which side?"], "answers": [colour, side]}
        yield {"image": {"bytes": pictures.encoded(image)}, "caption": f"a {colour} square on the {side}", **texts}


def stock_inputs(processor, image, *turns, answer_next=True):
    """By transformers alone."""
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": [{"type": "text", "text": text}]}
        for number, text in enumerate(turns)
    ]
    messages[0]["content"][:0] = [{"type": "image", "image": image}] * bool(image)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, add_generation_prompt=answer_next, **options)


def stock_answer(model, processor, image, question):
    inputs = stock_inputs(processor, image, question)
    written = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(written, skip_special_tokens=True).strip()


def stock_codes(model, processor, prompt):
    chat = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
    inputs = processor(text=processor.apply_chat_template(chat, add_generation_prompt=True), generation_mode="image")
    return model.generate(**inputs, generation_mode="image", do_sample=False)[0]


def stock(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    return transformers.AutoModelForImageTextToText.from_pretrained(folder), processor
