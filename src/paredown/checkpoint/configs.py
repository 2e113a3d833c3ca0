"""From a config.json to the config and the class of a model."""

from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from paredown.checkpoint.companions import CONFIG, readable
from paredown.checkpoint.layouts import LAYOUTS, Layout
from paredown.checkpoint.settings import check_sizes, inert, read_json
from paredown.errors import ParedownError, quoted, require_packages
from paredown.families import family_of
from paredown.family import Family
from paredown.tasks import TASKS

OWN = "paredown_"  # how the model types of our own architectures start
SPARSITY = "paredown_sparsity"  # a key of the config
QUANTIZERS = {"int8": "torchao", "nf4": "bitsandbytes", "w4a16": "compressed-tensors"}


def read_config(file: Path, name: str) -> tuple[Any, Layout | None]:
    """With the layout of its checkpoint, if that is not in a native class."""
    published = inert(read_json(file, name))
    check_sizes(published, f"The config.json of {name}")
    try:
        if layout := LAYOUTS.get(published.get("model_type", "")):
            return layout.config(published), layout
        model_type = _model_type(published, name)
        if model_type.startswith(OWN):
            import_module("paredown.models")
        # Janus is published untied and without this key, which its config class takes for tied.
        untied = model_type == "janus" and "tie_word_embeddings" not in published
        settings = {"tie_word_embeddings": False} if untied else {}
        file = readable({CONFIG: file}, name) / CONFIG
        return AutoConfig.from_pretrained(file, trust_remote_code=False, **settings), None
    except ParedownError:
        raise
    except Exception as error:  # config validation raises classes of its own
        raise ParedownError(f"The config.json of {name} is not valid: {quoted(error.__cause__ or error)}.") from error


def _model_type(published: dict[str, Any], name: str) -> str:
    """One that is supported: an unknown one must never be met with an offer to run its code."""
    if "pretrained_cfg" in published or published.get("model_type") == "timm_wrapper":
        if ":" in (architecture := published.get("architecture", "")):  # timm would fetch it
            raise ValueError(f"{architecture} is none of timm's own architectures")
        require_packages(f"{name} is a timm model, which", "timm")
        return "timm_wrapper"
    if published.get("model_type") == "paredown_module":
        raise ParedownError(
            f"{name} holds the weights of a {published['module']}, whose code only you have. Build one, fill "
            "it with safetensors.torch.load_model(module, 'model.safetensors'), and pass that with input_shape=."
        )
    family_of(published.get("model_type"), name)
    return str(published["model_type"])


def model_class(family: Family, config: Any) -> Any:
    if family.kind is None:
        return TASKS[family.task].classes[type(config)]
    return getattr(
        import_module("paredown.models" if config.model_type.startswith(OWN) else "transformers"), family.kind
    )


def quantization_of(config: Any) -> str | None:
    """Our name for what its library writes, or else the method's own."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return next((name for name, library in QUANTIZERS.items() if library == method), str(method or "unknown method"))


def already_quantized(name: str, how: str) -> ParedownError:
    return ParedownError(f"{name} is already quantized ({how}). Start from the model that it was made from.")
