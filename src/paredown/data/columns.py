"""The names by which columns are recognised, and a row's cells under them."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

TEXTS = ("text", "content", "sentence")
TWO_TEXTS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text", "text_pair"))
LABELS = ("label", "labels")
CHATS = ("messages", "conversations", "conversation")
TURNS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)

# Of multiple-choice questions.
STEMS = ("question", "goal", "query", "prompt")
CHOICES = ("choices", "options")
KEYS = ("label", "answer", "answerkey", "gold", "answer_index")

# Of rows with images.
IMAGES = ("image", "img", "images", "file_name", "image_path", "filename", "filepath", "path", "jpg", "png")
TWO_IMAGES = (("image0", "image1"), ("image_0", "image_1"), ("image1", "image2"), ("left_image", "right_image"))
MASKS = ("annotation", "mask", "segmentation", *LABELS)
CLASSES = (*LABELS, "fine_label", "class")
CAPTIONS = ("captions", "caption", "sentences", "sentence", "text", "txt")
QUESTIONS = ("questions", "question", "instruction", "query", "prompt")
ANSWERS = ("answers", "answer", "output", "response", "completion")

KNOWN = {*TEXTS, *CHATS, *STEMS, *CHOICES, *KEYS, *IMAGES, *MASKS, *CLASSES, *CAPTIONS, *QUESTIONS, *ANSWERS}.union(
    *TWO_TEXTS, *TWO_IMAGES
)


@lru_cache(1024, typed=True)
def spelled(name: Any) -> str:
    """As the lists above spell it."""
    return unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").strip().lower()


def cells_of(row: Any) -> dict[str, Any]:
    return {spelled(name): value for name, value in row.items()} if isinstance(row, Mapping) else {}


def first_cell(cells: Mapping[str, Any], names: Iterable[str]) -> Any:
    for name in names:
        if name in cells:
            return cells[name]
    return None


def is_blank(row: Any) -> bool:
    cells = row.values() if isinstance(row, Mapping) else [row]
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def listing(row: Iterable[Any]) -> str:
    """Its columns, for a message."""
    return ", ".join(repr(name)[:40] for name in list(row)[:20]) or "none"
