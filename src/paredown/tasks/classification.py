"""One class for a text, or for a pair of texts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from paredown.data.samples import Document, Encoder, Example, Sample
from paredown.errors import ParedownError
from paredown.hardware import Hardware
from paredown.taps import intercept
from paredown.tasks.base import Batch
from paredown.tasks.language import collate, group_by_length


class Classification:
    loader, classes, generates = AutoModelForSequenceClassification, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, False
    sees = talks = draws = False

    def encoder(self, model: Any, length: int) -> Encoder:
        config = model.structure.config
        if config.num_labels < 2 or config.problem_type in ("regression", "multi_label_classification"):
            raise ParedownError("This model gives scores, not one class out of several. paredown cannot measure that.")
        return _RowEncoder(model.tokenizer, length, config.id2label)

    def batches(self, samples: Sequence[Sample], hardware: Hardware) -> list[Batch]:
        return [self._batch(group, hardware) for group in group_by_length(samples, hardware)]

    def packed(self, rows: Sequence[Sequence[Sample]], width: int, hardware: Hardware) -> list[Batch]:
        return self.batches([sample for row in rows for sample in row], hardware)

    def features(self, model: Any, batch: Batch) -> Tensor:
        return intercept(model.classifier, lambda: model(**batch.inputs))[0][0]

    def head(self, model: Any, kind: str = "") -> nn.Module:
        return getattr(model, "classifier", None)  # type: ignore[return-value]

    def _batch(self, samples: Sequence[Sample], hardware: Hardware) -> Batch:
        batch, device = collate([[sample] for sample in samples], hardware), hardware.device
        inputs = batch.inputs | {"attention_mask": batch.real}
        if any(1 in sample.segments for sample in samples):
            rows = [sample.segments + (0,) * (batch.real.shape[1] - len(sample.segments)) for sample in samples]
            inputs["token_type_ids"] = torch.tensor(rows, device=device)
        return replace(batch, inputs=inputs, labels=torch.tensor([sample.label for sample in samples], device=device))


class _RowEncoder(Encoder):
    """A row with a class is one sample. In plain text, each line is. The prediction is made at the first token."""

    def __init__(self, tokenizer: Any, length: int, names: dict[int, str]) -> None:
        super().__init__(tokenizer, length)
        self.classes = {name.lower(): number for number, name in names.items()} | {str(n): n for n in names}

    def pieces(self, documents: Iterable[Any]) -> Iterator[Document]:
        for document in documents:
            if isinstance(document, Example):
                yield document
            else:
                text = document if isinstance(document, str) else "\n".join(content for _, content in document)
                yield from filter(str.strip, text.splitlines())

    def encode(self, documents: Iterable[Document]) -> list[Sample]:
        samples = []
        for text in self.pieces(documents):
            encoded = self.tokenizer(*getattr(text, "parts", ()) or [text], truncation=True, max_length=self.length)
            ids, segments = tuple(encoded["input_ids"]), tuple(encoded.get("token_type_ids", ()))
            scored = tuple(position == 1 for position in range(len(ids)))
            samples.append(Sample(ids, scored, label=self._class(getattr(text, "label", None)), segments=segments))
        return samples

    def recode(self, sample: Sample, tokenizer: Any) -> list[Sample]:
        parts: dict[int, list[int]] = {}
        for token, segment in zip(sample.ids, sample.segments or [0] * len(sample), strict=True):
            parts.setdefault(segment, []).append(token)
        example = Example()
        example.label, example.parts = (
            sample.label,
            tuple(tokenizer.batch_decode([*parts.values()], skip_special_tokens=True)),
        )
        return self.encode([example])

    def _class(self, label: int | str | None) -> int:
        name = "" if label is None else str(label).strip().lower().removesuffix(".0")  # as pandas saves a 1
        if name in ("", "-1", "nan"):  # how data sets mark a row that has none
            return -1
        if name not in self.classes:
            known = ", ".join(list(self.classes)[:20])
            raise ParedownError(f"The data has the label {label!r}, which the model does not know. Use one of {known}.")
        return self.classes[name]
