"""What a language model is examined in, besides its held-out samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paredown.checkpoint.source import Source
from paredown.data.chats import Chat
from paredown.data.choices import Question, holds_choices, read_choices
from paredown.data.corpus import evenly, unique_name
from paredown.data.quiz import QUIZ
from paredown.data.reading import public_name
from paredown.data.samples import Encoder, Rolling, Sample, digest
from paredown.errors import ParedownError
from paredown.evaluation.cost import amounts
from paredown.evaluation.harness import Harness
from paredown.evaluation.needle import SHORTEST
from paredown.hardware import Hardware
from paredown.options import DataOptions, JobOptions
from paredown.sizes import parse_lengths

# By whether it is a CPU.
_REPLIES, _NEEDLE_WORK = {True: 16, False: 256}, {True: 1.5e11, False: 3e14}  # the latter: tokens times parameters
_FEW_DEPTHS, _DEPTHS = (0.1, 0.5, 0.9), (0.0, 0.25, 0.5, 0.75, 1.0)
_GLIMPSE, _BRIEF, _LONG = 24, 96, 256  # tokens of an answer


@dataclass
class Syllabus:
    """Making one checks all that it will need."""

    speed: bool = False
    shown: int = 0  # tokens of an answer to a built-in prompt. At 0, none is asked
    quiz: bool = False
    replies: int = 0
    reply_tokens: int = 0
    lengths: Sequence[int] = ()  # of the needle's texts
    depths: Sequence[float] = ()
    questions: dict[str, list[Question]] = field(default_factory=dict)  # by file
    harness: Harness | None = None
    notes: list[str] = field(default_factory=list)  # on what was left out of those files

    @classmethod
    def of(
        cls, source: Source, options: DataOptions, hardware: Hardware, writes: bool, time: str = "enough"
    ) -> "Syllabus":
        """`writes`: that would not take too long. `time` may also be "short", or "none" for more than the samples."""
        speed = options.speed == "on" or (options.speed == "auto" and (time != "none" or source.task.sees))
        if not source.task.generates:
            return cls(speed)
        job, cpu = isinstance(options, JobOptions), hardware.is_cpu
        full = writes and time == "enough" and bool(options.output)  # a report is written, and there is time for it
        quiz = options.languages == "on" or (options.languages == "auto" and full)
        if full or quiz:
            shown = options.reply_tokens or _BRIEF
        else:
            shown = (options.reply_tokens or _GLIMPSE) * (writes and job and time != "none")
        replies = _REPLIES[cpu] * (full or (writes and not job))
        syllabus = cls(
            speed=speed,
            shown=shown,
            quiz=quiz,
            replies=replies if options.replies is None else options.replies,
            reply_tokens=options.reply_tokens or (_BRIEF if job else _LONG),
            lengths=_lengths(source, options, hardware, full),
            depths=_FEW_DEPTHS if options.needle == "auto" and cpu else _DEPTHS,
        )
        syllabus._read_tasks(options)
        return syllabus

    def _read_tasks(self, options: DataOptions) -> None:
        held_out = options.eval_data if isinstance(options, JobOptions) else options.data
        files = [name for name in options.tasks if Path(name).expanduser().exists()]
        names = [name.strip() for listed in options.tasks if listed not in files for name in listed.split(",")]
        for name in files + list(filter(holds_choices, held_out)):
            questions = read_choices(name, self.notes)
            self.questions[unique_name(public_name(name), self.questions)] = evenly(questions, options.eval_samples)
        if names:
            self.harness = Harness(names, options.shots, options.eval_samples, options.seed)
        elif options.shots is not None:
            raise ParedownError("--shots is for lm-eval's tasks. Name some with --tasks, or leave it out.")
        if options.eval_samples and not (names or self.questions):
            raise ParedownError("--eval-samples counts images or questions. For text, give --eval-tokens.")

    def chats(self, held_out: Mapping[str, Sequence[Sample]]) -> dict[str, list[Chat]]:
        """Those that are to be answered, by source, each up to its last answer."""
        found = {}
        for name, samples in held_out.items() if self.replies else ():
            ends = ((s.chat, [n for n, (role, _) in enumerate(s.chat, 1) if role == "assistant"]) for s in samples)
            if chats := [chat[: turns[-1]] for chat, turns in ends if turns]:
                found[name] = evenly(chats, self.replies)
        return found

    def work(self, held_out: Mapping[str, Sequence[Sample]], hardware: Hardware) -> tuple[int, int]:
        """Roughly the tokens that one model reads, and the steps in which it writes."""
        timed, chats = amounts(hardware), self.chats(held_out)
        tokens = sum(self.lengths) * len(self.depths) + 48 * sum(map(len, self.questions.values()))
        tokens += self.quiz * sum(map(len, QUIZ.values())) * 2 * self.shown
        tokens += sum(map(len, chats.values())) * 2 * self.reply_tokens
        steps = self.shown + len(chats) * self.reply_tokens + 12 * len(self.lengths)
        rounds = self.speed * (timed["repeats"] + 1)
        return tokens + rounds * timed["prompt_tokens"], steps + rounds * timed["new_tokens"]

    def describe(self) -> dict[str, Any]:
        return {name: {"samples": len(q), "fingerprint": digest(q).hex()[:16]} for name, q in self.questions.items()}


def without_choices(names: Sequence[str], source: Source) -> list[str]:
    return [name for name in names if not (source.task.generates and holds_choices(name))]


def examiner(encoder: Encoder, options: DataOptions) -> Encoder:
    return Rolling(encoder.tokenizer, encoder.length, encoder.ends) if options.windows == "rolling" else encoder


def _lengths(source: Source, options: DataOptions, hardware: Hardware, usual: bool) -> list[int]:
    if options.needle in ("auto", "off"):
        most = min(hardware.context, max(2 * SHORTEST, _NEEDLE_WORK[hardware.is_cpu] / source.structure.count()))
        lengths = [2**power for power in range(8, 13 if hardware.is_cpu else 16) if 2**power <= most]
        return lengths * (usual and options.needle == "auto")
    lengths = parse_lengths(options.needle)
    if not SHORTEST <= lengths[0] <= lengths[-1] <= hardware.context:
        raise ParedownError(
            f"--needle takes lengths from {SHORTEST} to the model's context of {hardware.context} tokens."
        )
    return lengths
