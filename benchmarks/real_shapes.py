"""Time and peak memory of a command, on a checkpoint of random weights at a published model's shape.

    python benchmarks/real_shapes.py InternLM2.5-1.8B --layers 24 12 -- prune --keep 50%

Everything after -- goes to paredown, which runs in a fresh process. Nothing is downloaded.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import janus_parts
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    JanusConfig,
    PreTrainedTokenizerFast,
)

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 49_152),
    "InternLM2.5-1.8B": ("llama", 24, 2048, 8192, 16, 8, 92_544),
    "GLM-4-9B": ("glm", 40, 4096, 13_696, 32, 4, 151_552),
    "Janus-Pro-7B": ("llama", 30, 4096, 11_008, 32, 32, 102_400),
    "Janus-narrow": ("llama", 4, 256, 1024, 4, 4, 4096),  # with the real vision tower and image tokenizer
    "1.8B-152k": ("llama", 24, 2048, 5504, 16, 16, 151_936),
    "1B-152k": ("llama", 16, 1536, 5120, 12, 12, 151_936),
}
# Peak resident memory counts the pages of mapped files too.
MEASURE = """
import sys, psutil, torch, paredown.cli, paredown.commands.job
def peak():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
bare = psutil.Process().memory_info().rss
paredown.cli.main(sys.argv[1:])
print(peak() - bare, torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0)
"""


def write_checkpoint(folder: Path, shape: str, layers: int | None) -> str:
    """One shard for each 2 GB, as published checkpoints have. Returns the name of some data beside it."""
    model_type, *sizes = SHAPES[shape]
    config = AutoConfig.for_model(model_type, **dict(zip(FIELDS.split(), sizes, strict=True)), dtype="bfloat16")
    config.num_hidden_layers = layers or config.num_hidden_layers
    if janus := shape.startswith("Janus"):
        widths = dict.fromkeys(("projection_dim", "image_token_embed_dim"), config.hidden_size)
        parts = {"text_config": config, "vision_config": {"projection_dim": config.hidden_size}, "vq_config": widths}
        settings = {"image_token_id": janus_parts.IMAGE_TOKEN, "tie_word_embeddings": False, "dtype": "bfloat16"}
        config = JanusConfig(**parts, **settings)
    with torch.device("meta"):
        kind = AutoModelForImageTextToText if janus else AutoModelForCausalLM
        parameters = list(kind.from_config(config).named_parameters())
    noise, places, shard = torch.randn(10_000_019).mul(0.02).bfloat16(), {}, {}
    for name, parameter in parameters:
        values = noise.roll(random.randrange(len(noise))).repeat(parameter.numel() // len(noise) + 1)
        shard[name] = values[: parameter.numel()].view(parameter.shape) + ("norm" in name)
        if sum(tensor.nbytes for tensor in shard.values()) > 2e9 or name == parameters[-1][0]:
            save_file(shard, folder / (file := f"model-{len(places)}.safetensors"))
            places, shard = places | dict.fromkeys(shard, file), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config.save_pretrained(folder)
    words = [f"w{number}" for number in range(config.get_text_config().vocab_size)]
    if janus:
        return write_pictures(folder, words[len(janus_parts.SPECIAL) :])
    vocabulary = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w0"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="w2").save_pretrained(folder)
    (folder.parent / "words.txt").write_text(" ".join(random.choices(words, k=1_000_000)))
    return "words.txt"


def write_pictures(folder: Path, words: list[str]) -> str:
    janus_parts.make_processor(words, side=384, tokens=576).save_pretrained(folder)
    (pictures := folder.parent / "pictures").mkdir()
    for number in range(400):
        Image.frombytes("RGB", (24, 24), random.randbytes(24 * 24 * 3)).save(pictures / f"{number}.png")
        (pictures / f"{number}.txt").write_text(" ".join(random.choices(words, k=20)))
    return pictures.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, nargs="+", default=[None], help="depths to try in place of the model's")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "model")).mkdir()
            data = write_checkpoint(folder, options.shape, layers)
            verb, *flags = options.command
            arguments = [verb, "model", "--data", data, "-o", "out", *flags]
            command = [sys.executable, "-c", MEASURE, *arguments]
            printed = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True, check=True).stdout
            memory, gpu = map(int, printed.split()[-2:])
            record = json.loads(Path(scratch, "out", "paredown.json").read_text())
        original = record["models"][0]
        print(f"{options.shape} with {len(original['layers']['text'])} layers, {original['bytes'] / 1e9:.2f} GB")
        print(f"  peak memory above the imports: {memory / 1e9:.2f} GB ({memory / original['bytes']:.0%} of that)")
        print(f"  peak GPU memory: {gpu / 1e9:.1f} GB; {record['protocol']['hardware']}")
        print("  seconds:", {stage: round(seconds) for stage, seconds in record["seconds"].items()})
        print("  calibration tokens:", record["data"]["calibration"]["tokens"], "notes:", record["notes"], flush=True)


if __name__ == "__main__":
    main()
