"""An Ollama Modelfile, whose template is worked out from what the model's own renders."""

import json
import re
from contextlib import suppress

from paredown.checkpoint.source import Source
from paredown.errors import ParedownError

_MARK = "\ue000"


def modelfile(source: Source, file: str, eyes: str | None) -> str:
    tokenizer = source.tokenizer
    lines = [f"FROM {json.dumps(f'./{name}', ensure_ascii=False)}" for name in (file, eyes) if name]
    if source.task.talks or tokenizer.chat_template:
        lines.append(f'TEMPLATE """{_template(source)}"""')
    ends = (tokenizer.decode([end]) for end in sorted(source.ends) if end < len(tokenizer))
    return "\n".join(lines + [f'PARAMETER stop "{end}"' for end in ends if re.fullmatch(r'[^"\n]+', end)]) + "\n"


def _template(source: Source) -> str:
    encoder = source.encoder(source.context)
    encoder = encoder.dialogues[False] if source.task.talks else encoder  # type: ignore[attr-defined]
    start = source.tokenizer.decode(encoder.start) * (len(encoder.start) == 1)  # which llama.cpp adds, but not GLM's

    def pieces(*roles: str) -> list[str]:
        text = encoder.render(tuple((role, _MARK) for role in roles), answer_next=True).removeprefix(start)
        return ["{{ " + json.dumps(piece, ensure_ascii=False) + " }}" for piece in text.split(_MARK)]

    opening, _, following, asking = pieces("user", "assistant", "user")
    with suppress(ParedownError, ValueError):  # it takes no system message
        before, between, _ = pieces("system", "user")
        opening = f"{{{{ if .System }}}}{before}{{{{ .System }}}}{between}{{{{ else }}}}{opening}{{{{ end }}}}"
    turns = {"user": asking, "assistant": following}
    each = (f'{{{{ if eq .Role "{role}" }}}}{{{{ .Content }}}}{end}{{{{ end }}}}' for role, end in turns.items())
    return opening + "{{ range .Messages }}" + "".join(each) + "{{ end }}"
