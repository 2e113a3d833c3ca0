"""Writes a model as an ordinary checkpoint, and proves by reloading that nothing was lost."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from paredown.checkpoint.source import OTHER_FILES, TOKENIZER_FILES, Source, load_strictly
from paredown.data.samples import Encoder
from paredown.errors import ParedownError

_PROBE = "Zoë's 3 cats, 你好!"


def save(model: Any, source: Source, folder: Path) -> Any:
    """Write `model` with the source's tokenizer and licence. Returns it as a stock reload gives it."""
    for name, parameter in model.named_parameters():
        if not all(bound.isfinite() for bound in parameter.detach().aminmax()):
            raise ParedownError(f"{name} holds values that are not finite in {parameter.dtype}, so it was not saved.")
    # Many published generation configs fail transformers' check on saving. The source's is copied as it is instead.
    plain = copy.copy(model)
    plain.generation_config = GenerationConfig.from_model_config(model.config)
    plain.save_pretrained(folder)
    _complete_config(folder / "config.json")
    _copy_companions(source, folder)
    for file in folder.glob("*.safetensors"):  # written as private temporary files
        shutil.copymode(folder / "config.json", file)
    return _verified(model, source, folder)


def _complete_config(file: Path) -> None:
    config = json.loads(file.read_bytes())
    config.pop("auto_map", None)  # the weights are in the native class, and no bundled code is copied
    # transformers 4 and llama.cpp's converter ignore rope_parameters, and would silently use the default rope.
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = scaling
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _copy_companions(source: Source, folder: Path) -> None:
    patterns = OTHER_FILES if source.given_tokenizer is not None else TOKENIZER_FILES + OTHER_FILES
    if origin := source.folder:
        for file in filter(Path.is_file, (file for pattern in patterns for file in origin.glob(pattern))):
            target = folder / file.relative_to(origin)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    if source.given_tokenizer is not None:
        source.given_tokenizer.save_pretrained(folder)
    if source.given_model is not None:
        source.given_model.generation_config.to_json_file(folder / "generation_config.json")


def _verified(model: Any, source: Source, folder: Path) -> Any:
    reloaded = load_strictly(source.task, folder, "the saved model")
    saved, wanted = dict(reloaded.named_parameters()), dict(model.named_parameters())
    saved |= reloaded.named_buffers()  # the rotary frequencies show whether the config kept its meaning
    wanted |= model.named_buffers()
    wrong = sorted(saved.keys() ^ wanted.keys())
    wrong = wrong or [name for name in wanted if not torch.equal(saved[name], wanted[name].cpu())]
    before, after = (Encoder(tokenizer, 512) for tokenizer in (source.tokenizer, AutoTokenizer.from_pretrained(folder)))
    if any(before.prompt(probe) != after.prompt(probe) for probe in (_PROBE, (("user", _PROBE),))):
        wrong.append("the tokenizer or its chat template")
    if wrong:
        raise ParedownError(f"The saved model differs after a reload, in {wrong[0]}, so it was not delivered.")
    return reloaded
