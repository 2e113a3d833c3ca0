"""What it takes to run a model: time to load, memory, speed, and whether those hold over a long time."""

import gc
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from paredown.checkpoint.source import Source
from paredown.data.decoding import decode
from paredown.errors import shareable
from paredown.hardware import Hardware
from paredown.progress import Advance
from paredown.taps import Site, tap
from paredown.tasks import Batch
from paredown.tuning import release_memory

PROMPT, WRITTEN, REPEATS = (
    {True: 256, False: 2048},
    {True: 16, False: 64},
    {True: 3, False: 5},
)  # by whether it is a CPU
_SOAK_ROWS, _SOAK_TOKENS = {True: 8, False: 32}, 32  # in a prompt, and again after it
_ALL = 2**40  # bytes


def amounts(hardware: Hardware) -> dict[str, int]:
    written = min(WRITTEN[hardware.is_cpu], hardware.context // 4)
    prompt = min(PROMPT[hardware.is_cpu], hardware.context - written - 1)
    return {"prompt_tokens": prompt, "new_tokens": written, "repeats": REPEATS[hardware.is_cpu]}


@torch.no_grad()
def costs(models: Sequence[tuple[Source, Batch | None]], hardware: Hardware, advance: Advance) -> list[dict[str, Any]]:
    """Each model comes with a batch to time, unless it only writes. They take turns, so that all meet the same load."""
    found, placed = list[dict[str, Any]](), []
    with ExitStack() as stack:
        for source, batch in models:
            unread = Source(source.location) if source.is_stored and source.opaque else source
            with _peak_memory(hardware) as peaks:
                start = time.perf_counter()
                placed.append(stack.enter_context(unread.placed(hardware)))
                loading = time.perf_counter() - start
                _rates(placed[-1], source, batch, hardware)  # which also warms it up
            found.append({"load_seconds": loading, **peaks} if source.is_stored else {})
            advance(1)
        rounds = []
        for _ in range(REPEATS[hardware.is_cpu]):
            rounds.append([_rates(model, *pair, hardware) for model, pair in zip(placed, models, strict=True)])
            advance(len(models))
    for entry, rates in zip(found, zip(*rounds, strict=True), strict=True):
        entry["speed"] = {name: _spread([each[name] for each in rates]) for name in rates[0]}
        if "samples" in entry["speed"]:
            entry["seconds_per_sample"] = 1 / entry["speed"]["samples"]["median"]
    return found


def _rates(model: Any, source: Source, batch: Batch | None, hardware: Hardware) -> dict[str, float]:
    """In a second. Reading a value waits for the device."""
    rates, counts, start = {}, amounts(hardware), time.perf_counter()
    if batch:
        source.task.head(model, batch.kind)(source.task.features(model, batch))[0, 0].item()
        rates["samples"] = len(batch.samples) / (time.perf_counter() - start)
    if source.writes:
        prompt, start = [token % 64 for token in range(counts["prompt_tokens"])], time.perf_counter()
        first, *_, last = (time.perf_counter() for _ in decode(model, [prompt], (), 1 + counts["new_tokens"]))
        rates |= {"prefill": len(prompt) / (first - start), "decode": counts["new_tokens"] / (last - first)}
    return rates


def _spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


@contextmanager
def _peak_memory(hardware: Hardware) -> Iterator[dict[str, int]]:
    """Afterwards, the dictionary has by how many bytes the process grew at the most."""
    gc.collect()
    release_memory(_ALL)
    process, done, found = psutil.Process(), threading.Event(), dict[str, int]()
    sizes, cuda = [process.memory_info().rss], hardware.device.type == "cuda"

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    if cuda:
        torch.cuda.reset_peak_memory_stats(hardware.device)
    before = torch.cuda.memory_allocated(hardware.device) if cuda else 0
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()
    found["peak_ram_bytes"] = max(*sizes, process.memory_info().rss) - sizes[0]
    found |= {"peak_gpu_bytes": torch.cuda.max_memory_allocated(hardware.device) - before} if cuda else {}


def soak(model: Any, seconds: float, hardware: Hardware, advance: Advance) -> dict[str, Any]:
    """Batches of equal size, sampled from random prompts. The first only warms up, and at least two follow it."""
    shape = _SOAK_ROWS[hardware.is_cpu], min(_SOAK_TOKENS, hardware.context // 2)
    generator, rounds, failures = torch.Generator().manual_seed(0), list[tuple[float, int]](), list[str]()
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    release_memory(_ALL)  # or a leak would first fill what earlier work has freed
    end = time.monotonic() + seconds

    def check(logits: Tensor) -> None:
        if not logits.sum(dtype=torch.float32).isfinite():
            raise FloatingPointError("its predictions were not finite")

    with tap(model, {Site(head, "output"): check}):
        while (start := time.monotonic()) < end or len(rounds) + len(failures) < 3:
            prompts = torch.randint(model.config.vocab_size, shape, generator=generator).tolist()
            try:
                tokens = sum(map(len, decode(model, prompts, (), shape[1], temperature=1, seed=len(rounds))))
                rounds.append((tokens / (time.monotonic() - start), _memory(hardware)))
            except (RuntimeError, FloatingPointError, MemoryError) as error:
                failures.append(shareable(error))
            advance(time.monotonic() - start)
    found = {"batches": len(rounds) + len(failures), "failures": len(failures), "errors": sorted(set(failures))[:5]}
    if len(rounds := rounds[1:]) < 2:
        return found
    third = max(1, len(rounds) // 3)
    (early, small), (late, large) = (
        map(statistics.median, zip(*part, strict=True)) for part in (rounds[:third], rounds[-third:])
    )
    rate = statistics.median(rate for rate, _ in rounds)
    return found | {
        "tokens_per_second": rate,
        "slowdown": early / late - 1,
        "memory_growth_bytes": round(large - small),
    }


def _memory(hardware: Hardware) -> int:
    device = torch.cuda.memory_reserved(hardware.device) if hardware.device.type == "cuda" else 0
    return psutil.Process().memory_info().rss + device
