"""Keeps held-out text out of the training data, wherever in a document it stands."""

from collections.abc import Iterable, Iterator

from paredown.data.samples import Document

_RUN = 100  # characters: shorter runs of lines, such as code's, recur by chance


class Overlap:
    """Finds whole documents, and runs of whole lines, that also occur in the held-out documents."""

    def __init__(self, held_out: Iterable[Document]) -> None:
        self.documents = set(held_out)
        texts = (document for document in self.documents if isinstance(document, str))
        self.runs = {run for text in texts for run, _ in _runs(text.splitlines(keepends=True))}

    def remove(self, documents: Iterable[Document]) -> list[Document]:
        if not self.documents:
            return list(documents)
        remains = (self._without_runs(document) for document in documents if document not in self.documents)
        return [document for document in remains if not isinstance(document, str) or document.strip()]

    def _without_runs(self, document: Document) -> Document:
        if not self.runs or not isinstance(document, str):
            return document
        lines = document.splitlines(keepends=True)
        shared = {number for run, numbers in _runs(lines) if run in self.runs for number in numbers}
        return "".join(line for number, line in enumerate(lines) if number not in shared) if shared else document


def _runs(lines: list[str]) -> Iterator[tuple[int, list[int]]]:
    """From each line on, the fewest lines that make a run: their hash, and their numbers. Blank lines are ignored."""
    filled = [(number, text) for number, line in enumerate(lines) if (text := line.strip())]
    end = size = 0
    for start in range(len(filled)):
        while size < _RUN and end < len(filled):
            size += len(filled[end][1])
            end += 1
        if size < _RUN:
            return
        numbers, texts = zip(*filled[start:end], strict=True)
        yield hash(texts), list(numbers)
        size -= len(filled[start][1])
