"""Divides data into what is learnt from, what chooses the best step, and what is reported on."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from paredown.data.overlap import Overlap
from paredown.data.reading import Reading
from paredown.data.samples import Document, Encoder, Sample, count_tokens, length, take
from paredown.errors import ParedownError

OWN_TEXT = "the model's own text"
OWN_SHARE = 1 / 6  # of a mix, at least: it keeps alive the abilities that the user's data does not exercise
_NOISE_SHARE = 1 / 8
_HELPING = 150_000  # tokens that are tokenized and shuffled together
_HELD_OUT_SHARE = 0.05  # of the passages, for the report and for validation each


@dataclass
class Corpus:
    """No sample is in two parts."""

    user: list[Sample] = field(default_factory=list)  # shuffled; as much as `load` has tokenized
    own: list[Sample] = field(default_factory=list)
    validation: list[Sample] = field(default_factory=list)
    held_out: dict[str, list[Sample]] = field(default_factory=dict)  # by source
    notes: list[str] = field(default_factory=list)
    unread: Iterator[list[Sample]] = field(default_factory=lambda: iter(()))

    def load(self, tokens: float) -> int:
        """Tokenize the user's data until there are `tokens`, or no more. Returns how many there are."""
        loaded = count_tokens(self.user)
        while loaded < tokens and (more := next(self.unread, None)) is not None:
            self.user += more
            loaded += count_tokens(more)
        return loaded

    def add_own(self, samples: list[Sample], eval_tokens: int, validation_tokens: int, learn: bool) -> None:
        if held_out := take(samples[: len(samples) // 2], eval_tokens):
            self.held_out[OWN_TEXT] = held_out
        samples = samples[len(held_out) :]
        validation = take(samples[: len(samples) // 2], validation_tokens)
        self.validation += validation
        self.own = samples[len(validation) :] if learn else []

    def calibration(self, tokens: int, rng: random.Random, vocabulary: int = 0) -> list[Sample]:
        """About `tokens` tokens without repeats. The model's own make up for any that the user's lack.

        With a `vocabulary`, random tokens below it stand in for the model's own. Low ids, the common ones, prevail.
        """
        own = take(self.own, max(tokens * OWN_SHARE, tokens - self.load(tokens)))
        if vocabulary:
            size = min(64, max(map(len, self.user)))
            rows = (tuple(int(vocabulary * rng.random() ** 2) for _ in range(size)) for _ in itertools.count())
            own = take((Sample(ids, (True,) * size) for ids in rows), min(tokens, self.load(tokens)) * _NOISE_SHARE)
        samples = own + take(self.user, tokens - count_tokens(own))
        return rng.sample(samples, len(samples))

    def endless(self, rng: random.Random) -> Iterator[Sample]:
        """The user's samples and the model's own, mixed in proportion to their amounts, pass after pass."""
        own = count_tokens(self.own)
        share = own / (own + self.load(4 * own + 1))
        share = max(share, OWN_SHARE) if own else 0.0
        passes = _passes(self.own, rng), self._user_passes(rng)
        given = [0, 0]
        while True:
            side = 0 if given[0] < share * (sum(given) + 1) else 1
            sample = next(passes[side])
            given[side] += len(sample)
            yield sample

    def _user_passes(self, rng: random.Random) -> Iterator[Sample]:
        yield from list(self.user)
        for more in self.unread:
            self.user += more
            yield from more
        yield from _passes(self.user, rng)


def divide(
    data: Sequence[Reading],
    eval_data: Sequence[Reading],
    encoder: Encoder,
    eval_tokens: int,
    validation_tokens: int,
    seed: int,
) -> Corpus:
    """Set the held-out parts of the user's data aside, before any use."""
    corpus, rng = Corpus(), random.Random(seed)
    for reading in eval_data:
        corpus.held_out[unique_name(reading.name, corpus.held_out)] = spread(reading, encoder, eval_tokens)
    overlap = Overlap(document for reading in eval_data for document in reading.documents)
    taken: set[Document] = set()
    streams = []
    for reading in data:
        if not (documents := overlap.remove(reading.documents)):
            raise ParedownError(f"All of {reading.name} is also in --eval-data. Held-out data must be different data.")
        if removed := sum(map(length, reading.documents)) - sum(map(length, documents)):
            corpus.notes.append(f"{reading.name}: {removed:,} characters that are also in --eval-data were not used.")
        if not (pieces := set(encoder.pieces(documents)) - taken):
            continue
        taken |= pieces
        # The order depends on the text alone, so every command holds out the same passages whatever its seed.
        ordered = sorted(pieces, key=_digest)
        part = max(1, int(len(ordered) * _HELD_OUT_SHARE)) if len(ordered) >= 3 else 0
        parts = iter(ordered)
        if not eval_data and (held_out := _set_aside(parts, part, encoder, eval_tokens)):
            corpus.held_out[unique_name(reading.name, corpus.held_out)] = held_out
        elif not eval_data:
            corpus.notes.append(f"{reading.name} is too small to hold a part out, so nothing is measured on it.")
        corpus.validation += _set_aside(parts, part, encoder, validation_tokens / len(data))
        rest = list(parts)
        stream = _encoded(rng.sample(rest, len(rest)), encoder)
        streams.append(itertools.chain(_usable(take(stream, 1), reading, encoder), stream))
    corpus.unread = _rounds(streams, {s for part in (*corpus.held_out.values(), corpus.validation) for s in part}, rng)
    corpus.notes += [note for reading in (*data, *eval_data) for note in reading.notes]
    return corpus


def spread(reading: Reading, encoder: Encoder, tokens: int) -> list[Sample]:
    """Evenly spaced samples of one source, about `tokens` tokens in all."""
    plenty = max(40 * tokens, 2_000_000)  # characters; tokenizing more would only take time
    stride = max(1, sum(map(length, reading.documents)) // plenty)
    samples = _usable(encoder.encode(reading.documents[::stride]), reading, encoder)
    wanted = min(len(samples), max(1, round(len(samples) * tokens / count_tokens(samples))))
    return [samples[index * len(samples) // wanted] for index in range(wanted)]


def skipped(encoder: Encoder) -> list[str]:
    note = f"{encoder.skipped} chats were skipped: they have no answer within --seq-len {encoder.length}."
    return [note] if encoder.skipped else []


def unique_name(name: str, taken: Iterable[str]) -> str:
    names, result, number = set(taken), name, 1
    while result in names:
        number += 1
        result = f"{name} ({number})"
    return result


def _usable(samples: list[Sample], reading: Reading, encoder: Encoder) -> list[Sample]:
    if not samples:
        raise ParedownError(
            f"{reading.name} has nothing to predict: no text of two tokens, and no chat with an answer within "
            f"--seq-len {encoder.length}. Raise --seq-len, or give other data."
        )
    return samples


def _set_aside(documents: Iterator[Document], most: int, encoder: Encoder, tokens: float) -> list[Sample]:
    """About `tokens` tokens from the next `most` documents, which are all used up."""
    return take(_encoded(list(itertools.islice(documents, most)), encoder), tokens)


def _rounds(streams: Sequence[Iterator[Sample]], barred: set[Sample], rng: random.Random) -> Iterator[list[Sample]]:
    """Shuffled helpings with an equal share from each source that has any left."""
    while helping := [sample for stream in streams for sample in take(stream, _HELPING / len(streams))]:
        rng.shuffle(helping)
        yield [sample for sample in helping if sample not in barred]


def _passes(samples: list[Sample], rng: random.Random) -> Iterator[Sample]:
    while samples:
        yield from rng.sample(samples, len(samples))


def _encoded(documents: Iterable[Document], encoder: Encoder) -> Iterator[Sample]:
    return (sample for document in documents for sample in encoder.encode([document]))


def _digest(document: Document) -> bytes:
    return hashlib.sha256(repr(document).encode()).digest()
