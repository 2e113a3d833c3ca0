"""A task says how one kind of model is loaded, batched and read out."""

from paredown.tasks.base import Batch, Task
from paredown.tasks.classification import Classification
from paredown.tasks.drawing import Drawing
from paredown.tasks.language import LanguageModelling
from paredown.tasks.retrieval import Matching, Retrieval
from paredown.tasks.seeing import ImageClassification, ImagePairs
from paredown.tasks.segmentation import Segmentation
from paredown.tasks.speaking import Captioning, VisualQuestions
from paredown.tasks.talking import Talking

TASKS: dict[str, Task] = {
    "language": LanguageModelling(),
    "classification": Classification(),
    "image classification": ImageClassification(),
    "retrieval": Retrieval(),
    "retrieval with matching": Matching(),
    "captioning": Captioning(),
    "visual questions": VisualQuestions(),
    "image pairs": ImagePairs(),
    "segmentation": Segmentation(),
    "talking": Talking(),
    "drawing": Drawing(),
}

__all__ = ["TASKS", "Batch", "Task"]
