"""Writes an ordinary checkpoint shard by shard, and proves by reloading that nothing was lost."""

import copy
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_file, save_model
from torch import Tensor
from transformers import AutoTokenizer

from paredown.assembly import skeleton
from paredown.checkpoint.companions import OTHER_FILES, SETTINGS, TOKENIZER_FILES, matching
from paredown.checkpoint.locating import ADAPTER_CONFIG
from paredown.checkpoint.processors import changed, same_pixels
from paredown.checkpoint.settings import shareable, write_json
from paredown.checkpoint.source import Source, checksum, unwrapped
from paredown.checkpoint.weights import is_finite
from paredown.data.dialogue import Dialogue
from paredown.data.samples import Encoder
from paredown.errors import ParedownError

_PROBE = "Zoë's 3 cats, 你好!"


@dataclass(frozen=True)
class Saved:
    source: Source  # its folder
    model: Any  # as a stock reload gives it; mapped from the files, so it takes no memory until it is used

    @classmethod
    def open(cls, folder: Any, like: Source | None = None) -> "Saved":
        """One that has been verified before. A user's own module can only be read into one `like` it."""
        if like and unwrapped(like.skeleton) is not like.skeleton:
            load_model(unwrapped(model := copy.deepcopy(like.model)), folder / "model.safetensors")
            return cls(Source(model, processor=like.processor), model)
        source = Source(folder)
        return cls(source, source.model)


class Writer:
    """Takes a model's tensors in any portions, and holds about `shard` bytes of them at most."""

    def __init__(self, folder: Path, shard: float = 5e9, stored_name: Callable[[str], str] = str) -> None:
        self.folder, self.shard, self.stored_name = folder, shard, stored_name
        self.waiting: dict[str, Tensor] = {}
        self.shards: list[list[str]] = []
        self.checksums: dict[str, int] = {}
        self.size, self.dtype = 0, torch.float32

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            _check_finite(name, tensor)
            self.waiting[name] = tensor.detach().cpu().contiguous()
            self.checksums[name] = checksum(self.waiting[name])
            self.size, self.dtype = (
                self.size + tensor.nbytes,
                tensor.dtype if tensor.is_floating_point() else self.dtype,
            )
        if sum(tensor.nbytes for tensor in self.waiting.values()) >= self.shard:
            self._flush()

    def finish(self, config: Any, source: Source, tokenizer: Any = None, generation: Any = None) -> Saved:
        """Add the config, and the source's tokenizer, generation config and licence unless others are given."""
        self._flush()
        config, folder, count = copy.deepcopy(config), self.folder, len(self.shards)
        config.dtype, config.architectures = self.dtype, [source.structure.kind.__name__]
        config.save_pretrained(folder)
        places: dict[str, str] = {}
        for number, names in enumerate(self.shards, 1):
            file = "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            (folder / f"shard-{number}").rename(folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            write_json(
                folder / "model.safetensors.index.json", {"metadata": {"total_size": self.size}, "weight_map": places}
            )
        processor = save_companions(source, folder, tokenizer, generation)
        return self._verified(config, tokenizer or source.tokenizer, processor)

    def _flush(self) -> None:
        if self.waiting:
            self.folder.mkdir(exist_ok=True)
            stored = {self.stored_name(name): tensor for name, tensor in self.waiting.items()}
            self.shards.append(list(stored))
            save_file(stored, self.folder / f"shard-{len(self.shards)}", {"format": "pt"})
            self.waiting = {}

    def _verified(self, config: Any, tokenizer: Any, processor: Any) -> Saved:
        saved = Source(self.folder)
        saved.name, wrong = "the saved model", []
        for group in saved.structure.groups():
            wrong += [name for name, tensor in saved.read(group).items() if checksum(tensor) != self.checksums[name]]
        if saved.quantization or not saved.is_stock:
            model = saved.model
        else:
            loader = saved.task.loader or saved.structure.kind
            model, found = loader.from_pretrained(self.folder, dtype="auto", output_loading_info=True)
            wrong += [*found["missing_keys"], *found["unexpected_keys"]]
        buffers = dict(model.named_buffers())  # the rotary frequencies show whether the config kept its meaning
        meant = skeleton(type(model), config).named_buffers()
        wrong += [name for name, buffer in meant if not torch.equal(buffers[name], buffer.to(buffers[name]))]
        if tokenizer is not None:
            before, after = (
                (Dialogue(each, 512, (), pictured=True) for each in (processor, saved.processor))
                if saved.task.talks
                else (
                    Encoder(each, 512)
                    for each in (tokenizer, AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False))
                )
            )
            if any(before.prompt(probe) != after.prompt(probe) for probe in (_PROBE, (("user", _PROBE),))):
                wrong.append("the tokenizer or its chat template")
        if processor is not None and not same_pixels(processor, saved.processor):
            wrong.append("the image processor")
        _check_same(wrong)
        return Saved(saved, model)


