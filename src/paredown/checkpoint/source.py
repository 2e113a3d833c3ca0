"""A model as the user names it: a hub name, a folder, or one that is already loaded."""

import copy
import io
import json
import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig

from paredown.assembly import assemble, fill, outline, skeleton
from paredown.checkpoint.chatting import for_drawing, live_model, name_tokens
from paredown.checkpoint.delivery import RECORD
from paredown.checkpoint.fetching import download_weights, fetch
from paredown.checkpoint.layouts import LAYOUTS, Layout
from paredown.checkpoint.processors import read_processor, split_processor
from paredown.checkpoint.weights import Read, Weights, explained, false_tie, weight_files
from paredown.data.decoding import end_tokens
from paredown.data.reading import public_name
from paredown.data.samples import Encoder, digest
from paredown.errors import ParedownError, first_line, require_packages
from paredown.families import family_of
from paredown.family import Family, Shape
from paredown.hardware import Hardware
from paredown.paging import placed
from paredown.shelf import as_bytes
from paredown.structure import Structure
from paredown.tasks import TASKS, Task
from paredown.tasks.pixels import Pixels

# What travels unchanged from the source to every folder that is made from it.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
LICENCES = ("LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "Notice*", "USE_POLICY*")
OTHER_FILES = ("generation_config.json", "*processor_config.json", *LICENCES)
_OWN = "paredown_"  # how the model types of our own architectures start
SPARSITY = "paredown_sparsity"  # a key of the config
QUANTIZERS = {"int8": "torchao", "nf4": "bitsandbytes", "w4a16": "compressed-tensors"}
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
        if isinstance(model, str | os.PathLike) and (published := _segmenter_checkpoint(model)):
            from paredown.checkpoint.segmenter import read_segmenter

            model, processor = read_segmenter(published)
        elif isinstance(model, str | os.PathLike) and _is_weight_file(file := Path(model).expanduser()):
            model, processor = _opaque().read_cifar_resnet(file)
        self.given_model = None if isinstance(model, str | os.PathLike) else model
        self.is_stored = self.given_model is None  # just as it is, in files
        self.layout: Layout | None = None  # for a checkpoint that is not in a native class
        if self.given_model is None:
            self.location = os.fspath(model)
            config, self.layout = read_config(fetch(self.location, ("config.json",)) / "config.json", self.location)
        elif is_transformers(model):
            self.location, config = model.name_or_path, model.config
        else:
            raise ParedownError(
                f"A {type(model).__name__} is not a model. Give a hub name, a folder or a loaded model."
            )
        self.name = public_name(self.location) or type(unwrapped(model)).__name__
        named = type(model).__name__ if self.given_model is not None else (config.architectures or [None])[0]
        family = family_of(config.model_type, self.name, named)
        self.quantization = _quantization(config)
        if self.quantization not in QUANTIZERS:
            self.refuse_if_quantized()
        if self.quantization and self.given_model is not None:
            raise ParedownError(
                f"{self.name} is already quantized. To run or measure it, give the folder that holds it."
            )
        self.task: Task = TASKS[family.task]
        self.given_tokenizer, self.given_processor = split_processor(tokenizer, processor, self.task.talks)
        kind, published = model_class(family, config), config
        if self.given_model is not None and not isinstance(model, kind):
            raise ParedownError(f"{self.name} is not a {kind.__name__}. Load it with {self.task.loader.__name__}.")
        if (
            self.given_model is None
            and not self.task.generates
            and kind.__name__ not in (config.architectures or [kind.__name__])
        ):
            raise ParedownError(
                f"{self.name} is a {config.architectures[0]}. Of its family, only classifiers ({kind.__name__}) are "
                "supported. Fine-tune it into one first."
            )
        if family.live and self.given_model is not None:
            self.given_model = live_model(family, model)
        elif family.live:
            config = family.live(config)
        if self.layout and self.layout.processor and self.folder and (self.folder / "tokenizer.json").is_file():
            name_tokens(config, self.processor)
        self.skeleton = self.given_model or (outline if family.opaque else skeleton)(kind, config)
        self.structure = Structure(family, self.skeleton)
        if family.unused:
            self.structure.spare = skeleton(kind, published).num_parameters() - self.structure.count()
        self.dtype: torch.dtype = model.dtype if self.given_model is not None else config.dtype or torch.float32

    @property
    def context(self) -> int:
        """The most tokens of a text."""
        config = self.structure.config
        return getattr(getattr(config, "text_config", config), "max_position_embeddings", _NO_TEXT)

    @property
    def is_stock(self) -> bool:
        """It loads without paredown."""
        return not self.structure.uneven and not self.structure.config.model_type.startswith(_OWN)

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
            raise ParedownError(f"{self.name} is already quantized. Start from the model that it was made from.")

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
    def folder(self) -> Path | None:
        """Where its tokenizer, licence and card are. A model that was built in memory has none."""
        try:
            return fetch(self.location, (*TOKENIZER_FILES, *OTHER_FILES, "README.md")) if self.location else None
        except ParedownError:
            if self.given_model is None:
                raise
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
        return tokenizer

    def _read_tokenizer(self) -> Any:
        if self.task.talks:
            return self.processor.tokenizer
        if self.folder is None or not any(any(self.folder.glob(pattern)) for pattern in TOKENIZER_FILES):
            fix = "Add its files to the folder" if self.given_model is None else "Pass it as tokenizer="
            raise ParedownError(f"{self.name} has no tokenizer. {fix}.")
        if self.layout:
            return self.layout.tokenizer(self.folder)
        try:
            return AutoTokenizer.from_pretrained(self.folder, config=self.structure.config, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise ParedownError(
                f"The tokenizer of {self.name} cannot be loaded: {first_line(error)}. If it has no tokenizer.json, "
                "run: pip install sentencepiece protobuf tiktoken"
            ) from error

    @cached_property
    def read(self) -> Read:
        """Gives any of its tensors by name, in their stored precision. They must not be changed."""
        if self.given_model is not None:
            if self.task.generates and self.structure.config.tie_word_embeddings and not self.structure.tied:
                raise false_tie(self.name)
            return lambda names: {name: self.skeleton.get_parameter(name).detach().cpu() for name in names}
        if self.opaque or self.quantization:
            tensors = (self._load_quantized(unpacked=True) if self.quantization else self.model).state_dict()
            return lambda names: {name: tensors[name] for name in names}
        return Weights(self._with_weights(), self.name, self.structure, self.layout).read

    def weight_files(self) -> list[Path]:
        with explained(self.name):
            return weight_files(self._with_weights())

    def _with_weights(self) -> Path:
        folder = fetch(self.location, ("config.json",))
        if not Path(self.location).expanduser().is_dir():
            with explained(self.name):
                download_weights(self.location, folder)
        return folder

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
        with suppress(OSError, ValueError, TypeError):
            if self.given_model is None:
                return dict(json.loads((Path(self.location).expanduser() / RECORD).read_bytes()))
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
        kind, config = self.structure.kind, self.structure.config
        if self.quantization:
            return self._load_quantized()
        if self.opaque and self.given_model is not None:
            return self.given_model
        if self.opaque:
            model = _opaque().load_opaque(kind, config, self._with_weights(), self.name)
        else:
            model = assemble(kind, config, self.read(chain(*self.structure.groups())))
        model.name_or_path = self.location
        return self._generating(model)

    @contextmanager
    def placed(self, hardware: Hardware, whole: bool = True) -> Iterator[Any]:
        """A frozen copy on the device. Unless it is `whole`, it holds one block at a time."""
        if self.quantization:
            yield self._load_quantized(True, dtype=hardware.dtype, device_map=hardware.device)
            return
        if self.opaque:  # it computes under autocast
            yield hardware.place_exactly(self.model)
            return
        if whole and self.given_model is not None:
            yield hardware.place(self.given_model)
            return
        with placed(self.structure, self.read, hardware, whole) as model:
            yield self._generating(model)

    def _load_quantized(self, unpacked: bool = False, **placement: Any) -> Any:
        """transformers has no kernel for w4a16, and would otherwise unpack it in the first call of the whole model."""
        require_packages(self.name, QUANTIZERS[str(self.quantization)], "accelerate")
        if unpacked and self.quantization == "w4a16":
            placement["quantization_config"] = import_module("transformers").CompressedTensorsConfig(dequantize=True)
        folder = self._with_weights()
        # It would warn that two such configs are merged, and compressed-tensors would draw bars of its own.
        with explained(self.name), warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            model = self.structure.kind.from_pretrained(folder, **placement)
        if self.quantization == "nf4" and isinstance(dtype := placement.get("dtype"), torch.dtype):  # it was ignored
            for parameter in (each for each in model.parameters() if type(each) is torch.nn.Parameter):
                parameter.data = parameter.data.to(dtype)
            for module in (each for each in model.modules() if hasattr(each, "compute_dtype")):
                module.compute_dtype = dtype
        return self._generating(model.requires_grad_(False))

    def _generating(self, model: Any) -> Any:
        if self.generation_config is not None:
            model.generation_config = copy.deepcopy(self.generation_config)
        return model


def load(source: Source, dtype: torch.dtype | str | None, device: Any) -> Any:
    """Only parameters are cast: rotary frequencies need their precision."""
    if source.quantization:
        return source._load_quantized(dtype=dtype or "auto", device_map=device)
    model = source.model
    if dtype not in (None, "auto"):
        model.config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        if source.opaque:
            return model.to(device, model.config.dtype)
        fill(model, {name: parameter.detach().to(model.config.dtype) for name, parameter in model.named_parameters()})
    return model.to(device)


def model_class(family: Family, config: Any) -> Any:
    if family.kind is None:
        return TASKS[family.task].classes[type(config)]
    return getattr(
        import_module("paredown.models" if config.model_type.startswith(_OWN) else "transformers"), family.kind
    )


def check_comparable(sources: Sequence[Source]) -> None:
    first, *others = sources
    for other in others:
        labels = other.structure.shape.get("num_labels")
        if other.task is not first.task or labels != first.structure.shape.get("num_labels"):
            raise ParedownError(f"{first.name} and {other.name} predict different things. Give models of one task.")


def read_config(file: Path, location: str) -> tuple[Any, Layout | None]:
    if not file.is_file():
        raise ParedownError(f"{location} has no config.json. Give a model in transformers' format.")
    try:
        published = json.loads(file.read_bytes())
        if layout := LAYOUTS.get(published.get("model_type")):
            return layout.config(published), layout
        if "pretrained_cfg" in published:
            require_packages(f"{location} is a timm model, which", "timm")
            published["model_type"] = "timm_wrapper"
        if published.get("model_type") == "paredown_module":
            raise ParedownError(
                f"{location} holds the weights of a {published['module']}, whose code only you have. Build one, fill "
                "it with safetensors.torch.load_model(module, 'model.safetensors'), and pass that with input_shape=."
            )
        # The family is checked first, so that an unknown one is never met with an offer to run its code.
        family_of(published.get("model_type"), location)
        if published["model_type"].startswith(_OWN):
            import_module("paredown.models")
        # Janus is published untied and without this key, which its config class takes for tied.
        untied = published["model_type"] == "janus" and "tie_word_embeddings" not in published
        settings = {"tie_word_embeddings": False} if untied else {}
        return AutoConfig.from_pretrained(file, trust_remote_code=False, **settings), None
    except ParedownError:
        raise
    except Exception as error:  # config validation raises classes of its own
        raise ParedownError(f"The config.json of {location} is not valid: {first_line(error)}.") from error


def _quantization(config: Any) -> str | None:
    """Our name for what its library writes, or else the method's own."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
    return next((name for name, library in QUANTIZERS.items() if library == method), str(method))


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


def _is_weight_file(path: Path) -> bool:
    return (
        path.is_file()
        and path.suffix in (".safetensors", ".th", ".pt", ".pth")
        and not path.with_name("config.json").exists()
    )


def _segmenter_checkpoint(location: str | os.PathLike[str]) -> Path | None:
    """Its authors publish a folder with checkpoint.pth and variant.yml."""
    path = Path(location).expanduser()
    file = path / "checkpoint.pth" if path.is_dir() else path
    return file if file.suffix == ".pth" and file.is_file() and file.with_name("variant.yml").is_file() else None
