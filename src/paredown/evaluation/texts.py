"""Scores for written captions and answers, against what people wrote."""

import difflib
import re
import shutil
import statistics
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from paredown.errors import require_packages

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(
    r"[\u3040-\u30ff\u4e00-\u9fff]|'?[^\W\u3040-\u30ff\u4e00-\u9fff]+(?:[.-][^\W\u3040-\u30ff\u4e00-\u9fff]+)*"
)
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_PLAIN = {word: str(number) for number, word in enumerate(_NUMBERS)} | {"none": "0", "a": "", "an": "", "the": ""}


def check_caption_metrics() -> None:
    require_packages("Scoring captions", "pycocoevalcap")


def caption_scores(written: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """As fractions: a CIDEr of 1.33 is printed as 133 in papers."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    found = {number: [words(text)] for number, text in enumerate(written)}
    wanted = {number: list(map(words, texts)) for number, texts in enumerate(references)}
    scores = {
        "cider": Cider().compute_score(wanted, found)[0],
        "bleu4": Bleu(4).compute_score(wanted, found, verbose=0)[0][3],
        "rouge_l": Rouge().compute_score(wanted, found)[0],
    }
    if _has_spice():
        from pycocoevalcap.spice.spice import Spice

        scores["spice"] = Spice().compute_score(wanted, found)[0]
    return {name: float(score) for name, score in scores.items()}


def answer_accuracy(answer: str, given: Sequence[str]) -> float:
    """VQA's: a third for each person who agrees, averaged over leaving one out. With few, one who agrees is enough."""
    agrees = [_answer(answer) == _answer(other) for other in given]
    if len(given) < 4:
        return float(any(agrees))
    return statistics.mean(min(1.0, (sum(agrees) - own) / 3) for own in agrees)


def holds_answer(answer: str, given: Sequence[str]) -> float:
    """The same for a chat model, which answers in sentences: an answer counts if its first sentence holds it."""
    if letters := [found[1] for other in given if (found := re.fullmatch(r"(?:Answer: *)?([A-Z])\.?", other))]:
        return float(re.findall(r"\b[A-Z]\b(?! [a-z])", answer)[:1] == letters[:1])  # a choice, and not an article
    sentence = " ".join(["", *_answer(re.split(r"(?<=[.!?])\s|[。\n]", answer.strip())[0]), ""])
    held = (other for other in given if all(f" {part} " in sentence for part in _answer(other)))
    return max((answer_accuracy(other, given) for other in held), default=0.0)


def overlap(one: str, other: str) -> float:
    """The share of their words that two texts have in the same order."""
    return difflib.SequenceMatcher(None, words(one).split(), words(other).split(), autojunk=False).ratio()


def words(text: str) -> str:
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).lower()))


def _answer(text: str) -> list[str]:
    """A list of things may be in any order. A tokenizer may have put spaces into a number or around a hyphen."""
    text = re.sub(r"(?<=\d), ?(?=\d{3}\b)|(?<=\d\.) (?=\d)| ?' ?", "", text).replace("-", " ")
    parts = (words(part).split() for part in text.split(","))
    return sorted(" ".join(filter(None, (_PLAIN.get(word, word) for word in part))) for part in parts)


def _has_spice() -> bool:
    """Without Stanford's parser in its folder, pycocoevalcap would start to download that."""
    import pycocoevalcap.spice

    folder = Path(pycocoevalcap.spice.__path__[0]) / "lib"
    return shutil.which("java") is not None and (folder / "stanford-corenlp-3.6.0.jar").is_file()
