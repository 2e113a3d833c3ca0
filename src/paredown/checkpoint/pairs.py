"""Makes a student and a teacher fit each other."""

import copy
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import PreTrainedConfig

from paredown.checkpoint.chatting import name_tokens
from paredown.checkpoint.companions import TOKENIZER_FILES, matching
from paredown.checkpoint.configs import SPARSITY, read_config
from paredown.checkpoint.shards import ENTRIES
from paredown.checkpoint.source import Source
from paredown.checkpoint.students import (
    SAME,
    adopt_classes_and_pixels,
    built_in_config,
    is_built_in,
    new_model,
    started_anew,
)
from paredown.checkpoint.weights import Read
from paredown.data.reading import public_name
from paredown.errors import ParedownError
from paredown.families import family_of
from paredown.plan import VERSION, Plan
from paredown.structure import sized_config
from paredown.surgery import cut

_STRANGERS = 0.01  # the share of a chat model's tokens that its teacher may lack


def is_bare(student: Any) -> bool:
    """A config alone. A folder with a tokenizer and no weights is more likely a download that broke off."""
    if is_built_in(student) or not isinstance(student, str | os.PathLike):
        return isinstance(student, str | PreTrainedConfig)
    path = Path(student).expanduser()
    others = (*ENTRIES, "*.safetensors", "*.bin", "*processor_config.json", *TOKENIZER_FILES)
    if path.is_dir():
        return (path / "config.json").is_file() and not matching(path, others)
    return path.is_file() and path.suffix.lower() == ".json"


def fresh_student(bare: Any, teacher: Source, seed: int) -> Source:
    """Random weights, with the teacher's tokenizer, special tokens and licence."""
    name, config = "a new model", copy.deepcopy(bare)
    if is_built_in(bare):
        name, config = bare, copy.deepcopy(teacher.structure.config) if bare == SAME else built_in_config(bare)
    elif not isinstance(bare, PreTrainedConfig):
        path, name = Path(bare).expanduser(), public_name(os.fspath(bare))
        config = read_config(path / "config.json" if path.is_dir() else path, name)[0]
    for key in (SPARSITY, "quantization_config"):  # which say nothing of new weights
        vars(config).pop(key, None)
    same = config.model_type == teacher.structure.config.model_type
    family = family_of(config.model_type, name, teacher.structure.family.kind if same else None)
    if family.task != teacher.structure.family.task and family.opaque:
        raise ParedownError(f"{name} classifies images, and {teacher.name} does not. Give models of one task.")
    _adopt_outputs(config, teacher, name)
    if teacher.task.talks and same:
        config = _with_image_tokens_of(teacher, config)
    if family.kind == "Wrapped":
        model = started_anew(teacher, seed)
    else:
        model = new_model(config, family.kind, name, seed, teacher.dtype)
    model.name_or_path = teacher.location
    if teacher.generation_config is not None:
        model.generation_config = copy.deepcopy(teacher.generation_config)
    if same and family.frozen:
        model.load_state_dict(teacher.read(filter(family.is_frozen, teacher.structure.names())), strict=False)
    own = teacher.given_tokenizer or teacher.layout or teacher.opaque or family.opaque
    student = Source(model, teacher.tokenizer if own else None, teacher.processor if own else teacher.given_processor)
    student.name, student.fresh = name, True
    return student


def _adopt_outputs(config: Any, teacher: Source, name: str) -> None:
    theirs = teacher.structure.config
    if teacher.classifies_images:
        adopt_classes_and_pixels(config, teacher)
    elif teacher.task.sees and "labels" in teacher.structure.family.dims:
        config.id2label, config.label2id = theirs.id2label, theirs.label2id
        vars(config).update({key: value for key, value in vars(theirs).items() if key == "ignore_label"})
    if teacher.tokenizer is None or not hasattr(text := getattr(config, "text_config", config), "vocab_size"):
        return
    for token in ("bos_token_id", "eos_token_id", "pad_token_id", *["sep_token_id"] * hasattr(text, "sep_token_id")):
        setattr(text, token, getattr(getattr(theirs, "text_config", theirs), token, None))
    if text.vocab_size < (needed := min(len(teacher.tokenizer), teacher.structure.size("vocab"))):
        raise ParedownError(f"{name} has vocab_size {text.vocab_size}. The teacher's tokenizer needs {needed}.")
    if (text.pad_token_id or 0) >= text.vocab_size:
        text.pad_token_id = None


