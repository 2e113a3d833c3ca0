"""`eval`: any models side by side."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.source import Source, check_comparable
from paredown.commands.record import describe_model, new_record, publish, repeat_command
from paredown.commands.resources import fit_memory, no_data, writing_rows
from paredown.data.corpus import OWN_TEXT, skipped, spread, unique_name
from paredown.data.reading import read
from paredown.data.samples import Sample
from paredown.data.writing import write
from paredown.errors import ParedownError
from paredown.evaluation.answers import sample_answers
from paredown.evaluation.quality import OTHER_TOKENIZER, Exam, retokenized
from paredown.hardware import choose_hardware
from paredown.options import DataOptions
from paredown.progress import Progress


def evaluate(sources: Sequence[Source], options: DataOptions) -> dict[str, Any]:
    if not sources:
        raise ParedownError("No model was given. Name one or more to evaluate.")
    first = sources[0]
    delivery = Delivery(options.output, options.overwrite, [*(source.location for source in sources), *options.data])
    hardware, progress = choose_hardware(options.device, options.dtype), Progress(options.quiet)
    check_comparable(sources)
    encoder = first.encoder(min(source.sample_length(options.seq_len) for source in sources))
    hardware = replace(hardware, context=min(source.context for source in sources))
    tokens, record = int(options.eval_tokens or 8192), new_record("eval", options, hardware)
    held_out: dict[str, list[Sample]] = {}
    for reading in (read(name, options.column, held_out=True) for name in options.data):
        held_out[unique_name(reading.name, held_out)] = spread(reading, encoder, tokens)
        record["notes"] += reading.notes
    alike = all(source.tokenizer.get_vocab() == first.tokenizer.get_vocab() for source in sources[1:])
    if not alike and first.task.generates:
        record["notes"].append(OTHER_TOKENIZER)
    others = max((source.structure.count() for source in sources[1:]), default=0)
    room = fit_memory(first, others, False, False, bool(options.data), hardware)
    if not held_out and not room.writes:
        raise no_data(first)
    with delivery, first.placed(hardware, room.whole) as reference:
        if not held_out:
            with progress.stage("Writing data", tokens) as advance:
                rows = writing_rows(first, hardware, room.whole)
                held_out[OWN_TEXT] = write(reference, encoder, tokens, rows, f"eval {options.seed}", advance)
        exam = Exam(held_out, first.task, first.tokenizer, hardware)
        record["protocol"] |= {"seq_len": encoder.length, "held_out": exam.describe()}
        with progress.stage("Evaluating", exam.tokens * len(sources)) as advance:
            for source in sources:
                own_encoder = source.encoder(encoder.length)
                if not alike:
                    texts = retokenized(held_out, first.tokenizer, source.encoder(source.context))
                    exam = Exam(texts, source.task, source.tokenizer, hardware)
                name = unique_name(source.name, (entry["name"] for entry in record["models"]))
                with nullcontext(reference) if source is first else source.placed(hardware, room.whole) as model:
                    record["models"].append(describe_model(name, source) | exam.score(model, advance))
                    if options.output and room.writes:
                        record["models"][-1]["answers"] = sample_answers(model, own_encoder, min(96, encoder.length))
                del model
        record["notes"] += skipped(encoder)
        settled = replace(options, dtype=record["protocol"]["dtype"])
        record["repeat"] = repeat_command("eval", [source.name for source in sources], settled, {})
        if options.output:
            publish(record, delivery)
    return record
