"""`generate`: an answer, piece by piece."""

from collections.abc import Iterator

from paredown.checkpoint.source import Source
from paredown.data.decoding import decode, end_tokens
from paredown.data.samples import Document, Encoder
from paredown.errors import ParedownError
from paredown.hardware import choose_hardware
from paredown.options import GenerateOptions


def generate(source: Source, prompt: str, options: GenerateOptions) -> Iterator[str]:
    hardware, tokenizer = choose_hardware(options.device, options.dtype), source.tokenizer
    if source.task.sees:
        raise ParedownError(f"{source.name} reads images, and generate takes only text. Measure it with eval.")
    if not source.task.generates:
        raise ParedownError(f"{source.name} is a classifier, and writes no text. Measure it with eval.")
    if not prompt.strip():
        raise ParedownError("The prompt is empty. Give a question, or a text to continue.")
    document: Document = prompt
    if tokenizer.chat_template and not options.raw:
        document = (("system", options.system), ("user", prompt)) if options.system else (("user", prompt),)
    elif options.system:
        raise ParedownError("--system needs a chat template, and this prompt is plain text. Leave it out.")
    ids = Encoder(tokenizer, source.context).prompt(document)
    if len(ids) >= source.context:
        raise ParedownError(f"The prompt has {len(ids)} tokens, and {source.name} holds {source.context}. Shorten it.")
    model = hardware.place(source.model)
    ends, limit = end_tokens(model, tokenizer), min(options.max_new_tokens, source.context - len(ids))
    # A token's text depends on those before it. A continuation needs the prompt's, for the space between the two.
    tokens = ids[-8:] if isinstance(document, str) else []

    def text() -> str:
        return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    shown = len(text())
    for step in decode(model, [ids], ends, limit, options.temperature or 0, options.seed):
        if step[0] not in ends:
            tokens.append(step[0])
            if piece := text().rstrip("\ufffd")[shown:]:  # a character may span several tokens
                shown += len(piece)
                yield piece
    if rest := text()[shown:]:
        yield rest
