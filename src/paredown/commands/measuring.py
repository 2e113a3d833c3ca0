"""The figures and sample answers of a report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from paredown.checkpoint.source import Source
from paredown.commands.pictures import encoder_for
from paredown.commands.resources import Room
from paredown.data.samples import Sample
from paredown.evaluation.answers import sample_answers
from paredown.evaluation.drawings import Judge
from paredown.evaluation.images import ImageExam
from paredown.evaluation.quality import Exam, retokenized
from paredown.evaluation.talks import TalkExam
from paredown.options import DataOptions
from paredown.progress import Progress


def measure(
    record: dict[str, Any],
    models: Sequence[tuple[dict[str, Any], Source]],
    held_out: Mapping[str, Sequence[Sample]],
    room: Room,
    length: int,
    answer_tokens: int,
    options: DataOptions,
    progress: Progress,
    recoded: Sequence[Source] = (),
    reference: Any = None,
    judge: Judge | None = None,
) -> None:
    """Add to each model's entry. The first is the `reference`, if that is placed already.

    The samples are in its tokens, which all models but the `recoded` ones share.
    """
    first, hardware = models[0][1], room.hardware
    exam: Any
    if first.task.talks:
        exam = TalkExam(held_out, hardware, options, judge)
        record["protocol"] |= {"feature_model": judge.source.name} if judge else {}
    elif first.task.sees:
        exam = ImageExam(held_out, hardware, options.multi_scale)
    else:
        exam = Exam(held_out, first.task, first.tokenizer, hardware)
    record["protocol"] |= {"seq_len": length, "held_out": exam.describe()}
    with progress.stage("Evaluating", exam.tokens * len(models)) as advance, ExitStack() as stack:
        reference = reference or stack.enter_context(first.placed(hardware, room.whole))
        for entry, source in models:
            if source in recoded and not first.task.sees:
                texts = retokenized(held_out, first.tokenizer, source.encoder(source.context))
                exam = Exam(texts, source.task, source.tokenizer, hardware)
            with nullcontext(reference) if source is first else source.placed(hardware, room.whole) as model:
                eyes = [encoder_for(source, length, options)] if first.task.sees else []
                entry |= exam.score(model, *eyes, advance)
                if answer_tokens:
                    encoder = (source if source in recoded or record["command"] == "eval" else first).encoder(length)
                    entry["answers"] = sample_answers(model, encoder, min(answer_tokens, length))
            del model
