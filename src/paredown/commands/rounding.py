"""The stages in which a job zeroes single weights, and quantizes."""

import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from paredown.checkpoint.saving import Saved, Writer, in_stock_layout
from paredown.checkpoint.source import Source
from paredown.commands.brief import Brief
from paredown.commands.pictures import encoder_for
from paredown.data.samples import Sample, describe
from paredown.deploy.quantizing import pack_four_bits, quantize_on_loading, sparsify
from paredown.deploy.rounding import Method, Rounded, round_blocks
from paredown.evaluation.quality import retokenized
from paredown.processes import ALONE
from paredown.shelf import Shelf
from paredown.tuning import strip_attention

UNPACKED = "transformers unpacks w4a16 on loading, so its speed and memory here are not those that vLLM gives."


@dataclass
class RoundingStage:
    brief: Brief
    source: Source  # the latest stage's model
    tokens: int  # of calibration

    def sparsify(self, sparsity: str | float, writer: Writer) -> Saved:
        return sparsify(self.source, sparsity, self._rounds, writer)

    def quantize(self, kind: str, writer: Writer) -> Saved:
        if kind == "w4a16":
            return pack_four_bits(self.source, self._rounds, writer)
        brief = self.brief
        hardware = replace(brief.hardware, dtype=self.source.dtype, team=ALONE)
        with brief.progress.stage("Quantizing", 1):
            some = self._own(next(iter(brief.corpus.held_out.values()))[:1])
            stock = in_stock_layout(self.source, brief.delivery.work / "stock")
            return quantize_on_loading(stock, kind, writer.folder, stock.task.batches(some, hardware)[0], hardware)

    def _rounds(self, layers: list[str], method: Method) -> Iterator[dict[str, Rounded]]:
        brief, source, room = self.brief, self.source, self.brief.room
        hardware, samples = replace(room.hardware, team=ALONE), self._own(self._samples())
        brief.record["data"]["rounding"] = describe(samples)
        depth = sum(map(source.structure.depth, source.structure.family.towers))
        with (
            brief.progress.stage("Rounding", depth) as advance,
            closing(Shelf(room.shelf, brief.delivery.work, room.device_shelf)) as shelf,
            source.placed(hardware, room.whole) as model,
            strip_attention(model),
        ):
            yield from round_blocks(
                source, model, layers, method, source.task.batches(samples, hardware), shelf, advance
            )

    def _samples(self) -> list[Sample]:
        corpus = self.brief.corpus
        if not self.tokens or self.source.task.sees:
            return corpus.first(self.tokens)
        return corpus.calibration(self.tokens, random.Random(self.brief.options.seed))

    def _own(self, samples: list[Sample]) -> list[Sample]:
        """In the tokens of a trimmed vocabulary."""
        original, source = self.brief.base, self.source
        if source is not self.brief.models.get("trimmed"):
            return samples
        if source.task.sees:
            eye = encoder_for(source, self.brief.length, self.brief.options)
            return [new for sample in samples for new in eye.recode(sample, None)]
        return retokenized({"": samples}, original.tokenizer, source.encoder(source.context))[""]
