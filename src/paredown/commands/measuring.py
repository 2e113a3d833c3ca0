"""The figures and sample answers of a job's report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from paredown.checkpoint.source import Source
from paredown.commands.resources import Room
from paredown.data.samples import Sample
from paredown.evaluation.answers import sample_answers
from paredown.evaluation.quality import Exam, retokenized
from paredown.progress import Progress


def measure(
    record: dict[str, Any],
    models: Mapping[str, Source],
    held_out: Mapping[str, Sequence[Sample]],
    room: Room,
    length: int,
    answer_tokens: int,
    progress: Progress,
) -> None:
    """Add to the record's entry for each model. All but a trimmed one have the first's tokens."""
    first = next(iter(models.values()))
    exam = Exam(held_out, first.task, first.tokenizer, room.hardware)
    record["protocol"] |= {"seq_len": length, "held_out": exam.describe()}
    with progress.stage("Evaluating", exam.tokens * len(models)) as advance, ExitStack() as reference:
        for entry, (name, source) in zip(record["models"], models.items(), strict=True):
            if name == "trimmed":
                texts = retokenized(held_out, first.tokenizer, source.encoder(source.context))
                exam = Exam(texts, source.task, source.tokenizer, room.hardware)
            with ExitStack() as own:
                model = (reference if source is first else own).enter_context(source.placed(room.hardware, room.whole))
                entry |= exam.score(model, advance)
                if answer_tokens:
                    encoder = (source if name == "trimmed" else first).encoder(length)
                    entry["answers"] = sample_answers(model, encoder, min(answer_tokens, length))
            del model
