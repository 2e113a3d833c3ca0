"""Divides data into what is learnt from, what chooses the best step, and what is reported on."""

import hashlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from paredown.data.folders import Skipped
from paredown.data.overlap import Overlap
from paredown.data.reading import Reading, counted, noted
from paredown.data.samples import Document, Encoder, Sample, count_tokens, digest, length, mixed, take
from paredown.data.scenes import Scene, merged
from paredown.errors import ParedownError

OWN_TEXT = "the model's own text"
OWN_SHARE = 1 / 6  # of a mix, at least: it keeps alive the abilities that the user's data does not exercise
HELD_OUT_SHARE = 0.05  # of the passages, for the report and for validation each
_NOISE_SHARE = 1 / 8
_HELPING = 150_000  # tokens that are tokenized and shuffled together
_MOST_VIEWS = 8  # of one image, in calibration
_MOST_HELD = 3_000_000  # tokens; any more are counted and forgotten
_REPEATED = "repeated rows or passages were used only once"

Choice = Sequence[bool]  # for each of the first samples, whether it is used


@dataclass
class Corpus:
    """No sample is in two parts. The user's are tokenized anew in each pass, so there may be any amount of them."""

    user: list[Sample] = field(default_factory=list)  # the start of the first pass, as far as `load` has gone
    own: list[Sample] = field(default_factory=list)
    validation: list[Sample] = field(default_factory=list)
    held_out: dict[str, list[Sample]] = field(default_factory=dict)  # by source
    notes: list[str] = field(default_factory=list)
    helpings: Callable[[int], Iterator[list[Sample]]] = lambda _: iter(())  # of the user's data, by the pass's number
    fingerprint: str = ""
    estimate: Callable[[], float] = float  # the user's tokens
    held_out_prompts: set[Document] = field(default_factory=set)
    shares: Mapping[str, float] = field(default_factory=dict)  # of the kinds of samples, if there are several

    def load(self, tokens: float) -> int:
        """Tokenize the user's data until there are `tokens`, or no more. Returns how many there are."""
        loaded = count_tokens(self.user)
        while loaded < tokens and (more := next(self._unloaded, None)) is not None:
            self.user += more
            loaded += count_tokens(more)
        return loaded

    def count(self, tokens: float) -> int:
        """As `load`, but in bounded memory. Beyond that it is an estimate, unless all `tokens` are asked for."""
        if (loaded := self.load(min(tokens, _MOST_HELD))) < _MOST_HELD or loaded >= tokens:
            return loaded
        return self._total if tokens == math.inf else max(loaded, round(min(tokens, self.estimate())))

    def first(self, tokens: float) -> list[Sample]:
        """Of the user's, with the kinds in their shares. One that runs out leaves its place empty."""
        if not self.shares:
            self.load(tokens)
            return take(self.user, tokens)
        parts = {
            kind: take((sample for sample in self.first_pass() if sample.kind == kind), share * tokens)
            for kind, share in self.shares.items()
        }
        places = {id(s): (number + 0.5) / len(part) for part in parts.values() for number, s in enumerate(part)}
        return sorted(itertools.chain(*parts.values()), key=lambda sample: places[id(sample)])

    def restrict(self, samples: list[Sample], seed: int) -> None:
        """From now on, these are all of the user's data."""

        def helpings(number: int) -> Iterator[list[Sample]]:
            yield random.Random(f"{seed} {number}").sample(samples, len(samples)) if number else samples

        self.user, self.helpings, self.estimate = list(samples), helpings, partial(count_tokens, samples)
        vars(self).update(_unloaded=iter(()), _total=count_tokens(samples))

    def hold_out(self, name: str, samples: list[Sample], eval_tokens: float, validation_tokens: float) -> list[Sample]:
        """Set the first of some written samples aside, and return the others."""
        if held_out := take(samples[: len(samples) // 2], eval_tokens):
            self.held_out[name] = held_out
        samples = samples[len(held_out) :]
        validation = take(samples[: len(samples) // 2], validation_tokens)
        self.validation += validation
        return samples[len(validation) :]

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

    def views(self, tokens: int, rng: random.Random, checking: int) -> list[Sample]:
        """The same for images. Where they are too few, some come again, cropped otherwise."""
        self.load(tokens)
        # The first `checking` tokens may be held out to check the repair, so only the others come again.
        again = self.user[min(len(self.user) // 2, math.ceil(checking / len(self.user[0]))) :] * (_MOST_VIEWS - 1)
        first = (sample.varied(rng, again=False) for sample in self.user)
        return take(itertools.chain(first, (sample.varied(rng) for sample in again)), tokens)

    def first_pass(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.helpings(0))

    def endless(
        self, seed: int, share: float | None = None, seen: int = 0, chosen: tuple[Choice, Choice] | None = None
    ) -> Iterator[Sample | None]:
        """The user's samples and a `share` of the model's own, pass after pass, with None after each pass.

        By default the two mix in proportion to their amounts. The `seen` tokens that calibration took come last in the
        first pass. Only the `chosen` samples are used, of the model's own and of the user's.
        """
        if self.shares:
            yield from mixed(partial(replace(self, user=[], shares={}).endless, seed, share, seen, chosen), self.shares)
        own, rng = count_tokens(self.own), random.Random(seed)
        user = self.count(5 * own + 1)
        if not (own and user):
            share = float(not user)
        elif share is None:
            share = max(own / (own + user), OWN_SHARE)
        sides = (
            _passes(lambda n: [rng.sample(self.own, len(self.own)) if n else self.own], seen * OWN_SHARE),
            _passes(self.helpings, seen * (1 - OWN_SHARE)),
        )
        if chosen:
            sides = (
                _passes(lambda n: _picked(self.own, chosen[0], rng if n else None), 0),
                _passes(lambda n: _picked(self.first_pass(), chosen[1], rng if n else None), 0),
            )
        given = [0, 0]
        while True:
            side = 0 if given[0] < share * (sum(given) + 1) else 1
            if (sample := next(sides[side])) is not None or side == (share < 1):
                given[side] += len(sample or ())
                yield sample

    @cached_property
    def _unloaded(self) -> Iterator[list[Sample]]:
        return self.helpings(0)

    @cached_property
    def _total(self) -> int:
        return count_tokens(self.first_pass())


def divide(
    data: Sequence[Reading],
    eval_data: Sequence[Reading],
    encoder: Encoder,
    eval_tokens: int,
    validation_tokens: int,
    seed: int,
    examiner: Encoder | None = None,
) -> Corpus:
    """Set the held-out parts of the user's data aside, before any use. They come from each source's first window.

    The `examiner` makes the report's samples, if they are cut otherwise.
    """
    corpus, fingerprint, examiner = Corpus(), hashlib.sha256(), examiner or encoder
    for reading in eval_data:
        corpus.held_out[unique_name(reading.name, corpus.held_out)] = spread(
            reading, examiner, eval_tokens, corpus.notes
        )
    overlap = Overlap(document for reading in eval_data for document in reading.documents)
    taken: set[Document] = set()
    sources, aside, repeats = [], [*overlap.documents], []
    # An image may be in several sources. It counts as the first one's, with all that they say about it.
    joined: dict[Any, Any] = {s: s for s in merged(d for each in data for d in each.documents if isinstance(d, Scene))}
    for reading in data:
        if not (documents := overlap.remove(joined.get(each, each) for each in reading.documents)):
            raise ParedownError(f"All of {reading.name} is also in --eval-data. Held-out data must be different data.")
        corpus.notes += noted(reading.name, _overlapping(reading.documents, documents))
        pieces = set(found := list(encoder.pieces(documents))) - taken
        repeats += noted(reading.name, Skipped({_REPEATED: len(found) - len(pieces)}))
        if not pieces:
            continue
        taken |= pieces
        # The order depends on the text alone, so every command holds out the same passages whatever its seed.
        ordered = sorted(
            pieces, key=lambda piece: digest(piece.images or piece.key if isinstance(piece, Scene) else piece)
        )
        fingerprint.update(b"".join(map(digest, ordered)))
        part = max(1, int(len(ordered) * HELD_OUT_SHARE)) if len(ordered) >= 3 else 0
        parts = iter(ordered)
        if not eval_data and (held_out := _set_aside(parts, part, examiner, eval_tokens)):
            corpus.held_out[unique_name(reading.name, corpus.held_out)] = held_out
        elif not eval_data:
            corpus.notes.append(f"{reading.name} is too small to hold a part out, so nothing is measured on it.")
        corpus.validation += _set_aside(parts, part, encoder, validation_tokens / len(data))
        sources.append((list(parts), reading.later, _noting(corpus.notes, reading.name)))
        aside += ordered[: len(ordered) - len(sources[-1][0])]
        _usable(take(_encoded(sources[-1][0], encoder), 1), reading, encoder)

    def samples(first: list[Document], later: Any, note: Any, rng: random.Random) -> Iterator[Sample]:
        yield from _encoded(rng.sample(first, len(first)), encoder)
        used, skipped = set(aside) if joined and later else taken, Skipped()
        for window in later(skipped) if later else ():
            found = list(encoder.pieces(documents := overlap.remove(window)))
            pieces = [piece for piece in dict.fromkeys(found) if piece not in used]
            skipped.update(_overlapping(window, documents) + Skipped({_REPEATED: len(found) - len(pieces)}))
            note(skipped)
            yield from _encoded(rng.sample(pieces, len(pieces)), encoder)

    def estimate(first: list[Document], later: Any) -> float:
        return math.inf if later else count_tokens(encoder.encode(some := first[:500])) * len(first) / len(some)

    corpus.estimate = cache(lambda: sum(estimate(first, later) for first, later, _ in sources))
    corpus.held_out_prompts = {prompt for document in aside for prompt in _prompts(document)}
    barred = {sample for part in (*corpus.held_out.values(), corpus.validation) for sample in part}
    corpus.helpings = partial(_helpings, [partial(samples, *source) for source in sources], barred, seed)
    corpus.fingerprint = fingerprint.hexdigest()[:16]
    corpus.notes += [note for reading in (*data, *eval_data) for note in reading.notes] + repeats
    return corpus


def spread(reading: Reading, encoder: Encoder, tokens: int, notes: list[str] | None = None) -> list[Sample]:
    """Evenly spaced samples of one source, about `tokens` tokens in all."""
    plenty = max(40 * tokens, 2_000_000)  # characters; tokenizing more would only take time
    stride = max(1, sum(length(each) for each in reading.documents if not isinstance(each, Scene)) // plenty)
    samples = sorted(_usable(encoder.encode(reading.documents[::stride]), reading, encoder), key=lambda s: s.kind)
    wanted = min(len(samples), max(1, round(len(samples) * tokens / count_tokens(samples))))
    if wanted < len(samples) and isinstance(reading.documents[0], Scene) and notes is not None:
        notes.append(f"{reading.name}: {wanted:,} of {len(samples):,} samples were scored. --eval-samples sets that.")
    return evenly(samples, wanted)


def evenly(items: Sequence[Any], most: int | None) -> list[Any]:
    count = min(len(items), most or len(items))
    return [items[index * len(items) // count] for index in range(count)]


def unique_name(name: str, taken: Iterable[str]) -> str:
    names, result, number = set(taken), name, 1
    while result in names:
        number += 1
        result = f"{name} ({number})"
    return result


def _overlapping(documents: Sequence[Document], remains: Sequence[Document]) -> Skipped:
    unit, measure = ("images", bool) if documents and isinstance(documents[0], Scene) else ("characters", length)
    amount = sum(map(measure, documents)) - sum(map(measure, remains))
    return Skipped({f"{unit} that are also in --eval-data were not used": amount})


def _noting(notes: list[str], name: str) -> Callable[[Skipped], None]:
    """Keeps the notes on a source's later windows at the counts of the pass that has gone furthest."""
    most, start = Skipped(), f"{name}, after its first window: "

    def note(skipped: Skipped) -> None:
        most.update(skipped - most)
        notes[:] = [each for each in notes if not each.startswith(start)] + [f"{start}{n}." for n in counted(most)]

    return note


def _usable(samples: list[Sample], reading: Reading, encoder: Encoder) -> list[Sample]:
    if not samples:
        raise ParedownError(encoder.nothing_in(reading.name))
    return samples


def _prompts(document: Document) -> list[Document]:
    """Those that it answers, or that it could be read as."""
    if isinstance(document, str):
        return [(("user", document.strip()),)]
    if isinstance(document, Scene):
        return []
    return [document[:turn] for turn, (role, _) in enumerate(document, 1) if role == "user"]


def _set_aside(documents: Iterator[Document], most: int, encoder: Encoder, tokens: float) -> list[Sample]:
    """About `tokens` tokens from the next `most` documents, which are all used up."""
    return take(_encoded(list(itertools.islice(documents, most)), encoder), tokens)


def _helpings(
    sources: Sequence[Callable[[random.Random], Iterator[Sample]]], barred: set[Sample], seed: int, number: int
) -> Iterator[list[Sample]]:
    """One pass, in shuffled helpings with an equal share from each source that has any left."""
    rng = random.Random(f"{seed} {number}" if number else seed)
    streams = [source(rng) for source in sources]
    while helping := [sample for stream in streams for sample in take(stream, _HELPING / len(streams))]:
        rng.shuffle(helping)
        yield [sample for sample in helping if sample not in barred]


def _passes(helpings: Callable[[int], Iterable[list[Sample]]], late: float) -> Iterator[Sample | None]:
    for number in itertools.count():
        rest = itertools.chain.from_iterable(helpings(number))
        samples = itertools.chain(rest, take(rest, 0 if number else late))
        if (first := next(samples, None)) is None:
            raise ParedownError("Nothing is left to train on once the held-out parts are set aside. Give more data.")
        yield from itertools.chain([first], samples, [None])


def _picked(samples: Iterable[Sample], choice: Choice, rng: random.Random | None) -> Iterator[list[Sample]]:
    picked = itertools.compress(itertools.islice(samples, len(choice)), choice)
    while helping := take(picked, _HELPING):
        yield rng.sample(helping, len(helping)) if rng else helping


def _encoded(documents: Iterable[Document], encoder: Encoder) -> Iterator[Sample]:
    return (sample for document in documents for sample in encoder.encode([document]))
