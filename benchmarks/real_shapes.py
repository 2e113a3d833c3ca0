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

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 49_152),
    "InternLM2.5-1.8B": ("llama", 24, 2048, 8192, 16, 8, 92_544),
    "GLM-4-9B": ("glm", 40, 4096, 13_696, 32, 4, 151_552),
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


def write_checkpoint(folder: Path, shape: str, layers: int | None) -> None:
    """One shard for each 2 GB, as published checkpoints have."""
    model_type, *sizes = SHAPES[shape]
    config = AutoConfig.for_model(model_type, **dict(zip(FIELDS.split(), sizes, strict=True)), dtype="bfloat16")
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        parameters = list(AutoModelForCausalLM.from_config(config).named_parameters())
    noise, places, shard = torch.randn(10_000_019).mul(0.02).bfloat16(), {}, {}
    for name, parameter in parameters:
        values = noise.roll(random.randrange(len(noise))).repeat(parameter.numel() // len(noise) + 1)
        shard[name] = values[: parameter.numel()].view(parameter.shape) + ("norm" in name)
        if sum(tensor.nbytes for tensor in shard.values()) > 2e9 or name == parameters[-1][0]:
            save_file(shard, folder / (file := f"model-{len(places)}.safetensors"))
            places, shard = places | dict.fromkeys(shard, file), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config.save_pretrained(folder)
    words = [f"w{number}" for number in range(config.vocab_size)]
    vocabulary = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w0"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="w2").save_pretrained(folder)
    (folder.parent / "words.txt").write_text(" ".join(random.choices(words, k=1_000_000)))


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
            write_checkpoint(folder, options.shape, layers)
            verb, *flags = options.command
            arguments = [verb, "model", "--data", "words.txt", "-o", "out", *flags]
            command = [sys.executable, "-c", MEASURE, *arguments]
            printed = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True, check=True).stdout
            memory, gpu = map(int, printed.split()[-2:])
            record = json.loads(Path(scratch, "out", "paredown.json").read_text())
        original = record["models"][0]
        print(f"{options.shape} with {original['shape']['num_hidden_layers']} layers, {original['bytes'] / 1e9:.2f} GB")
        print(f"  peak memory above the imports: {memory / 1e9:.2f} GB ({memory / original['bytes']:.0%} of that)")
        print(f"  peak GPU memory: {gpu / 1e9:.1f} GB; {record['protocol']['hardware']}")
        print("  seconds:", {stage: round(seconds) for stage, seconds in record["seconds"].items()})
        print("  calibration tokens:", record["data"]["calibration"]["tokens"], "notes:", record["notes"], flush=True)


if __name__ == "__main__":
    main()
