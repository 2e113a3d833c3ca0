"""Exports to GGUF through llama.cpp's tools, and compares the file with its source in llama.cpp itself."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from more_itertools import sliced

from paredown.checkpoint.source import Source
from paredown.deploy import llama_cpp
from paredown.deploy.ollama import modelfile
from paredown.deploy.pieces import as_sentencepiece
from paredown.deploy.rounding import row_lengths
from paredown.errors import ParedownError, require_packages
from paredown.hardware import Hardware
from paredown.losses import log_probabilities

_PLAIN = "f32", "f16", "bf16"
_PROBES = (
    "The capital of France is",
    "Zoë's 3 cats ate 12345.67 fish!  They WEREN'T hungry\n\n    def f(x):\n\treturn x",
    "你好，世界。今日は晴れ。안녕 Привет 🙂",
    "A river starts as rain on a hill, gathers in streams, and runs through towns and fields down to the sea. " * 8,
)
_WRITTEN, _COMPARED = 12, 512  # tokens after each, and in all
_NEAR, _GARBLED = 0.15, 4.0  # nats: the mean gap that rounding may cause in 16 bits, and in a few
_PERIODS = {"gemma2": 2, "gemma3_text": 6}  # of the layers with full attention, which llama.cpp takes for granted


def check_gguf(source: Source, kind: str) -> None:
    structure = source.structure
    if not source.writes or not source.is_stock:
        what = "has an uneven shape" if source.writes else "is no language model"
        raise ParedownError(f"{source.name} {what}, so llama.cpp cannot run it. Export it to onnx or pt2.")
    if structure.config.model_type == "llava":
        raise ParedownError(
            f"llama.cpp's converter does not read the vision tower of {source.name}. Export it to onnx."
        )
    part = structure.part()
    for rule in structure.family.rules:
        if rule.runtime == "llama.cpp" and not rule.holds(part.shape, part.config):
            raise ParedownError(f"{source.name} cannot become GGUF: in llama.cpp, {rule.reason}. Export it to onnx.")
    period, kinds = _PERIODS.get(part.config.model_type), getattr(part.config, "layer_types", None) or []
    if period and any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(kinds, 1)):
        raise ParedownError(
            f"{source.name} cannot become GGUF: llama.cpp would take every {period}th layer for one with full "
            "attention, and silently get others wrong. Prune it without --for transformers."
        )
    if (window := _lost_window(source)) and window < _COMPARED:
        raise ParedownError(
            f"{source.name} cannot become GGUF: llama.cpp would ignore its sliding window of {window} tokens. "
            "Export it to onnx."
        )
    rows = row_lengths(structure)
    if kind not in ("auto", *_PLAIN) and any(row % 32 for row in rows):
        raise ParedownError(
            f"--gguf-type {kind} needs rows that are multiples of 32, and {source.name} has {sorted(rows)}."
        )
    require_packages("llama.cpp's converter", "sentencepiece")
    llama_cpp.converter()
    if kind not in ("auto", *_PLAIN) and not llama_cpp.program("llama-quantize"):
        raise ParedownError(f"--gguf-type {kind} needs llama-quantize, which was not found. Run: {llama_cpp.GET}")


def export_gguf(source: Source, file: Path, kind: str, work: Path, hardware: Hardware, name: str) -> dict[str, Any]:
    """`source` is in transformers' own layout. Returns what was done and found, with its `notes`."""
    usual = "bf16" if source.dtype == torch.bfloat16 else "f16"
    kind, notes = usual if kind == "auto" else kind, _losses(source)
    exact = file if kind in _PLAIN else work / "exact.gguf"
    convert = [sys.executable, Path(__file__).with_name("convert.py"), llama_cpp.converter(), _pre_tokenizer(source)]
    convert += [_as_expected(source, work / "source"), f"--model-name={name}", "--outtype"]
    llama_cpp.run(*convert, kind if kind in _PLAIN else usual, "--outfile", exact)
    eyes = file.with_name(f"mmproj-{file.name}") if source.task.talks else None
    if eyes:
        llama_cpp.run(*convert, "f32" if kind == "f32" else "f16", "--mmproj", "--outfile", eyes)
    found: dict[str, Any] = {"type": kind, "verified": llama_cpp.program("llama-server") is not None}
    if found["verified"]:
        found |= _compare(source, exact, _NEAR, hardware, eyes)
    else:
        notes.append(f"The file is unverified: llama-server was not found. To get it, run: {llama_cpp.GET}")
    if exact != file:
        printed = llama_cpp.run(llama_cpp.program("llama-quantize"), exact, file, kind)
        exact.unlink()
        if fallen := re.search(r"(\d+) of (\d+) tensor\(s\) required fallback", printed):
            notes.append(f"{fallen[1]} of {fallen[2]} tensors have rows that do not fit {kind}, and took larger types.")
        found |= {"quantized": _compare(source, file, _GARBLED, hardware)} if found["verified"] else {}
    file.with_name("Modelfile").write_text(modelfile(source, file.name, eyes.name if eyes else None), encoding="utf-8")
    return found | {"notes": notes}


