"""A model as the user names it: a hub name, a folder, or one that is already loaded."""

import copy
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from paredown.assembly import outline, skeleton
from paredown.checkpoint.chatting import for_drawing, live_model, name_tokens
from paredown.checkpoint.configs import OWN, QUANTIZERS, SPARSITY, already_quantized, model_class, quantization_of
from paredown.checkpoint.delivery import RECORD
from paredown.checkpoint.fetching import NotFetched
from paredown.checkpoint.loaders import Described, Loaded, Loader, Opaque, Quantized, load_opaque
from paredown.checkpoint.locating import Place, folder_of, locate
from paredown.checkpoint.peft_models import has_adapter, merged_copy
from paredown.checkpoint.processors import check_added_tokens, read_processor, read_tokenizer, split_processor
from paredown.checkpoint.settings import read_json
from paredown.checkpoint.stored import Checkpoint
from paredown.checkpoint.weights import Read
from paredown.data.decoding import end_tokens
from paredown.data.reading import public_name
from paredown.data.samples import Encoder, digest
from paredown.errors import ParedownError, quoted
from paredown.families import family_of
from paredown.family import Family, Shape
from paredown.hardware import Hardware
from paredown.shelf import as_bytes
from paredown.structure import Structure
from paredown.tasks import TASKS, Task
from paredown.tasks.pixels import Pixels

_NO_TEXT = 2**31
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "use_cache"}  # keys of a config


@dataclass(frozen=True)
class Result:
    """What `compress`, `prune`, `distill` and `finetune` return. It can be given wherever a model is asked for."""

    model: Any  # as reloaded from the saved files
    tokenizer: Any
    record: dict[str, Any]  # the contents of paredown.json
    output: Path | None
    processor: Any = None  # of images

    def __repr__(self) -> str:
        return f"Result(parameters={self.record['models'][-1]['parameters']}, output={self.output!r})"


