"""A LoRA adapter, merged into each tensor of its base as that is read."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from paredown.assembly import outline
from paredown.checkpoint.companions import CONFIG
from paredown.checkpoint.configs import SPARSITY
from paredown.checkpoint.locating import ADAPTER_CONFIG, Place
from paredown.checkpoint.names import Names
from paredown.checkpoint.settings import read_json
from paredown.checkpoint.shards import open_tensors
from paredown.errors import ParedownError, quoted

HEAD = "classifier.weight"
# The settings of peft's LoraConfig that are followed here, that the tensors make plain, or that only training reads.
_UNDERSTOOD = {
    *("peft_type", "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("inference_mode", "lora_dropout", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"),
    "ensure_weight_tying",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
# From the end of a tensor's name in the adapter to its role, and to the parameter that it changes.
_ROLES = {
    r"\.lora_A\.weight": ("A", ".weight"),
    r"\.lora_B\.weight": ("B", ".weight"),
    r"\.lora_B\.bias": ("shift", ".bias"),
    r"\.lora_embedding_A": ("embedding A", ".weight"),
    r"\.lora_embedding_B": ("embedding B", ".weight"),
    r"\.lora_magnitude_vector(\.weight)?": ("magnitude", ".weight"),
    r"\.(base_layer|original_module)(\..+)": ("base", r"\2"),
    r"\.modules_to_save(\..+)": ("whole", r"\1"),
    "": ("whole", ""),
}
_COMPLETE = ({"A", "B"}, {"A", "B", "magnitude"}, {"shift"})  # the roles that may come together
_BY_PEFT = "Load it with peft, save merge_and_unload() with save_pretrained, and give that folder."


@dataclass
class Change:
    """What an adapter does to one parameter."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role
    scale: float = 1
    transposed: bool = False  # the parameter is (inputs, outputs)

    @property
    def replacement(self) -> Tensor | None:
        return self.tensors.get("whole", self.tensors.get("base"))

    def merged(self, tensor: Tensor) -> Tensor:
        """W + scale * BA, and with DoRA each output's weights then take their own length. In float32 at least."""
        parts = {role: each.to(tensor.device) for role, each in self.tensors.items()}
        if "shift" in parts:
            return tensor + self.scale * parts["shift"].float()
        if "A" not in parts:
            return tensor
        rows = tensor.T if self.transposed else tensor
        update = (parts["B"].flatten(1).float() @ parts["A"].flatten(1).float()).mul_(self.scale)
        if update.shape != rows.flatten(1).shape:
            raise ValueError(f"its update is {tuple(update.shape)}, and the base's weight {tuple(rows.shape)}")
        total = update + rows.flatten(1)
        if "magnitude" in parts:
            total *= parts["magnitude"].reshape(len(total), 1) / total.norm(dim=1, keepdim=True)
        return total.T.contiguous() if self.transposed else total.reshape(rows.shape)

    def same_as(self, head: "Change") -> bool:
        """Of an embedding: the `head` that was tied to it changes in the same way, so that they can stay tied."""
        ours, theirs = self.tensors, head.tensors
        pairs = [(self.replacement, head.replacement), (ours.get("magnitude"), None), (theirs.get("magnitude"), None)]
        pairs += [(ours[a].T if a in ours else None, theirs.get(b)) for a, b in ("AB", "BA")]
        same = (
            one is other or (one is not None and other is not None and torch.equal(one, other)) for one, other in pairs
        )
        return all(same) and ("A" not in ours or self.scale == head.scale)


