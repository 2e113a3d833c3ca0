"""`--vocab-size`: chooses tokens before the work, and removes the others after it."""

import copy
from collections import Counter
from collections.abc import Sequence

from paredown.checkpoint.saving import Saved, Writer
from paredown.checkpoint.source import Source
from paredown.commands.pictures import unwritten
from paredown.data.samples import Sample
from paredown.data.vocabulary import choose_tokens, renumber, token_ids, trim_tokenizer
from paredown.errors import ParedownError
from paredown.options import ShapeOptions
from paredown.plan import Plan
from paredown.surgery import cut


def kept_tokens(source: Source, options: ShapeOptions, samples: Sequence[Sample]) -> list[int] | None:
    """None if the vocabulary stays whole."""
    if options.vocab_size is not None and source.task.sees and not source.task.talks:
        raise ParedownError(f"--vocab-size does not apply to {source.name}, which reads images. Leave it out.")
    if options.vocab_size is None or options.vocab_size == (rows := source.structure.size("vocab")):
        return None
    if options.vocab_size == "auto" and unwritten(samples):
        raise ParedownError(
            "--vocab-size auto cannot know the words of the answers that are yet to be written. Give a number."
        )
    counts = Counter(token for sample in samples for token in getattr(sample, "tokens", sample.ids))
    if options.vocab_size == "auto" and not counts:
        raise ParedownError("--vocab-size auto keeps the tokens that --data needs, and there is none. Give a number.")
    size = None if options.vocab_size == "auto" else int(options.vocab_size or 0)
    configs = filter(None, (source.structure.config, source.generation_config))
    required = {token for config in configs for token in token_ids(config)}
    rowless = max(0, len(source.tokenizer) - rows)  # added tokens that the model cannot read; they come last
    kept = choose_tokens(source.tokenizer, counts, size and size + rowless, required)
    return [token for token in kept if token < rows]


def trim(source: Source, tokens: list[int], writer: Writer) -> Saved:
    structure, plan = source.structure, Plan(indices={"vocab": tokens})
    for group in structure.groups():
        writer.add(cut(structure, plan, source.read(group)))
    config, generation = (
        structure.resized({structure.field("vocab"): len(tokens)}, {}),
        copy.deepcopy(source.generation_config),
    )
    for each in filter(None, (config, generation)):
        renumber(each, tokens)
    rowless = list(range(structure.size("vocab"), len(source.tokenizer)))
    return writer.finish(config, source, trim_tokenizer(source.tokenizer, tokens + rowless), generation)