def save_whole(model: Any, source: Source, folder: Path) -> Saved:
    """A classifier that is in memory, with the processor and licence of the `source` that it is a copy of."""
    tensors = model.to("cpu", source.dtype, memory_format=torch.contiguous_format).state_dict()
    for name, tensor in tensors.items():
        _check_finite(name, tensor)
    if not source.opaque:
        (writer := Writer(folder, stored_name=source.structure.family.stored_name)).add(tensors)
        return writer.finish(source.structure.config, source)
    if (inner := getattr(model, "timm_model", unwrapped(model))) is model:
        model.save_pretrained(folder)
    else:  # under the names by which timm, or the user's own class, knows the tensors
        model.config.save_pretrained(folder)
        save_model(inner, str(folder / "model.safetensors"), {"format": "pt"})
    save_companions(source, folder)
    saved = Saved.open(folder, source)
    reloaded = saved.model.state_dict()
    wrong = [name for name, tensor in tensors.items() if checksum(tensor) != checksum(reloaded[name])]
    _check_same(wrong + ["the image processor"] * (not same_pixels(source.processor, saved.source.processor)))
    return saved


def _check_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        raise ParedownError(f"{name} holds values that are not finite in {tensor.dtype}, so it was not saved.")


def _check_same(wrong: list[str]) -> None:
    if wrong:
        raise ParedownError(f"The saved model differs after a reload, in {wrong[0]}, so it was not delivered.")


def save_companions(source: Source, folder: Path, tokenizer: Any = None, generation: Any = None) -> Any:
    """All that goes with the weights and the config in a folder. Returns the processor."""
    _complete_config(folder / "config.json")
    for file in folder.glob("*.safetensors"):  # which are written for their owner alone
        shutil.copymode(folder / "config.json", file)
    processor = _save_readers(source, tokenizer, folder)
    # Many published generation configs fail transformers' check on saving, so they are copied or written directly.
    own = generation or source.given_model or source.task.draws or not (folder / "generation_config.json").exists()
    if source.writes and own:
        (generation or source.generation_config).to_json_file(folder / "generation_config.json")
    for file in matching(folder, SETTINGS).values():
        if (settings := json.loads(file.read_bytes())) != shareable(settings):
            write_json(file, shareable(settings))
    return processor


def in_stock_layout(source: Source, folder: Path) -> Source:
    """Itself if other programs can read its files. Otherwise a copy in that folder."""
    own = source.is_stored and source.place and source.folder == source.place.folder  # none of them had to be mended
    own = own and not (source.weight_files()[0].parent / ADAPTER_CONFIG).exists()  # a leftover, which they would follow
    if own and not source.layout and not source.structure.family.unused:
        return source
    writer = Writer(folder, stored_name=source.structure.family.stored_name)
    for group in source.structure.groups():
        writer.add(source.read(group))
    return writer.finish(source.structure.config, source).source


def _save_readers(source: Source, tokenizer: Any, folder: Path) -> Any:
    """Its files are copied, unless there is another `tokenizer` or it has none of its own. Returns the processor."""
    own = tokenizer is not None or source.given_tokenizer is not None or source.layout is not None
    tokenizer, processor = tokenizer or source.tokenizer, source.processor
    copy_companions(source, folder, OTHER_FILES if own else TOKENIZER_FILES + OTHER_FILES)
    if own and source.task.talks:
        processor = changed(processor, tokenizer)
    elif own and tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if source.given_processor is not None or processor is not source.processor:
        for file in folder.glob("*processor_config.json"):  # one of them would be read in its place
            file.unlink()
        processor.save_pretrained(folder)
        if source.task.talks:  # also where transformers 4 and llama.cpp's converter look
            processor.image_processor.save_pretrained(folder)
    if own and tokenizer is not None:
        _name_tokenizer(folder)
    return processor


def _complete_config(file: Path) -> None:
    whole = json.loads(file.read_bytes())
    config = whole.get("text_config", whole)
    # transformers 4 and llama.cpp's converter ignore rope_parameters, and would silently use the default rope.
    rope = config.get("rope_parameters") or {}
    if "sliding_attention" in rope:  # Gemma 3
        config["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope.get("full_attention", {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    write_json(file, whole)


def _name_tokenizer(folder: Path) -> None:
    """Give a saved one the names that transformers 4 and llama.cpp's converter know too."""
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / "tokenizer_config.json", settings)


def copy_companions(source: Source, folder: Path, patterns: tuple[str, ...]) -> None:
    for name, file in (matching(source.folder, patterns) if source.folder else {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
