"""`eval`: any models side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paredown.checkpoint.delivery import Delivery
from paredown.checkpoint.source import Source, check_comparable
from paredown.commands.measuring import Measuring
from paredown.commands.pictures import check_metrics, encoder_for, evaluated_tokens, reader, unwritten
from paredown.commands.record import describe_model, new_record, publish, repeat_command
from paredown.commands.resources import fit_memory, no_data, writing_rows
from paredown.commands.syllabus import Syllabus, examiner, without_choices
from paredown.commands.talk_data import readings
from paredown.commands.talks import choose_judge, tiled
from paredown.data.corpus import OWN_TEXT, spread, unique_name
from paredown.data.samples import Sample
from paredown.data.writing import write
from paredown.errors import ParedownError
from paredown.evaluation.quality import OTHER_TOKENIZER
from paredown.hardware import choose_hardware
from paredown.options import DataOptions
from paredown.progress import Progress
from paredown.tasks.images import Eye
from paredown.tasks.talks import Listener


def evaluate(sources: Sequence[Source], options: DataOptions) -> dict[str, Any]:
    if not sources:
        raise ParedownError("No model was given. Name one or more to evaluate.")
    inputs = [*(path for source in sources for path in source.paths), *options.inputs]
    delivery = Delivery(options.output, options.overwrite, inputs)
    hardware, progress = choose_hardware(options.device, options.dtype), Progress(options.quiet)
    check_comparable(sources)
    record = new_record("eval", options, hardware)
    sources = tiled(sources, options, hardware, record["notes"])
    first = sources[0]
    read, length = reader(first, options), min(source.sample_length(options.seq_len) for source in sources)
    encoder = encoder_for(first, length, options)
    hardware = replace(hardware, context=min(source.context for source in sources))
    tokens = (
        evaluated_tokens(options, encoder, hardware) if isinstance(encoder, Eye) else int(options.eval_tokens or 8192)
    )
    held_out: dict[str, list[Sample]] = {}
    data = [read(name, held_out=True) for name in without_choices(options.data, first)]
    judge = choose_judge(encoder, options, record["notes"])
    for reading in readings(encoder, options, data) if isinstance(encoder, Listener) else data:
        held_out[unique_name(reading.name, held_out)] = spread(
            reading, examiner(encoder, options), tokens, record["notes"]
        )
        record["notes"] += reading.notes
    check_metrics(held_out.values())
    alike = first.task.sees or all(other.tokenizer.get_vocab() == first.tokenizer.get_vocab() for other in sources[1:])
    if not alike and first.task.generates:
        record["notes"].append(OTHER_TOKENIZER)
    others = max((source.structure.count() for source in sources[1:]), default=0)
    room = fit_memory(first, others, False, False, bool(options.data), hardware)
    syllabus = Syllabus.of(first, options, hardware, room.writes)
    writes = not (held_out or syllabus.questions or syllabus.harness)
    if writes and not room.writes:
        raise no_data(first)
    shots = unwritten(shot for part in held_out.values() for shot in part)
    with delivery:
        for source in (each for each in sources if not each.quantization):
            source.read([])  # a fault in the last one's weights must not wait for the measuring of the others
        if writes:
            with progress.stage("Writing data", tokens) as advance, first.placed(hardware, room.whole) as model:
                rows = writing_rows(first, hardware, room.whole)
                held_out[OWN_TEXT] = write(model, encoder, tokens, rows, f"eval {options.seed}", advance)
        if isinstance(encoder, Eye) and shots:
            with progress.stage("Writing data", len(shots)) as advance, first.placed(hardware) as model:
                encoder.written = encoder.task.complete(model, shots, hardware, advance)
        model = None
        for source in sources:
            name = unique_name(source.name, (entry["name"] for entry in record["models"]))
            record["models"].append(describe_model(name, source))
        models, recoded = list(zip(record["models"], sources, strict=True)), () if alike else sources
        Measuring(record, models, held_out, syllabus, room, length, options, progress, recoded, judge).run()
        record["notes"] += encoder.notes
        settled = replace(options, dtype=record["protocol"]["dtype"])
        record["repeat"] = repeat_command("eval", [source.name for source in sources], settled, {})
        if options.output:
            publish(record, delivery)
    return record