class Source:
    """Reads only the config at first; the tokenizer and the weights load when they are first used."""

    def __init__(self, model: Any, tokenizer: Any = None, processor: Any = None) -> None:
        self.fresh = False  # its weights are random
        self.new: set[str] = set()  # or only these, of a head that it has just been given
        if isinstance(model, Result):
            self.record = model.record
            if not model.output:
                tokenizer, processor = model.tokenizer, model.processor
            model = model.output or model.model
        if isinstance(model, str | os.PathLike):
            model, processor = _published_alone(folder_of(os.fspath(model)), processor)
        self.checkpoint = Checkpoint(locate(model)) if isinstance(model, str) else None
        self.given_model: Any = None if self.checkpoint else _plain(model)
        self.location: str = model if self.checkpoint else model.name_or_path
        self.layout = self.checkpoint.layout if self.checkpoint else None  # for one that is not in a native class
        self.name = public_name(self.location) or type(unwrapped(self.given_model)).__name__
        config = self._origin.config
        self.quantization = quantization_of(config)
        if self.quantization not in QUANTIZERS:
            self.refuse_if_quantized()
        family, kind = self._family_and_class(config)
        self.task: Task = TASKS[family.task]
        self.given_tokenizer, self.given_processor = split_processor(tokenizer, processor, self.task.talks)
        self._describe(family, kind, config)
        self.loader = self._loader()

    def _family_and_class(self, config: Any) -> tuple[Family, Any]:
        named = (config.architectures or [None])[0] if self.checkpoint else type(self.given_model).__name__
        family = family_of(config.model_type, self.name, named)
        kind, task = model_class(family, config), TASKS[family.task]
        if not self.checkpoint and not isinstance(self.given_model, kind):
            raise ParedownError(f"{self.name} is not a {kind.__name__}. Load it with {task.loader.__name__}.")
        if self.checkpoint and named and not task.generates and kind.__name__ not in config.architectures:
            raise ParedownError(
                f"{self.name} is a {named}. Of its family, only classifiers ({kind.__name__}) are supported. "
                "Fine-tune it into one first."
            )
        return family, kind

    def _describe(self, family: Family, kind: Any, published: Any) -> None:
        """Without the parts that it never calls, and as any adapter leaves it."""
        if family.live and not self.checkpoint:
            self.given_model = live_model(family, self.given_model)
        config = family.live(published) if family.live and self.checkpoint else published
        if self.layout and self.layout.processor and self.folder and (self.folder / "tokenizer.json").is_file():
            name_tokens(config, self.processor)
        self._build(family, kind, config)
        spare = skeleton(kind, published).num_parameters() - self.structure.count() if family.unused else 0
        if self.checkpoint and self.checkpoint.adapter:
            self._build(family, kind, self.checkpoint.adapted(self.structure, self.skeleton))
        self.structure.spare = spare

    def _build(self, family: Family, kind: Any, config: Any) -> None:
        try:
            self.skeleton = self.given_model or (outline if family.opaque else skeleton)(kind, config)
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ParedownError(
                f"No model can be built from the config.json of {self.name}: {quoted(error)}."
            ) from error
        self.structure = Structure(family, self.skeleton)

    def _loader(self) -> Loader:
        name, checkpoint, structure, given = self.name, self.checkpoint, self.structure, self.given_model
        if not checkpoint:
            return Opaque(name, lambda: given) if self.opaque else Loaded(name, structure, given, self.task.generates)
        if self.quantization:
            return Quantized(checkpoint, structure, self.quantization)
        if self.opaque:
            return Opaque(name, partial(load_opaque, checkpoint, structure))
        return Described(name, structure, lambda: checkpoint.weights(structure).read)

    def derived(self, config: Any, read: Read) -> "Source":
        """The same model with another config, whose tensors `read` makes from this one's."""
        other, structure = copy.copy(self), self.structure
        other.structure = Structure(structure.family, skeleton(structure.kind, config))
        other.loader, other.is_stored = Described(self.name, other.structure, lambda: read), False
        for cached in ("read", "model", "fingerprint"):
            vars(other).pop(cached, None)
        return other

    @cached_property
    def is_stored(self) -> bool:
        """Its weights are in files, just as they are used."""
        return self.checkpoint is not None and not self.checkpoint.adapter

    @property
    def paths(self) -> list[str]:
        """The folders and files that it is read from, which no output may replace."""
        base = self.checkpoint and self.checkpoint.place.base
        return [self.location, *([str(base.folder)] if base else [])]

    @property
    def dtype(self) -> torch.dtype:
        return self._origin.dtype

    @property
    def _origin(self) -> Any:
        return self.checkpoint or self.given_model

    @property
    def context(self) -> int:
        """The most tokens of a text."""
        config = self.structure.config
        return getattr(getattr(config, "text_config", config), "max_position_embeddings", _NO_TEXT)

    @property
    def is_stock(self) -> bool:
        """It loads without paredown."""
        return not self.structure.uneven and not self.structure.config.model_type.startswith(OWN)

    @property
    def size(self) -> int:
        """Bytes of its weights."""
        return self.structure.count() * self.dtype.itemsize

    def sample_length(self, asked: int | None) -> int:
        """Modest unless asked otherwise, however long a context the model declares."""
        if asked and asked > self.context:
            raise ParedownError(f"--seq-len {asked} is more than the {self.context} tokens that {self.name} holds.")
        return asked or min(512, self.context)

    def foreseen(self, shape: Shape) -> "Source":
        """What this would be at another shape, for checks that need no weights."""
        later, layers = copy.copy(self), {t.name: range(shape[t.depth]) for t in self.structure.family.towers}
        config = self.structure.resized({field: shape[field] for field in shape if "vocab_size" not in field}, layers)
        later.structure = Structure(self.structure.family, skeleton(self.structure.kind, config))
        return later

    def encoder(self, length: int) -> Encoder:
        return self.task.encoder(self, length)

    @cached_property
    def pixels(self) -> Pixels:
        return Pixels.of(self.processor, self.structure.config, self.name)

    def refuse_if_quantized(self) -> None:
        if self.quantization:
            raise already_quantized(self.name, self.quantization)

    @property
    def sparsity(self) -> str | float | None:
        """That of `--sparsity`, if its blocks' zeros are meant."""
        return getattr(self.structure.config, SPARSITY, None)

    @property
    def classifies_images(self) -> bool:
        return self.task is TASKS["image classification"]

    @property
    def guessed_pixels(self) -> bool:
        """It is a user's own module, of whose inputs only the shape is known."""
        return not getattr(self.structure.config, "knows_pixels", True)

    @property
    def opaque(self) -> bool:
        return self.structure.family.opaque

    @property
    def writes(self) -> bool:
        return self.task.generates or self.task.talks

    def with_processor(self, processor: Any) -> "Source":
        other = copy.copy(self)
        other.processor = other.given_processor = processor
        other.tokenizer = other.given_tokenizer = processor.tokenizer
        return other

    @property
    def ends(self) -> set[int]:
        """The tokens with which the model ends an answer."""
        return end_tokens(self, self.tokenizer) if self.writes else set()

    @cached_property
    def place(self) -> Place | None:
        """A loaded model may have come from one too."""
        if self.checkpoint:
            return self.checkpoint.place
        with suppress(ParedownError):
            return locate(self.location, any_folder=True) if self.location else None
        return None

    @cached_property
    def folder(self) -> Path | None:
        """Where its tokenizer, licence and card are. A model that was built in memory has none."""
        with suppress(*[NotFetched] * (not self.checkpoint)):  # a loaded one works without the hub
            return self.place.companions() if self.place else None
        return None

    @cached_property
    def processor(self) -> Any:
        """Of images. None for a model that reads none."""
        if self.given_processor is not None or not self.task.sees:
            return self.given_processor
        if self.layout and self.layout.processor and self.folder:
            return self.layout.processor(self.folder)
        own = self.folder and (self.folder / "preprocessor_config.json").is_file()
        if hasattr(self.structure.config, "pretrained_cfg") and not own:
            return _opaque().timm_processor(self.structure.config)
        return read_processor(self.folder, self.name, self.given_model is not None, self.task.talks)

    @cached_property
    def tokenizer(self) -> Any:
        """None for a model that reads no text."""
        if "vocab" not in self.structure.family.dims:
            return None
        tokenizer = self._read_tokenizer() if self.given_tokenizer is None else self.given_tokenizer
        if tokenizer.vocab_size > (rows := self.structure.size("vocab")):
            raise ParedownError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, but {self.name} knows {rows}. Use its own tokenizer."
            )
        if self.checkpoint and self.checkpoint.adapter:
            check_added_tokens(tokenizer, rows, self.name)
        return tokenizer

    def _read_tokenizer(self) -> Any:
        if self.task.talks:
            return self.processor.tokenizer
        return read_tokenizer(self.folder, self.name, not self.checkpoint, self.structure.config, self.layout)

    @cached_property
    def read(self) -> Read:
        """Gives any of its tensors by name, in their stored precision. They must not be changed."""
        return self.loader.reader()

    def weight_files(self) -> list[Path]:
        assert self.checkpoint and self.is_stored
        return self.checkpoint.weight_files()

    @cached_property
    def fingerprint(self) -> str:
        """Of all that its predictions depend on."""
        config = {key: value for key, value in self.structure.config.to_dict().items() if key not in _INCIDENTAL}
        tensors = (tensor for group in self.structure.groups() for tensor in self.read(group).values())
        sums = [checksum(t) for t in (self.model.state_dict().values() if self.opaque else tensors)]
        return digest((json.dumps(config, sort_keys=True, default=str), sums)).hex()[:16]

    @cached_property
    def record(self) -> dict[str, Any]:
        """Its paredown.json, if it is a folder that paredown wrote."""
        with suppress(ParedownError):
            if self.checkpoint and not self.checkpoint.place.repository:
                return read_json(self.checkpoint.place.folder / RECORD, self.name)
        return {}

    @cached_property
    def generation_config(self) -> Any:
        if self.given_model is not None or not self.writes:
            found = getattr(self.given_model, "generation_config", None)
        elif self.folder and (self.folder / "generation_config.json").is_file():
            found = GenerationConfig.from_pretrained(self.folder)
        else:
            found = GenerationConfig.from_model_config(self.structure.config)
        return for_drawing(found, self.tokenizer) if self.task.draws else found

    @cached_property
    def model(self) -> Any:
        """In its stored precision. Never changed: all work is done on copies."""
        return self._finished(self.loader.model())

    @contextmanager
    def placed(self, hardware: Hardware, whole: bool = True) -> Iterator[Any]:
        """A frozen copy on the device. Unless it is `whole`, it holds one block at a time."""
        with self.loader.placed(hardware, whole) as model:
            yield self._finished(model)

    def _finished(self, model: Any) -> Any:
        if model is not self.given_model:
            model.name_or_path = self.location
            if self.generation_config is not None:
                model.generation_config = copy.deepcopy(self.generation_config)
        return model


