"""What the manual's examples run on: a toy for each name that they use, and budgets that suit toys."""

import json
import random
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import chats
import families
import layouts
import peft
import pictures
import torch
import toys
import transformers
from safetensors.torch import save_file

import paredown
from paredown.checkpoint.opaque import IMAGENET, resizing_processor
from paredown.commands import classifying, evaluate, jobs, run
from paredown.models import CifarResNet, CifarResNetConfig, LeNet, LeNetConfig
from paredown.options import JobOptions, PruneOptions, QuantizeOptions, TrainOptions
from paredown.recipes.files import bundled

_CLASSES = {"id2label": dict(enumerate(pictures.COLOURS))}
_SMALL = {"num_hidden_layers": 2, "intermediate_size": 64}


def _language_model(path, model_type="llama", **changes):
    """Wide enough for 4 bits, and taught, so that it writes text."""
    settings = toys.make_llama(hidden_size=64, max_position_embeddings=1024).config.to_dict()
    names = "hidden_size num_hidden_layers num_attention_heads vocab_size max_position_embeddings eos_token_id"
    config = transformers.AutoConfig.for_model(model_type, **{name: settings[name] for name in names.split()} | changes)
    tokenizer = toys.make_tokenizer()
    toys.save(toys.teach(transformers.AutoModelForCausalLM.from_config(config), tokenizer, 30), tokenizer, path)


_llama = partial(_language_model, num_key_value_heads=2, intermediate_size=256, bos_token_id=None)


def _text(path, seed=1, count=800):
    path.write_text("\n".join(toys.sentences(count, seed)))


def _rows(path, row):
    path.write_text("\n".join(json.dumps(row(text)) for text in toys.sentences(400, seed=3)))


def _chats(path):
    _rows(path, lambda text: {"instruction": f"Say {text}", "response": text})


def _folder_of(name, make):
    return lambda path: (path.mkdir(), make(path / name))


def _drawn(folder, name="{number}.png", count=80):
    """Writes images, and yields each one's file, mask, colour and side."""
    rng = random.Random(0)
    for number in range(count):
        image, mask, colour, side = pictures.draw(rng)
        file = folder / name.format(number=number, colour=pictures.COLOURS[colour])
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file)
        yield file, mask, pictures.COLOURS[colour], side


def _coco(path):
    drawn = list(enumerate(_drawn(path.with_name("train2017"), "{number:012}.jpg")))
    images = [{"id": number, "file_name": file.name} for number, (file, *_) in drawn]
    captions = [{"image_id": n, "caption": f"a {colour} square on the {side}"} for n, (*_, colour, side) in drawn]
    path.write_text(json.dumps({"images": images, "annotations": captions}))


def _chats_about_images(path):
    rows = (
        {
            "image": f"asked/{file.name}",
            "conversations": [{"from": "human", "value": "<image>\nwhat colour?"}, {"from": "gpt", "value": colour}],
        }
        for file, _, colour, _ in _drawn(path.with_name("asked"))
    )
    path.write_text(json.dumps(list(rows)))


def _streets(path):
    (path / "masks").mkdir(parents=True)
    for file, mask, *_ in _drawn(path / "images"):
        mask.point(lambda value: 255 if value == len(pictures.COLOURS) else value).save(path / "masks" / file.name)


def _labelled(path):
    pictures.table(path, pictures.rows("vit", 60))


