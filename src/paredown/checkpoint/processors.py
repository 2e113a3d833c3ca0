"""A model's image processor, in transformers' form that needs no torchvision, or a chat model's whole one."""

import copy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers.utils import logging

from paredown.errors import ParedownError, first_line

_NOT_TIMM = {"image_processor_filename": "preprocessor_config.json"}  # even where config.json has timm's settings


def split_processor(tokenizer: Any, processor: Any, talks: bool) -> tuple[Any, Any]:
    """The tokenizer and the image processor. What AutoProcessor gives may hold both; a chat model needs it whole."""
    inner = getattr(processor, "tokenizer", None)
    if talks and inner is None and (tokenizer, processor) != (None, None):
        raise ParedownError("A chat model that sees needs its whole processor. Pass AutoProcessor's as processor=.")
    if talks:
        return inner, processor
    return inner if tokenizer is None else tokenizer, getattr(processor, "image_processor", processor)


def read_processor(folder: Path | None, name: str, loaded: bool, talks: bool) -> Any:
    from transformers import AutoProcessor
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if folder is None or not any(folder.glob("*processor_config.json")):
        fix = "Pass it as processor=" if loaded else "Add its preprocessor_config.json to the folder"
        raise ParedownError(f"{name} has no image processor. {fix}.")
    before = logging.get_verbosity()
    logging.set_verbosity_error()  # it would advise installing torchvision
    try:
        if talks:
            return AutoProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **_NOT_TIMM)
    except (OSError, ValueError, ImportError, AttributeError) as error:
        raise ParedownError(f"The image processor of {name} cannot be loaded: {first_line(error)}.") from error
    finally:
        logging.set_verbosity(before)


def same_pixels(*processors: Any) -> bool:
    """Whether they make the same of one picture. Their two backends round differently."""
    processors = tuple(getattr(processor, "image_processor", processor) for processor in processors)
    grey = len(torch.atleast_1d(torch.tensor(processors[0].image_mean))) == 1
    picture = Image.radial_gradient("L").resize((96, 64)).convert("L" if grey else "RGB")
    first, *others = (processor(picture, return_tensors="pt")["pixel_values"] for processor in processors)
    return all(other.shape == first.shape and torch.allclose(other, first, atol=0.04) for other in others)


def changed(processor: Any, tokenizer: Any = None, **image_settings: Any) -> Any:
    """A copy of a chat model's."""
    result = copy.copy(processor)
    result.tokenizer, result.image_processor = tokenizer or processor.tokenizer, copy.copy(processor.image_processor)
    vars(result.image_processor).update(image_settings)
    return result
