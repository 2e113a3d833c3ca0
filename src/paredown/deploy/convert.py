"""Runs llama.cpp's converter, in a process of its own: convert.py CONVERTER PRE_TOKENIZER ARGUMENT ...

The converter knows a pre-tokenizer by a hash of token numbers, which any trimmed or new vocabulary changes. Where it
knows none, it is told the one that is named. It also takes every MLP of GPT-2 for four times as wide as the stream.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main() -> None:
    converter, name, *arguments = sys.argv[1:]
    sys.path[:0] = str(Path(converter).parent), str(Path(converter).with_name("gguf-py"))
    model = import_module("conversion.base").TextModel
    recognise = model.get_vocab_base_pre

    def recognise_or_name(self: Any, tokenizer: Any) -> str:
        try:
            return recognise(self, tokenizer)
        except NotImplementedError:
            if not name:
                raise
            return name

    gpt2 = import_module("conversion.gpt2").GPT2Model
    describe = gpt2.set_gguf_parameters

    def describe_with_its_mlp(self: Any) -> None:
        describe(self)
        self.gguf_writer.add_feed_forward_length(self.hparams.get("n_inner") or 4 * self.hparams["n_embd"])

    gpt2.set_gguf_parameters = describe_with_its_mlp
    model.get_vocab_base_pre, sys.argv = recognise_or_name, [converter, *arguments]
    runpy.run_path(converter, run_name="__main__")


if __name__ == "__main__":
    sys.path.pop(0)  # this folder, whose gguf.py would hide llama.cpp's package
    main()
