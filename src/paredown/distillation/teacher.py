"""What the teacher's head reads, for any batch: computed at once, ahead and block by block, or read from a cache."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paredown.calibration import Calibration
from paredown.checkpoint.source import Source
from paredown.data.samples import Sample, count_tokens, take
from paredown.distillation.cache import Cache
from paredown.hardware import Hardware
from paredown.losses import cached_rows, chunks, cross_entropy
from paredown.progress import Advance
from paredown.shelf import Shelf
from paredown.tasks import Batch
from paredown.tasks.sight import Sight, remembered

_RANKED_TOGETHER = 32_000  # tokens


class Teacher:
    """`model` is a frozen copy of `source` on the device. With a `shelf`, it holds one block at a time."""

    def __init__(self, model: Any, source: Source, shelf: Shelf | None = None, cache: Cache | None = None) -> None:
        self.model, self.source, self.shelf, self.cache = model, source, shelf, cache
        self.task = source.task
        self.sight: Sight | None = None
        self.ready: dict[int, Tensor] = {}  # by the batch's identity, until it is asked for
        self.kept: dict[int, Tensor] = {}
        self.cached_tokens = 0

    def head(self, batch: Batch) -> nn.Module:
        return self.task.head(self.model, batch.kind)

    def compute(self, batch: Batch) -> Tensor:
        return self.task.features(self.model, remembered(batch, self.sight))

    @torch.no_grad()
    def prepare(self, batches: Sequence[Batch]) -> None:
        """Take all these batches through one block before the next is read. Each must then be asked for."""
        if self.shelf is None:
            return
        missing = [b for b in batches if not (self.cache and all(sample in self.cache for sample in b.samples))]
        if not missing:
            return
        structure = self.source.structure
        streams = Calibration(self.task, structure.tower, missing, self.shelf)
        streams.enter(self.model, "stream")
        for number, block in enumerate(structure.blocks(self.model, structure.tower)):
            streams.advance(block, number, "stream")
        for index, batch in enumerate(missing):
            self.ready[id(batch)] = streams.leave(self.model, streams["stream", index], index).cpu()
        streams.discard("stream")

    @torch.no_grad()
    def features(self, batch: Batch, again: bool = False) -> Tensor:
        """`again`: this very batch will be asked for more than once."""
        if (features := self.kept.get(id(batch))) is None:
            features = self._features(batch)
        if again:
            self.kept[id(batch)] = features.cpu()
        return features.to(batch.real.device)

    def _features(self, batch: Batch) -> Tensor:
        computed = self.ready.pop(id(batch), None)
        stored = [self.cache.get(sample) if self.cache else None for sample in batch.samples]
        if self.cache and len(found := [part for part in stored if part is not None]) == len(stored):
            self.cached_tokens += batch.tokens
            return torch.cat(found)
        computed = self.compute(batch) if computed is None else computed
        if self.cache is None:
            return computed
        # What is stored comes first, so that a resumed run, which finds more stored, is taught the very same.
        parts = list(computed.cpu().split([sample.targets for sample in batch.samples]))
        for number, sample in enumerate(batch.samples):
            if (earlier := self.cache.get(sample)) is not None:
                parts[number] = earlier
            elif not sample.attempt:
                self.cache.put(sample, parts[number])
        return torch.cat(parts)

    @torch.no_grad()
    def easiest(
        self, samples: Iterable[Sample], share: float, tokens: float, hardware: Hardware, advance: Advance
    ) -> tuple[list[bool], int]:
        """Whether each of the first samples is in the `share` with the least loss; and those samples' tokens.

        It ranks a few samples at a time, until `tokens` are chosen, so the data may be of any size.
        """
        choice: list[bool] = []
        waiting, chosen = iter(samples), 0
        while chosen < tokens and (some := take(waiting, _RANKED_TOGETHER)):
            batches = self.task.batches(some, hardware)
            self.prepare(batches)
            losses = dict(itertools.chain.from_iterable(map(self._sample_losses, batches)))
            kinds = ([sample for sample in some if sample.kind == kind] for kind in {sample.kind for sample in some})
            easy = {s for own in kinds for s in take(sorted(own, key=losses.__getitem__), share * count_tokens(own))}
            choice += [sample in easy for sample in some]
            chosen += count_tokens(sample for sample in some if sample in easy)
            advance(count_tokens(some))
        return choice, chosen

    @torch.no_grad()
    def own_loss(self, batches: Sequence[Batch]) -> float | None:
        """On batches that will be asked for again. None if they have no labels."""
        self.prepare(batches)
        taught = [(batch, self.features(batch, again=True)) for batch in batches]
        losses = [self._losses(batch, features)[batch.labels >= 0] for batch, features in taught if not batch.embeds]
        return torch.cat(losses).mean().item() if any(map(len, losses)) else None

    def _sample_losses(self, batch: Batch) -> Iterator[tuple[Sample, float]]:
        parts = self._losses(batch, self.features(batch)).cpu().split([sample.targets for sample in batch.samples])
        return zip(batch.samples, (part.mean().item() for part in parts), strict=True)

    def _losses(self, batch: Batch, features: Tensor) -> Tensor:
        """Where there is no label, the teacher's own answer stands in."""
        losses = []
        for rows in chunks(features):
            logits, labels = self.head(batch)(features[rows]), batch.labels[rows]
            labels = torch.where(labels < 0, logits.argmax(-1), labels)
            losses += [cross_entropy(logits[at], labels[at])[0] for at in chunks(logits, cached_rows(logits))]
        return torch.cat(losses)
