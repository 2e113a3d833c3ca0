"""Quantized and exported models in their real runtimes.

python benchmarks/serving.py axes MODEL --data train.txt --output DIR
python benchmarks/serving.py onnx MODEL [MODEL ...] --output DIR
python benchmarks/serving.py table MODEL --pruned SMALL --data train.txt --test test.txt --output DIR

axes prunes each axis in turn and exports to GGUF. table makes whatever DIR lacks, and then measures all.
"""

import argparse
import json
import re
from pathlib import Path

import torch

import paredown
from paredown.deploy.llama_cpp import program, run

_BARE = {"quiet": True, "speed": "off", "languages": "off", "needle": "off"}
_QUANTIZED = {
    "int8": {"to": "int8"},
    "nf4": {"to": "nf4"},
    "w4a16-plain": {"to": "w4a16", "no_repair": True},
    "w4a16": {"to": "w4a16", "own_tokens": 0},
}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def axes(args):
    (model,) = args.models
    full = paredown.inspect(model)["shape"]
    fewer = {field: full[field] * 2 // 3 for field in ("num_hidden_layers", "intermediate_size", "num_key_value_heads")}
    head, group = full["head_dim"], full["num_attention_heads"] // full["num_key_value_heads"]
    narrow = {"hidden_size": head * group * fewer["num_key_value_heads"]}
    for shape in (*({field: size} for field, size in fewer.items()), narrow, {"vocab_size": full["vocab_size"] // 2}):
        settings = {"effort": "fast", "own_tokens": 0, "eval_tokens": 256, "data": args.data} | shape | _BARE
        small = paredown.prune(model, output=args.output / next(iter(shape)), **settings)
        file = small.output.with_suffix(".gguf")
        found = paredown.export(small, to="gguf", gguf_type="f32", dtype="float32", output=file, quiet=True)["export"]
        row(shape, f"{found['same_tokens']} of {found['tokens']}", f"{found['gap']:.4f}")


def onnx(args):
    for number, model in enumerate(args.models):
        found = paredown.export(model, to="onnx", output=args.output / f"onnx-{number}", quiet=True)["export"]
        row(model, *(f"{graph['error']:.1e}, fused: {graph['fused']}" for graph in found["graphs"].values()))


def table(args):
    folders, files = {"original": args.models[0], "pruned": args.pruned}, {}
    for name, model in dict(folders).items():
        for kind in _QUANTIZED if name == "original" else ["w4a16"]:
            if not (folder := folders.setdefault(f"{name}, {kind}", args.output / f"{name}-{kind}")).exists():
                paredown.quantize(model, data=args.data, eval_tokens=256, output=folder, **_QUANTIZED[kind], **_BARE)
        for kind in ("f16", "q8_0", "q4_k_m") if name == "original" else ("f16", "q4_k_m"):
            if not (file := files.setdefault(f"{name}, {kind}", args.output / f"{name}-{kind}.gguf")).exists():
                paredown.export(model, to="gguf", gguf_type=kind, output=file, quiet=True)
    if args.make_only:
        return
    record = paredown.evaluate(*folders.values(), data=args.test, eval_tokens=512 * args.windows, quiet=True)
    for name, model in zip(folders, record["models"], strict=True):
        (figures,), speed = model["quality"].values(), model["speed"]["decode"]["median"]
        row("PyTorch", name, model["disk_bytes"], figures["perplexity"], figures.get("kl"), speed)
    threads = ["-t", torch.get_num_threads()]
    scoring = [program("llama-perplexity"), *threads, "--kl-divergence-base", args.output / "logits", "-c", 512]
    run(*scoring, "-m", files["original, f16"], "-f", args.test, "--chunks", args.windows)
    for name, file in files.items():
        kl = re.search(r"Mean\s+KLD:\s*(\S+)", run(*scoring, "-m", file, "--kl-divergence"))[1]
        timed = run(program("llama-bench"), *threads, "-m", file, "-p", 0, "-n", 64, "-r", 3, "-o", "jsonl")
        row("llama.cpp", name, file.stat().st_size, "", kl, json.loads(timed.splitlines()[-1])["avg_ts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["axes", "onnx", "table"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pruned")
    parser.add_argument("--data")
    parser.add_argument("--test")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens")
    parser.add_argument("--make-only", action="store_true")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    {"axes": axes, "onnx": onnx, "table": table}[args.part](args)


if __name__ == "__main__":
    main()