def load(source: Source, dtype: torch.dtype | str | None, device: Any) -> Any:
    named = None if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return source._finished(source.loader.load(named, device))


def check_comparable(sources: Sequence[Source]) -> None:
    first, *others = sources
    for other in others:
        labels = other.structure.shape.get("num_labels")
        if other.task is not first.task or labels != first.structure.shape.get("num_labels"):
            raise ParedownError(f"{first.name} and {other.name} predict different things. Give models of one task.")


def is_transformers(model: Any) -> bool:
    return isinstance(getattr(model, "config", None), PreTrainedConfig) and isinstance(model, torch.nn.Module)


def unwrapped(model: Any) -> Any:
    """The user's own module, if that is what it holds."""
    return model.module if is_transformers(model) and model.config.model_type == "paredown_module" else model


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.detach().cpu().contiguous()))


def _opaque() -> Any:
    """Importing it takes a second, which no other model need wait for."""
    return import_module("paredown.checkpoint.opaque")


def _plain(model: Any) -> Any:
    if not is_transformers(model):
        raise ParedownError(f"A {type(model).__name__} is not a model. Give a hub name, a folder or a loaded model.")
    if quantization_of(model.config):
        name = public_name(model.name_or_path) or type(model).__name__
        fix = (
            "Give the folder of its adapter"
            if has_adapter(model)
            else "To run or measure it, give the folder that holds it"
        )
        raise ParedownError(f"{name} is already quantized. {fix}.")
    return merged_copy(model) if has_adapter(model) else model


def _published_alone(location: str, processor: Any) -> tuple[Any, Any]:
    """The model and its processor, if it is one of those that come without a config.json. Else what was given."""
    path = Path(location).expanduser()
    file = path / "checkpoint.pth" if path.is_dir() else path
    if file.suffix == ".pth" and file.is_file() and file.with_name("variant.yml").is_file():
        return import_module("paredown.checkpoint.segmenter").read_segmenter(file)
    weights = path.is_file() and path.suffix in (".safetensors", ".th", ".pt", ".pth")
    if weights and not path.with_name("config.json").exists():
        return _opaque().read_cifar_resnet(path)
    return location, processor
