"""What a language model writes: to built-in prompts, for a person to compare, and to those whose answers are known."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from paredown.data.chats import Chat
from paredown.data.decoding import complete, decode
from paredown.data.prompts import OPENINGS, QUESTIONS
from paredown.data.quiz import QUIZ, is_in, is_right
from paredown.data.samples import Encoder
from paredown.evaluation.intervals import Intervals, means
from paredown.evaluation.texts import answer_accuracy, holds_answer, words
from paredown.hardware import Hardware

NO_BLEU = "BLEU and ROUGE need packages that are not installed. Run: pip install sacrebleu rouge-score"
_AT_ONCE = {True: 8192, False: 65_536}  # tokens of all rows, by whether it is a CPU
_SHORT = 5  # words of a reference that an answer need only hold
_RUN, _LEAST_RUNS = 4, 16  # tokens; and so many runs of them, of which half must repeat, make a loop


@dataclass(frozen=True)
class Answer:
    text: str
    ended: bool
    loops: bool


def answer(model: Any, encoder: Encoder, prompts: Sequence[str | Chat], limit: int, hardware: Hardware) -> list[Answer]:
    """Greedily. A prompt that leaves no room loses its start."""
    limit, answers = min(limit, encoder.length // 2), dict[int, Answer]()
    rows = [encoder.prompt(prompt)[limit - encoder.length :] for prompt in prompts]
    waiting = sorted(range(len(rows)), key=lambda number: -len(rows[number]))
    while len(answers) < len(rows):
        count = max(1, _AT_ONCE[hardware.is_cpu] // (len(rows[waiting[len(answers)]]) + limit))
        group = waiting[len(answers) : len(answers) + count]
        for number, ids in zip(
            group, complete(decode(model, [rows[n] for n in group], encoder.ends, limit)), strict=True
        ):
            text = encoder.tokenizer.decode(ids, skip_special_tokens=True)
            answers[number] = Answer(text, ids[-1] in encoder.ends, loops(ids))
    return [answers[number] for number in range(len(rows))]


def loops(ids: Sequence[int]) -> bool:
    runs = [tuple(ids[start : start + _RUN]) for start in range(len(ids) - _RUN + 1)]
    return len(runs) >= _LEAST_RUNS and 2 * len(set(runs)) <= len(runs)


def built_in(model: Any, encoder: Encoder, limit: int, quiz: bool, hardware: Hardware) -> dict[str, Any]:
    """The report's `answers`; and with the `quiz`, its figures by language, and how all its answers end."""
    chat = bool(encoder.tokenizer.chat_template)
    shown = QUESTIONS if chat else OPENINGS
    asked = [(language, *pair) for language, pairs in QUIZ.items() for pair in pairs.items() if quiz]
    prompts: list[Any] = [(("user", text),) if chat else text for text in shown]
    prompts += [(("user", text),) for _, text, _ in asked]
    answers = answer(model, encoder, prompts, limit, hardware)
    samples, scores = list(zip(shown, answers, strict=False)), dict[str, dict[str, list[float]]]()
    for (language, text, right), given in zip(asked, answers[len(shown) :], strict=True):
        samples += [(text, given)] * (language not in scores and language != "English")
        listed = scores.setdefault(language, {"right": [], "in_language": []})
        listed["right"].append(is_right(given.text, right))
        listed["in_language"].append(is_in(language, given.text.replace(text, "")))
    found: dict[str, Any] = {"answers": [{"prompt": p, "answer": a.text, "ended": a.ended} for p, a in samples]}
    if quiz:
        counts = {
            name: {"asked": len(s["right"])} | {key: sum(v) for key, v in s.items()} for name, s in scores.items()
        }
        found |= {"languages": counts, "endings": means(_endings(answers[len(shown) :], chat))[0]}
    return found


def reply_scores(
    model: Any, encoder: Encoder, chats: Sequence[Chat], limit: int, hardware: Hardware
) -> tuple[dict[str, float], Intervals]:
    """Each chat ends with its reference."""
    answers = answer(model, encoder, [chat[:-1] for chat in chats], limit, hardware)
    texts, references = [each.text.strip() for each in answers], [chat[-1][1].strip() for chat in chats]
    figures, intervals = text_scores(texts, references)
    ends = means(_endings(answers, True))
    return figures | ends[0], intervals | ends[1]


def text_scores(texts: Sequence[str], references: Sequence[str]) -> tuple[dict[str, float], Intervals]:
    """Chinese and Japanese have no spaces, so their characters count as words."""
    pairs = list(zip(texts, references, strict=True))
    scores = {"answer_accuracy": [_agrees(*pair) for pair in pairs]}
    if not can_score_overlap():
        return means(scores)
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import BLEU

    rouge = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: words(text).split()))
    scores["rouge_l"] = [rouge.score(reference, text)["rougeL"].fmeasure for text, reference in pairs]
    figures, intervals = means(scores)
    spaced = [[re.sub(r"([\u3040-\u30ff])", r" \1 ", text) for text in side] for side in (texts, references)]
    dense = any(re.search(r"[\u3040-\u30ff\u4e00-\u9fff]", text) for text in references)
    bleu = BLEU(tokenize="zh" if dense else "13a").corpus_score(spaced[0], spaced[1:])
    return figures | {"bleu4": bleu.score / 100}, intervals


def can_score_overlap() -> bool:
    return all(map(find_spec, ("sacrebleu", "rouge_score")))


def _agrees(text: str, reference: str) -> float:
    if result := re.search(r"####\s*(\S+)\s*$", reference):  # as GSM8K marks it
        numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
        return float(bool(numbers) and re.sub(r",|\.0+$", "", numbers[-1]) == result[1].replace(",", ""))
    return (holds_answer if 0 < len(words(reference).split()) <= _SHORT else answer_accuracy)(text, [reference])


def _endings(answers: Sequence[Answer], chat: bool) -> dict[str, list[float]]:
    """A model without a chat template is not meant to stop."""
    found: dict[str, list[float]] = {"looping": [each.loops for each in answers]}
    return found | ({"unended": [not each.ended for each in answers]} if chat else {})
