"""A task says how one kind of model is loaded, batched and read out."""

from paredown.tasks.base import Batch, Task
from paredown.tasks.classification import Classification
from paredown.tasks.language import LanguageModelling

TASKS: dict[str, Task] = {"language": LanguageModelling(), "classification": Classification()}

__all__ = ["TASKS", "Batch", "Task"]