def _with_image_tokens_of(teacher: Source, config: Any) -> Any:
    """Janus also takes the teacher's image tokenizer, and aligners that fit its own width."""
    theirs, family = teacher.structure.config, teacher.structure.family
    config.image_token_id, config.tie_word_embeddings = theirs.image_token_id, theirs.tie_word_embeddings
    if teacher.task.draws:
        config.vq_config = copy.deepcopy(theirs.vq_config)
        config.vision_config.num_image_tokens = theirs.vision_config.num_image_tokens
    return sized_config(family, config, {teacher.structure.field("hidden"): config.text_config.hidden_size})


def in_vocabulary_of(student: Source, teacher: Source) -> Source | None:
    """The teacher, cut down to the student's tokens if those are some of its own. None if their tokenizers differ."""
    if student.task.sees and not student.task.talks:
        return teacher
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if ours == theirs:
        return teacher
    tokens = [theirs.get(token, -1) for token in sorted(ours, key=ours.__getitem__)]
    if student.task.talks:
        return _renumbered(student, teacher) if tokens.count(-1) <= _STRANGERS * len(tokens) else None
    if tokens[0] < 0 or tokens != sorted(tokens):
        return None
    structure = teacher.structure
    plan = Plan(indices={"vocab": [token for token in tokens if token < structure.size("vocab")]})
    config = structure.resized({"vocab_size": len(plan.indices["vocab"])}, {})
    config.pad_token_id = None
    return _speaking_like(student, teacher, config, lambda names: cut(structure, plan, teacher.read(names)))


def _renumbered(student: Source, teacher: Source) -> Source:
    """Janus-Pro-1B and 7B have their special tokens at different ids. A token that the teacher lacks is its padding."""
    structure, theirs = teacher.structure, teacher.tokenizer.get_vocab()
    rows = torch.full([student.structure.size("vocab")], teacher.tokenizer.pad_token_id or 0)
    spare = range(max(len(student.tokenizer), len(theirs)), min(len(rows), structure.size("vocab")))  # of no token
    rows[spare] = torch.tensor(spare, dtype=torch.long)
    for token, number in student.tokenizer.get_vocab().items():
        if number < len(rows) and theirs.get(token, math.inf) < structure.size("vocab"):
            rows[number] = theirs[token]
    config, worded = structure.resized({structure.field("vocab"): len(rows)}, {}), structure.weights
    name_tokens(config, student.processor)

    def read(names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: t[rows] if "vocab" in worded[name].dims else t for name, t in teacher.read(names).items()}

    processor = copy.copy(student.processor)
    processor.image_processor = teacher.processor.image_processor
    return _speaking_like(student, teacher.with_processor(processor), config, read)


def _speaking_like(student: Source, teacher: Source, config: Any, read: Read) -> Source:
    other = teacher.derived(config, read)
    other.tokenizer, other.generation_config = student.tokenizer, student.generation_config
    return other


def plan_between(student: Source, teacher: Source) -> Plan | None:
    """The plan in the student's record, if it starts from a model of the teacher's shape and ends at the student's."""
    record, blank = student.record, {"vocab_size": 0, "text_config.vocab_size": 0}
    if record.get("plan", {}).get("version") != VERSION:
        return None
    for model, source in ((record["models"][0], teacher), (record["models"][-1], student)):
        if model["shape"] | blank != source.structure.shape | blank:
            return None
    return read_plan(record["plan"], Path(student.location).expanduser() if student.checkpoint else None)


def read_plan(content: dict[str, Any], folder: Path | None) -> Plan:
    """With those of its bases that are in the folder."""
    files = {dim: folder / Path(file).name for dim, file in content.get("bases", {}).items() if folder}
    bases = {dim: torch.from_numpy(numpy.load(file)) for dim, file in files.items() if file.is_file()}
    return Plan(content["layers"], content["indices"], bases)


def write_bases(plan: Plan, folder: Path) -> None:
    for dim, file in plan.to_json()["bases"].items():
        numpy.save(folder / file, plan.bases[dim].numpy())
