"""What a reader should know first: size, speed and quality before and after, and whatever got much worse."""

import math
from collections.abc import Iterator
from typing import Any

from paredown.report.summary import MAIN, QUALITY, SPEEDS, figure, rate
from paredown.sizes import format_bytes, format_count

_MUCH_WORSE = 2.0  # times the perplexity
_POINTS, _MANY_POINTS = 0.05, 0.25  # of an accuracy; and of a share of few answers
_SLOWER = 0.9  # of the other's slowest run, for its fastest
_FEWER = 0.7  # of a score that has no fixed top
_SCORES = "cider", "bleu4", "rouge_l", "clip_score", "diversity"
_SHARES = "accuracy", "image_to_text_r1", "vqa_accuracy", "miou", "answer_accuracy"
_LEAKING, _TIRING = 100e6, 0.2  # bytes of growth, and slowdown, in a soak


def headline(record: dict[str, Any]) -> list[dict[str, str]]:
    """The first model against the last."""
    first, last = record["models"][0], record["models"][-1]
    sizes = (format_count(model["parameters"]) for model in (first, last))
    tiles = [("Parameters", *sizes, f"{last['parameters'] / first['parameters']:.0%} of the size")]
    if "quantization" in last or "quantization" in first:
        sizes = (format_bytes(model["bytes"]) for model in (first, last))
        tiles = [("Weights", *sizes, f"{last['bytes'] / first['bytes']:.0%} of the size")]
    if kind := next(
        (k for k in ("decode", "samples") if k in first.get("speed", {}) and k in last.get("speed", {})), None
    ):
        before, after = (model["speed"][kind]["median"] for model in (first, last))
        tiles.append((SPEEDS[kind], rate(before), rate(after), f"{after / before:.2f} times the speed"))
    for source, now in list(last.get("quality", {}).items())[:1]:
        was = {"top1_agreement": 1.0} | first["quality"].get(source, {})
        if key := next((key for key in MAIN if key in was and key in now), None):
            way = "lower" if key == "bits_per_byte" else "higher"
            tiles.append(
                (QUALITY[key][0], figure(key, was[key]), figure(key, now[key]), f"on {source}; {way} is better")
            )
    return [dict(zip(("title", "before", "after", "remark"), tile, strict=True)) for tile in tiles]


def exported(record: dict[str, Any]) -> list[str]:
    """How an export fared in its runtime."""
    if not (found := record.get("export", {})).get("verified"):
        return []
    if "graphs" in found:
        error = max(graph["error"] for graph in found["graphs"].values())
        return [f"The {found['format']} export matches its source at three input shapes, to a relative {error:.0e}."]
    runs = {"the GGUF file in 16 or 32 bits": found} | (
        {f"as {found['type']}, it": found["quantized"]} if "quantized" in found else {}
    )
    same = (
        f"{name} takes the source's choice for {run['same_tokens']} of {run['tokens']} tokens"
        for name, run in runs.items()
    )
    return [f"In llama.cpp, the tokenizer is the source's, and {'; '.join(same)}."]


def warnings(record: dict[str, Any]) -> list[str]:
    first, *others = record["models"]
    found = [record["failure"]] if "failure" in record else []
    if record["command"] == "eval":
        found += [f"{model['name']}: {each}" for model in others for each in _worse(first, model, "the first model")]
    elif worse := [each for model in others[-1:] for each in _worse(first, model, "the original")]:
        advice = "Try more bits." if record["command"] == "quantize" else "Train for longer, or keep more of the model."
        found += [*worse[:-1], f"{worse[-1]} {advice}"]
    for model in others if record["command"] == "eval" else others[-1:]:
        for kind, speed in model.get("speed", {}).items():
            was, title = first["speed"][kind], f"{model['name']} is smaller but slower: {SPEEDS[kind]}"
            if speed["most"] < _SLOWER * was["least"] and model["bytes"] < first["bytes"]:
                found.append(f"{title} fell from {rate(was['median'])} to {rate(speed['median'])}.")
    return found + [
        f"{model['name']}: {each}" for model in record["models"] for each in _unsteady(model.get("soak", {}))
    ]


def _worse(first: dict[str, Any], model: dict[str, Any], other: str) -> Iterator[str]:
    for name, now in model.get("quality", {}).items():
        was = first["quality"].get(name, {})
        if was.get("bits_per_byte") and "loss" in was:
            # For each of the first model's tokens, since the vocabulary may have been trimmed.
            ratio = math.exp(min(was["loss"] * (now["bits_per_byte"] / was["bits_per_byte"] - 1), 700))
            if ratio >= _MUCH_WORSE:
                yield f"Perplexity on {name} is {ratio:.1f} times {other}'s."
        for key in (key for key in (*_SHARES, *_SCORES) if key in was and key in now):
            if key in _SHARES and (lost := was[key] - now[key]) >= _POINTS:
                yield f"{QUALITY[key][0]} on {name} is {100 * lost:.0f} points below {other}'s."
            elif key in _SCORES and now[key] < _FEWER * was[key] and was[key] > 0.05:
                yield f"{QUALITY[key][0]} on {name} fell from {figure(key, was[key])} to {figure(key, now[key])}."
        yield from _endless(was, now, f"on {name}")
    yield from _endless(first.get("endings", {}), model.get("endings", {}), "on the built-in questions")
    for language, now in model.get("languages", {}).items() if "languages" in first else ():
        was = first["languages"][language]
        for key, what in (("right", "right answers"), ("in_language", "answers in that language")):
            if was[key] - now[key] >= max(2, was[key] / 2):
                yield f"In {language}, {what} fell from {was[key]} to {now[key]} of {now['asked']}."
    if (
        "needle" in model
        and "needle" in first
        and (now := model["needle"]["longest"]) < (was := first["needle"]["longest"])
    ):
        yield f"The longest context that passes the needle test fell from {was:,} tokens to {now:,}."


def _endless(was: dict[str, float], now: dict[str, float], where: str) -> Iterator[str]:
    for key in ("looping", "unended"):
        if key in was and key in now and now[key] - was[key] >= _MANY_POINTS:
            yield f"{QUALITY[key][0]} {where} rose from {was[key]:.0%} to {now[key]:.0%}."


def _unsteady(soak: dict[str, Any]) -> Iterator[str]:
    if soak.get("failures"):
        yield f"{soak['failures']} of {soak['batches']} batches failed in the soak: {soak['errors'][0]}."
    if soak.get("memory_growth_bytes", 0) > _LEAKING:
        yield f"Memory grew by {format_bytes(soak['memory_growth_bytes'])} in the soak."
    if soak.get("slowdown", 0) > _TIRING:
        yield f"Writing slowed by {soak['slowdown']:.0%} in the soak."
