"""What prepares a model's inputs: its tokenizer, its image processor, or a chat model's whole one."""

import copy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoTokenizer
from transformers.utils import logging

from paredown.checkpoint.companions import TOKENIZER_FILES, matching
from paredown.checkpoint.layouts import Layout
from paredown.errors import ParedownError, quoted

_NOT_TIMM = {"image_processor_filename": "preprocessor_config.json"}  # even where config.json has timm's settings


def split_processor(tokenizer: Any, processor: Any, talks: bool) -> tuple[Any, Any]:
    """The tokenizer and the image processor. What AutoProcessor gives may hold both; a chat model needs it whole."""
    inner = getattr(processor, "tokenizer", None)
    if talks and inner is None and (tokenizer, processor) != (None, None):
        raise ParedownError("A chat model that sees needs its whole processor. Pass AutoProcessor's as processor=.")
    if talks:
        return inner, processor
    return inner if tokenizer is None else tokenizer, getattr(processor, "image_processor", processor)


def read_tokenizer(folder: Path | None, name: str, loaded: bool, config: Any, layout: Layout | None) -> Any:
    if folder is None or not matching(folder, TOKENIZER_FILES):
        fix = "Pass it as tokenizer=" if loaded else "Add its files to the folder"
        raise ParedownError(f"{name} has no tokenizer. {fix}.")
    if layout:
        return layout.tokenizer(folder)
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a plain one
        whole = (folder / "tokenizer.json").is_file()
        fix = "Download or copy its files again." if whole else "Run: pip install sentencepiece protobuf tiktoken"
        if "trust_remote_code" in str(error):
            fix = "paredown runs no code of a checkpoint's, so save the tokenizer as a tokenizer.json."
        raise ParedownError(f"The tokenizer of {name} cannot be loaded: {quoted(error)}. {fix}") from error


def check_added_tokens(tokenizer: Any, rows: int, name: str) -> None:
    """Of an adapter. A spare token without an embedding is harmless, unless every text or chat has it."""
    used = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    if lost := [token for token, number in tokenizer.get_added_vocab().items() if number >= rows and token in used]:
        raise ParedownError(
            f"The tokenizer of the adapter {name} adds {lost[0]}, for which neither it nor its base has an embedding. "
            "Save the adapter again with save_embedding_layers=True."
        )


def read_processor(folder: Path | None, name: str, loaded: bool, talks: bool) -> Any:
    """In transformers' form that needs no torchvision."""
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
        raise ParedownError(f"The image processor of {name} cannot be loaded: {quoted(error)}.") from error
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