def _taught(model, processor):
    """A teacher that tells its classes apart, or a generator could not cover them."""
    rng, optimizer = random.Random(0), torch.optim.Adam(model.train().parameters(), 3e-3)
    for _ in range(100):
        images, _, labels, _ = zip(*(pictures.draw(rng) for _ in range(16)), strict=True)
        pixels = processor(images, return_tensors="pt")
        torch.nn.functional.cross_entropy(model(pixels["pixel_values"]).logits, torch.tensor(labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def _cifar_resnet(path):
    config = CifarResNetConfig(depths=[1, 1], hidden_sizes=[8, 16], **_CLASSES)
    model = _taught(CifarResNet(config), resizing_processor((3, 32, 32), *IMAGENET))
    save_file({name: tensor for name, tensor in model.state_dict().items() if "tracked" not in name}, path)


def _lenet(path):
    config = LeNetConfig(num_channels=3, image_size=pictures.SIDE, **_CLASSES)
    pictures.save("vit", path, _taught(LeNet(config), pictures.make_processor()))


def _resnet(path):
    config = transformers.ResNetConfig(
        depths=[3, 3], hidden_sizes=[16, 32], embedding_size=16, layer_type="basic", **_CLASSES
    )
    pictures.save("vit", path, transformers.ResNetForImageClassification(config))


def _pruned(path):
    _llama(large := path.with_name("large-source"))
    _text(text := path.with_name("pruning.txt"))
    paredown.prune(large, num_hidden_layers=3, data=text, effort="fast", output=path, **toys.QUICK)


def _adapter(path):
    _llama(base := path.with_name("base"))
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(paredown.load(base), adapter).save_pretrained(path)
    replace(peft.PeftConfig.from_pretrained(path), base_model_name_or_path="base").save_pretrained(path)


def _gemma_that_sees(path):
    text = families.make("gemma3_text", max_position_embeddings=1024).config
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    toys.save(transformers.Gemma3ForConditionalGeneration(config), toys.make_tokenizer(), path)


STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _llama,
    "large": _llama,
    "small": _pruned,
    "config.json": lambda path: toys.make_llama(**_SMALL, max_position_embeddings=1024).config.to_json_file(path),
    "openai-community/gpt2": partial(_language_model, model_type="gpt2", bos_token_id=0),
    "arcee-ai/AFM-4.5B": partial(_llama, model_type="arcee"),
    "my-adapter": _adapter,
    "google/gemma-3-4b-it": _gemma_that_sees,
    "THUDM/glm-4-9b-chat-1m": partial(layouts.make_chatglm, num_hidden_layers=8, seq_length=8192),
    "internlm/internlm2_5-1_8b": partial(layouts.make_internlm2, num_hidden_layers=24),
    "google/vit-base-patch16-224": partial(pictures.save, "vit"),
    "facebook/deit-base-patch16-224": partial(pictures.save, "deit"),
    "google/siglip-base-patch16-224": partial(pictures.save, "siglip"),
    "openai/clip-vit-base-patch32": partial(pictures.save, "clip"),
    "Salesforce/blip-image-captioning-base": partial(pictures.save, "blip captions"),
    "HuggingFaceTB/SmolVLM-256M-Instruct": partial(chats.save, "smolvlm"),
    # Its image tokenizer stays whole, so the rest must outweigh that.
    "deepseek-ai/Janus-Pro-7B": lambda path: chats.save(
        "janus", path, chats.make("janus", text={"intermediate_size": 2048})
    ),
    "deepseek-ai/Janus-Pro-1B": lambda path: chats.save("janus", path, chats.make("janus", text=_SMALL)),
    "microsoft/resnet-50": _resnet,
    "resnet56.safetensors": _cifar_resnet,
    "lenet": _lenet,
    **dict.fromkeys(("my.txt", "notes.txt", "en.txt"), _text),
    "zh.txt": partial(_text, seed=2),
    "test.txt": partial(_text, seed=4, count=100),
    "test-zh.txt": partial(_text, seed=5, count=100),
    "corpus": _folder_of("part.txt", _text),
    "HuggingFaceFW/fineweb-edu:sample-10BT": _folder_of("part.txt", _text),
    "chats.jsonl": _chats,
    "databricks/databricks-dolly-15k": _folder_of("train.jsonl", _chats),
    "my_questions.jsonl": partial(_rows, row=lambda text: {"question": text, "choices": ["cat", "dog"], "label": 0}),
    "prompts.txt": lambda path: path.write_text("\n".join(f"a {colour} square" for colour in pictures.COLOURS)),
    "classes.txt": lambda path: path.write_text("\n".join(pictures.COLOURS)),
    "kitchen.jpg": lambda path: pictures.draw(random.Random(0))[0].save(path),
    "photos": lambda path: list(_drawn(path)),
    "train": lambda path: list(_drawn(path, "{colour}/{number}.png", 160)),
    "streets": _streets,
    "captions_train2017.json": _coco,
    "chats.json": _chats_about_images,
    "labelled.parquet": _labelled,
    "test.parquet": _labelled,
}


def lay_out(text, store):
    """Put into the current folder what the text, or a bundled recipe in it, names. `store` keeps that for later."""
    text += "".join(file.read_text() for name, file in bundled().items() if name in text)
    text += " google/siglip-base-patch16-224" * ("Janus" in text)  # which scores its drawings
    for name in {word.rstrip("/") for word in re.findall(r"[\w./:-]+", text)} & STAND_INS.keys():
        folder = store / str(list(STAND_INS).index(name))
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            STAND_INS[name](folder / name)
        if not Path(name).exists():
            shutil.copytree(folder, ".", dirs_exist_ok=True)


def variables():
    """Those that the Python examples take for granted."""
    torch.manual_seed(0)
    layers = torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()
    models = {name: torch.nn.Sequential(*layers, torch.nn.Linear(12, 3)) for name in ("my_student", "my_teacher")}
    return models | {"paredown": paredown, "transformers": transformers}


def shrunk(options, source, student=None):
    """The options after the product has read and checked them, with less work and no clock. Shapes and methods stay."""
    task, changes = source.task, {"device": "cpu", "dtype": "float32"}
    if isinstance(options, TrainOptions):
        changes |= {"steps": 3, "tokens": None, "epochs": None, "max_time": None}
    if isinstance(options, JobOptions) and classifying.suits(source, student, options):
        generates = student and not options.data  # a new student, whose generator has to find every class
        return replace(options, **changes | {"batch_size": 16} | ({"steps": 40} if generates else {}))
    changes |= {"speed": "off"} if options.speed == "auto" else {}
    if getattr(options, "method", None) == "upop":
        changes |= {"search_steps": 4}
    elif isinstance(options, PruneOptions) or (isinstance(options, QuantizeOptions) and options.to == "w4a16"):
        changes |= {"calibration_tokens": 1500}
    if task.generates:
        changes |= {"seq_len": 128, "eval_tokens": 256, "replies": 2, "reply_tokens": 8, "soak": options.soak and 0.01}
        changes |= {"needle": "off" if options.needle in ("auto", "off") else "128,256"}
        changes |= {"languages": "off"} if options.languages == "auto" else {}
        changes |= {"own_tokens": 512} if hasattr(options, "own_tokens") and options.own_tokens is None else {}
    if task.talks:
        changes |= {"eval_samples": 4} | ({"max_samples": 16} if isinstance(options, JobOptions) else {})
    return replace(options, **changes)


def shrink_budgets(monkeypatch):
    job_for, measure = jobs.job_for, evaluate.evaluate

    def small_job(command, source, student, options):
        return job_for(command, source, student, shrunk(options, source, student))

    for module in (jobs, run):
        monkeypatch.setattr(module, "job_for", small_job)
    for module in (evaluate, run):
        monkeypatch.setattr(module, "evaluate", lambda sources, options: measure(sources, shrunk(options, sources[0])))