class Adapter:
    """Creating one reads and checks its own files; `fit` then matches it to the base."""

    def __init__(self, place: Place) -> None:
        self.name, self.settings = place.name, read_json(place.folder / ADAPTER_CONFIG, place.name)
        self._check_settings()
        tensors = open_tensors(place.weight_files()[0], self.name)
        if not tensors:
            raise ParedownError(f"The adapter {self.name} holds no tensors. Save it again from the trained model.")
        self.changes: dict[str, Change] = {}  # by the parameter's name
        for key, tensor in tensors.items():
            self._add(re.sub(r"^(_orig_mod\.)?base_model\.model\.", "", key), tensor)
        for name, change in self.changes.items():
            self._check_parts(name, change)
        self.twins: dict[str, str] = {}  # for each parameter that is no longer tied, the one that it starts from
        labelled = (place.folder / CONFIG).is_file()
        self.labels = read_json(place.folder / CONFIG, self.name).get("id2label") if labelled else None

    @property
    def has_head(self) -> bool:
        return HEAD in self.changes and self.changes[HEAD].replacement is not None

    def fit(self, names: Names, model: nn.Module, published: Any) -> Any:
        """The config of the merged model, given the base on the meta device, and its config as it was published."""
        structure = names.structure
        self.changes = {names.modern(name): change for name, change in self.changes.items()}
        known = {names.origin(name).name: name for name in model.state_dict()}
        if structure.family.unused:  # a change of a part that is never called has no effect
            for name in outline(structure.kind, published).state_dict().keys() - known.keys():
                self.changes.pop(name, None)
        if strays := sorted(self.changes.keys() - known.keys()):
            raise ParedownError(
                f"The adapter {self.name} changes {strays[0]}, which a {structure.kind.__name__} of its base does not "
                "have. Check that it was trained on this base, and for this task."
            )
        for name, change in self.changes.items():  # peft goes by the layer too, whatever fan_in_fan_out says
            change.transposed |= type(model.get_submodule(known[name].rpartition(".")[0])).__name__ == "Conv1D"
        return self._config(names, known)

    def _config(self, names: Names, known: Mapping[str, str]) -> Any:
        structure, config = names.structure, copy.deepcopy(names.structure.config)
        vars(config).pop(SPARSITY, None)  # the zeros are filled in
        for head, embedding in names.twins.items():
            if head != embedding and not self._stay_tied(embedding, head):
                self.twins[head] = embedding
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        for name, change in self.changes.items():
            weight = structure.weights.get(known[name])
            if change.replacement is not None and weight and "vocab" in weight.dims:
                config.get_text_config().vocab_size = len(change.replacement)
            elif change.replacement is not None and re.search(r"^classifier(\.\d)?\.weight$", name):
                self._label(config, len(change.replacement))
        return config

    def merged(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        """`read` gives the base's tensor. On the meta device, this only finds the shape."""
        if not (change := self.changes.get(name)):
            return read()
        try:
            return change.merged(read() if change.replacement is None else change.replacement)
        except ParedownError:
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            raise ParedownError(
                f"The adapter {self.name} does not fit {name}: {quoted(error)}. Check that it was trained on this base."
            ) from error

    def replaces(self, name: str) -> bool:
        return name in self.changes and self.changes[name].replacement is not None

    def _check_settings(self) -> None:
        from peft import LoraConfig

        if (kind := self.settings.get("peft_type", "LORA")) != "LORA":
            raise ParedownError(f"{self.name} is an adapter of the type {kind}, and only LORA can be read. {_BY_PEFT}")
        others = {each.name for each in fields(LoraConfig)} - _UNDERSTOOD
        if self.settings.get("init_lora_weights", True) in _PLAIN_STARTS:
            others.remove("init_lora_weights")
        if used := sorted(key for key in others if self.settings.get(key)):
            raise ParedownError(f"The adapter {self.name} sets {used[0]}, which paredown cannot merge. {_BY_PEFT}")

    def _add(self, key: str, tensor: Tensor) -> None:
        pattern, (role, leaf) = next(item for item in _ROLES.items() if re.search(f"{item[0]}$", key))
        change = self.changes.setdefault(re.sub(f"{pattern}$", leaf, key), Change())
        change.tensors[role.removeprefix("embedding ")] = tensor
        change.transposed |= role.startswith("embedding")

    def _check_parts(self, name: str, change: Change) -> None:
        """And set its scale."""
        from peft.utils.other import get_pattern_key

        def setting(patterns: Mapping[str, float] | None, usual: float) -> float:
            return (patterns or {}).get(get_pattern_key(list(patterns or ()), name.rpartition(".")[0]), usual)

        parts, settings = change.tensors.keys() - {"whole", "base"}, self.settings
        half_dora = "A" in parts and bool(settings.get("use_dora")) != ("magnitude" in parts)
        if half_dora or (parts and parts not in _COMPLETE):
            raise ParedownError(f"The adapter {self.name} lacks some of its tensors for {name}. Save or copy it again.")
        try:
            rank = setting(settings.get("rank_pattern"), settings.get("r", 8))
            alpha = setting(settings.get("alpha_pattern"), settings.get("lora_alpha", 8))
            change.scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
            if "A" in parts and len(change.tensors["A"]) != rank:
                raise ValueError(f"it gives {name} the rank {rank}, and its tensors have {len(change.tensors['A'])}")
        except (TypeError, ValueError, ArithmeticError, AttributeError, re.error) as error:
            raise ParedownError(
                f"The {ADAPTER_CONFIG} of {self.name} is not valid: {quoted(error)}. Use the one saved with it."
            ) from error

    def _stay_tied(self, *names: str) -> bool:
        """In training, a change of only one of the two left the other as it was. So it must here."""
        embedding, head = changes = [self.changes.setdefault(name, Change()) for name in names]
        if shared := [change.tensors["base"] for change in changes if "base" in change.tensors]:
            for change in changes:
                change.tensors.setdefault("base", shared[0])
        return embedding.same_as(head)

    def _label(self, config: Any, count: int) -> None:
        """peft saves no labels. A config.json beside the adapter may have them."""
        config.num_labels = count
        if isinstance(self.labels, dict) and self.labels.keys() == set(map(str, range(count))):
            config.id2label = {int(number): label for number, label in self.labels.items()}
            config.label2id = {label: number for number, label in config.id2label.items()}