def _losses(source: Source) -> list[str]:
    notes = ["GGUF keeps Janus's understanding only: llama.cpp cannot draw."] * source.task.draws
    notes += ["The mmproj file was only loaded. What it makes of an image is unverified."] * source.task.talks
    if window := _lost_window(source):
        notes.append(f"llama.cpp ignores the sliding window, so the file is right only up to {window:,} tokens.")
    return notes


def _lost_window(source: Source) -> int | None:
    """llama.cpp knows only Gemma's."""
    config = source.structure.part().own_config
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides and config.model_type not in _PERIODS else None
    return window if window and window < source.context else None


def _as_expected(source: Source, folder: Path) -> Path:
    """Links to the source's files, and a config that the converter reads rightly."""
    folder.mkdir()
    assert source.folder
    for origin in source.folder.iterdir():
        if origin.name not in ("config.json", "tokenizer_config.json", "README.md") and origin.suffix != ".py":
            (folder / origin.name).symlink_to(origin.resolve())
    config = json.loads((source.folder / "config.json").read_bytes()) | {
        "architectures": [source.structure.kind.__name__]
    }
    if config["model_type"] == "glm":  # there it ignores rope_theta and max_position_embeddings
        config["seq_length"] = source.context
        config["rope_ratio"] = source.structure.config.rope_parameters["rope_theta"] / 10_000
    if config["model_type"] == "gpt2":
        config["n_ctx"] = source.context
    settings = source.folder / "tokenizer_config.json"
    reading = json.loads(settings.read_bytes()) if settings.is_file() else {}
    if not (folder / "tokenizer.model").exists() and (pieces := as_sentencepiece(source.tokenizer)):
        (folder / "tokenizer.model").write_bytes(pieces)
        reading["add_prefix_space"] = source.tokenizer.tokenize("a")[0].startswith("\u2581")
    for name, content in (("config.json", config), ("tokenizer_config.json", reading)):
        content.pop("auto_map", None)  # the converter would run such code
        (folder / name).write_text(json.dumps(content))
    return folder


def _pre_tokenizer(source: Source) -> str:
    """llama.cpp's name for how the tokenizer splits text, if that is a usual way. The comparison has the last word."""
    spec = json.loads(source.tokenizer.backend_tokenizer.to_str())
    splitting, whole_words = json.dumps(spec["pre_tokenizer"]), spec["model"].get("ignore_merges")
    ways = {
        "deepseek-llm": splitting.count('"Split"') > 3,
        "llama-bpe": "{1,3}" in splitting and whole_words and "glm" not in source.structure.config.model_type,
        "glm4": "{1,3}" in splitting,
        "qwen2": "(?i:" in splitting,
        "smollm": "Digits" in splitting,
        "gpt-2": "ByteLevel" in splitting,
    }
    return next((name for name, fits in ways.items() if fits), "")


@torch.no_grad()
def _compare(source: Source, file: Path, most: float, hardware: Hardware, eyes: Path | None = None) -> dict[str, Any]:
    """llama.cpp writes greedily. The source then says how likely it finds each token, and which it would have taken."""
    tokenizer, rows, room = source.tokenizer, [], min(_COMPARED, source.context)
    start = source.encoder(source.context).start if source.task.generates else []
    # The server refuses to send part of a character. So it is made to write a letter, and asked what was likeliest.
    letter = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
    with llama_cpp.serving(file, room, *(["--mmproj", eyes] if eyes else [])) as ask:
        for text in _PROBES:
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            if ask("/tokenize", {"content": text})["tokens"] != ids:
                raise ParedownError(
                    f"llama.cpp splits text otherwise than {source.name} does, so nothing was delivered."
                )
            prompt = (start + ids)[: room - _WRITTEN - 2]
            for _ in range(_WRITTEN):
                answer = ask(
                    "/completion", {"prompt": prompt, "n_predict": 1, "n_probs": 1, "logit_bias": [[letter, 1e4]]}
                )
                best = answer["completion_probabilities"][0]["top_logprobs"][0]
                rows.append((prompt, best["id"], best["logprob"]))
                prompt = [*prompt, best["id"]]
    gaps, same = [], []
    with source.placed(hardware, source.task.talks) as model:
        for part in sliced(rows, _WRITTEN):
            ids, last = torch.tensor([part[-1][0]], device=hardware.device), torch.arange(-_WRITTEN, 0)
            predicted = log_probabilities(model(input_ids=ids, logits_to_keep=last).logits[0])
            for ours, (_, token, likely) in zip(predicted, part, strict=True):
                same.append(bool(ours[token] == ours.max()))
                gaps.append((ours.max() - ours[token] + (ours[token] - likely).abs()).item())
    if not (gap := sum(gaps) / len(gaps)) <= most:
        raise ParedownError(
            f"In llama.cpp, {file.name} predicts otherwise than {source.name} does (by {gap:.2f} nats), so nothing was "
            "delivered. Try a larger --gguf-type, or export to onnx."
        )
    return {"tokens": len(same), "same_tokens": sum(same), "gap": gap}
