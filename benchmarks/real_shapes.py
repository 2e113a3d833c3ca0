"""Time and peak GPU memory of each stage, on random weights at a published model's shape. Downloads nothing.

python benchmarks/real_shapes.py compress 1B
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import paredown

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {  # SmolLM2-135M, Llama-3.2-1B and Llama-3.1-8B
    "135M": (30, 576, 1536, 9, 3, 49_152),
    "1B": (16, 2048, 8192, 32, 8, 128_256),
    "8B": (32, 4096, 14_336, 32, 8, 128_256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["prune", "compress"])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--keep", default="75%")
    parser.add_argument("--max-time", default="90s", help="for compress")
    options = parser.parse_args()

    sizes = dict(zip(FIELDS.split(), SHAPES[options.shape], strict=True))
    with torch.device("cuda"):
        config = LlamaConfig(**sizes, tie_word_embeddings=options.shape != "8B")
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()
    words = [f"w{number}" for number in range(config.vocab_size)]
    vocabulary = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w0"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="w2")
    limit = {"max_time": options.max_time} if options.command == "compress" else {}
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "words.txt")
        data.write_text(" ".join(random.Random(0).choices(words, k=4_000_000)))
        command = getattr(paredown, options.command)
        record = command(model, tokenizer=tokenizer, keep=options.keep, data=data, **limit).record

    print(f"{options.command} {options.shape} to {options.keep} on {record['protocol']['hardware']}")
    print("seconds:", {stage: round(seconds, 1) for stage, seconds in record["seconds"].items()})
    print(f"calibration tokens: {record['data']['calibration']['tokens']:,}")
    if "training" in record:
        print(f"distillation: {record['training']['tokens'] / record['seconds']['Distilling']:,.0f} tokens/s")
    print(f"peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    print("KL to the original:", [next(iter(model["quality"].values()))["kl"] for model in record["models"][1:]])


if __name__ == "__main__":
    main()
