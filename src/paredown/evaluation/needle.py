"""A number is hidden in a long text, and the model is asked for it."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from paredown.data.decoding import complete, decode
from paredown.data.samples import Encoder
from paredown.hardware import Hardware
from paredown.progress import Advance

SHORTEST = 128  # tokens
_ANSWER = 12  # tokens, which count towards the length
_AT_ONCE = {True: 4096, False: 32_768}  # tokens of all rows, by whether it is a CPU
_MARK = "\ue000"  # stands for the text while the chat template is applied
_NAMES = "Maple", "Harbor", "Falcon", "Cedar", "Meadow"
_WHO = "The baker; A neighbour; The old teacher; My cousin; A traveller; The gardener; Her brother; A young painter"
_WHAT = (
    "walked to the market; read a long letter; mended the fence; watched the boats; cooked some soup; "
    "waited for the train; swept the yard; talked about the weather; carried wood inside; looked at a map"
)
_WHEN = "in the morning; after lunch; before the rain; late at night; on a cold day; as the sun went down; last spring"


def find_needles(
    model: Any, encoder: Encoder, lengths: Sequence[int], depths: Sequence[float], hardware: Hardware, advance: Advance
) -> dict[str, Any]:
    """`found` has a row for each length. `longest` is that up to which all were found, or 0."""
    found = []
    for length in lengths:
        cases, row = [haystack(encoder, length, depth) for depth in depths], list[bool]()
        while len(row) < len(cases):
            prompts, numbers = zip(
                *cases[len(row) : len(row) + max(1, _AT_ONCE[hardware.is_cpu] // length)], strict=True
            )
            answers = encoder.tokenizer.batch_decode(complete(decode(model, prompts, encoder.ends, _ANSWER)))
            row += (number in re.sub(r"[\s,]", "", text) for number, text in zip(numbers, answers, strict=True))
            advance(length * len(prompts))
        found.append(row)
    passed = itertools.takewhile(lambda pair: all(pair[1]), zip(lengths, found, strict=True))
    longest = max((length for length, _ in passed), default=0)
    return {"lengths": list(lengths), "depths": list(depths), "found": found, "longest": longest}


def haystack(encoder: Encoder, length: int, depth: float) -> tuple[list[int], str]:
    """A prompt that just leaves room for the answer, which it begins; and the number."""
    rng = random.Random(f"{length} {depth}")
    name, number = rng.choice(_NAMES), str(rng.randrange(10_000, 100_000))
    before, after = encoder.around(f"{_MARK}\n\nWhat is the secret number of project {name}?", _MARK)
    after += encoder.ids(f"The secret number of project {name} is")
    needle = encoder.ids(f" The secret number of project {name} is {number}.")
    room, filler, starts = length - _ANSWER - len(before + needle + after), list[int](), [0]
    for sentence in _sentences(rng):
        if len(filler) >= room:
            break
        filler += encoder.ids(sentence)
        starts.append(len(filler))
    room = max(0, room)
    filler, starts = filler[len(filler) - room :], [start - len(filler) + room for start in starts]  # it ends whole
    at = min((start for start in (0, *starts) if start >= 0), key=lambda start: abs(start - depth * room))
    return [*before, *filler[:at], *needle, *filler[at:], *after], number


def _sentences(rng: random.Random) -> Iterator[str]:
    while True:
        yield " {} {} {}.".format(*(rng.choice(part.split("; ")) for part in (_WHO, _WHAT, _WHEN)))
