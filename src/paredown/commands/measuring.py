"""The figures and sample answers of a report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from paredown.checkpoint.source import Source
from paredown.commands.pictures import encoder_for
from paredown.commands.resources import Room
from paredown.commands.syllabus import Syllabus, examiner
from paredown.data.samples import Rolling, Sample
from paredown.errors import ParedownError, first_line, shareable
from paredown.evaluation import cost
from paredown.evaluation.answers import NO_BLEU, built_in, can_score_overlap, reply_scores
from paredown.evaluation.choices import choice_scores
from paredown.evaluation.drawings import Judge
from paredown.evaluation.images import ImageExam
from paredown.evaluation.needle import find_needles
from paredown.evaluation.quality import Exam, retokenized
from paredown.evaluation.talks import TalkExam
from paredown.options import DataOptions
from paredown.progress import Advance, Progress


@dataclass
class Measuring:
    """Adds to each model's entry. The samples are in the first one's tokens, which all but the `recoded` ones share."""

    record: dict[str, Any]
    models: Sequence[tuple[dict[str, Any], Source]]
    held_out: Mapping[str, Sequence[Sample]]
    syllabus: Syllabus
    room: Room
    length: int
    options: DataOptions
    progress: Progress
    recoded: Sequence[Source] = ()
    judge: Judge | None = None

    def run(self) -> None:
        first, hardware, protocol = self.models[0][1], self.room.hardware, self.record["protocol"]
        self.exam = exam = self._exam(first)
        self.record["notes"] += self.syllabus.notes
        protocol |= {"seq_len": self.length, "held_out": exam.describe() | self.syllabus.describe()}
        protocol |= {"windows": self.options.windows} if first.task.generates else {}
        with ExitStack() as stack:
            reference = stack.enter_context(first.placed(hardware, self.room.whole))
            for entry, source in self.models:
                if source in self.recoded and not first.task.sees:
                    encoder = examiner(source.encoder(source.context), self.options)
                    texts = retokenized(self.held_out, first.tokenizer, encoder)
                    exam = Exam(
                        texts, source.task, source.tokenizer, hardware, encoder.length * isinstance(encoder, Rolling)
                    )
                with nullcontext(reference) if source is first else source.placed(hardware, self.room.whole) as model:
                    eyes = [encoder_for(source, self.length, self.options)] if first.task.sees else []
                    with self.progress.stage(f"Evaluating {entry['name']}", exam.tokens, "Evaluating") as advance:
                        entry |= exam.score(model, *eyes, advance)
                    if first.task.generates:
                        self._examine(entry, source, model)
                del model
        exam.reference = self.exam.reference = reference = None
        if self.syllabus.speed:
            self._time()

    def _exam(self, first: Source) -> Any:
        hardware, options = self.room.hardware, self.options
        if first.task.talks:
            self.record["protocol"] |= {"feature_model": self.judge.source.name} if self.judge else {}
            return TalkExam(self.held_out, hardware, options, self.judge)
        if first.task.sees:
            return ImageExam(self.held_out, hardware, options.multi_scale)
        return Exam(self.held_out, first.task, first.tokenizer, hardware, self.length * (options.windows == "rolling"))

    def _examine(self, entry: dict[str, Any], source: Source, model: Any) -> None:
        syllabus, hardware, protocol = self.syllabus, self.room.hardware, self.record["protocol"]
        own = source in self.recoded or self.record["command"] == "eval"
        encoder = (source if own else self.models[0][1]).encoder(hardware.context)

        def add(name: str, scores: tuple[dict[str, float], Any]) -> None:
            for key, found in zip(("quality", "intervals"), scores, strict=True):
                entry[key][name] = entry[key].get(name, {}) | found

        @contextmanager
        def stage(title: str, total: float) -> Iterator[Advance]:
            """One check that fails must not cost the others."""
            try:
                with self.progress.stage(f"  {title}", total, "Evaluating") as advance:
                    yield advance
            except (ParedownError, RuntimeError, MemoryError) as error:
                failed = f"For {entry['name']}, {title} failed: {shareable(error)}."
                self.progress.say(f"  {title} failed: {first_line(error)}.")
                self.record["failure"] = f"{self.record.get('failure', '')} {failed}".strip()

        for name, questions in syllabus.questions.items():
            with stage(name, len(questions)) as advance:
                add(name, choice_scores(model, encoder, questions, hardware, advance))
        if syllabus.harness:
            with stage("lm-eval", 1):
                for name, scores in syllabus.harness.score(model, encoder.tokenizer, hardware).items():
                    add(name, scores)
            protocol["held_out"] |= syllabus.harness.protocol
        for name, chats in syllabus.chats(self.held_out).items():
            longest = 2 * max(len(encoder.ids(chat[-1][1])) for chat in chats)
            limit = self.options.reply_tokens or min(syllabus.reply_tokens, max(96, longest))
            limit = protocol["held_out"][name].setdefault("reply_tokens", limit)  # by the first model's tokens
            protocol["held_out"][name]["replies"] = len(chats)
            with stage(f"answers to {name}", 1):
                add(name, reply_scores(model, encoder, chats, limit, hardware))
            self.record["notes"] += [NO_BLEU] * (not can_score_overlap() and NO_BLEU not in self.record["notes"])
        if syllabus.shown:
            protocol["answer_tokens"] = min(syllabus.shown, encoder.length // 2)
            with stage("built-in questions", 1):
                entry |= built_in(model, encoder, syllabus.shown, syllabus.quiz, hardware)
        if syllabus.lengths:
            with stage("needle", sum(syllabus.lengths) * len(syllabus.depths)) as advance:
                entry["needle"] = find_needles(model, encoder, syllabus.lengths, syllabus.depths, hardware, advance)
        if seconds := float(self.options.soak or 0):
            with stage("soak", seconds) as advance:
                entry["soak"] = cost.soak(model, seconds, hardware, advance)
        for figures in [*entry["quality"].values()][:1]:
            entry |= {"accuracy": figures["accuracy"]} if "accuracy" in figures else {}

    def _time(self) -> None:
        """All together if they fit, else one after another."""
        hardware, record = self.room.hardware, self.record
        sizes = [source.structure.count() * hardware.dtype.itemsize for _, source in self.models]
        if max(sizes) > (room := 0.7 * hardware.memory()) or (
            self.options.speed == "auto" and not self._worth_timing()
        ):
            record["notes"].append(
                "Speed was not measured, since that holds a whole model. Add --speed on if one fits."
            )
            return
        pairs = [(source, self._typical(source)) for _, source in self.models]
        groups = [pairs] if sum(sizes) <= room else [[pair] for pair in pairs]
        record["protocol"]["speed"] = cost.amounts(hardware) | {"interleaved": len(groups) == 1}
        with self.progress.stage("Timing", len(pairs) * (1 + cost.REPEATS[hardware.is_cpu])) as advance:
            found = [each for group in groups for each in cost.costs(group, hardware, advance)]
        for (entry, _), figures in zip(self.models, found, strict=True):
            entry |= figures

    def _worth_timing(self) -> bool:
        """A job that has read one block at a time must not end by filling the memory."""
        return self.room.whole or self.record["command"] == "eval"

    def _typical(self, source: Source) -> Any:
        if source.task.sees:
            return self.exam.typical(encoder_for(source, self.length, self.options))
        if source.task.generates:
            return None
        first, samples = self.models[0][1], next(iter(self.held_out.values()))[:32]
        if source in self.recoded:
            samples = retokenized({"": samples}, first.tokenizer, source.encoder(source.context))[""]
        return source.task.batches(samples, self.room.hardware)[0]
