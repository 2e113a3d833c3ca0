"""A model in memory that peft has put an adapter into."""

import copy
from typing import Any

import torch
from torch import nn

from paredown.checkpoint.configs import SPARSITY
from paredown.errors import ParedownError, quoted


def has_adapter(model: Any) -> bool:
    """It is a PeftModel, or transformers has loaded an adapter into it."""
    return bool(getattr(model, "peft_config", None))


def merged_copy(model: Any) -> Any:
    """A plain model on the CPU that computes what this one does with its active adapters."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for settings in model.peft_config.values():
        if settings.is_prompt_learning or settings.is_adaption_prompt or getattr(settings, "layer_replication", None):
            kind = "layer_replication" if settings.peft_type == "LORA" else settings.peft_type.value
            raise ParedownError(f"This model's adapter uses {kind}, which cannot be merged into its weights.")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    copies: dict[int, Any] = {id(p): nn.Parameter(p.detach().to("cpu", copy=True)) for p in model.parameters()}
    # Those of a tied adapter hold views of its twin's parameters, which deepcopy refuses.
    copies |= {id(layer.kwargs): layer.kwargs for layer in model.modules() if hasattr(layer, "kwargs")}
    model = copy.deepcopy(model, copies).cpu()
    tied = getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings() is not None
    try:
        for path, module in reversed(list(model.named_modules())):
            if isinstance(module, AuxiliaryTrainingWrapper):
                model.set_submodule(path, module.unload_and_optionally_merge_module(True, False, None))
            elif isinstance(module, BaseTunerLayer) and not path.endswith(".token_adapter"):
                layer = module.get_base_layer()
                layer.weight = nn.Parameter(layer.weight.detach().clone())  # it may be tied to another
                module.merge()
                model.set_submodule(path, layer)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise ParedownError(f"This model's adapter cannot be merged into its weights: {quoted(error)}.") from error
    if tied and torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    elif tied:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    for mark in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(mark, None)
    vars(model.config).pop(SPARSITY, None)
    return model.eval()
