"""Lets any `nn.Module` that classifies images stand where a transformers model is expected."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput


class WrappedConfig(PreTrainedConfig):
    model_type = "paredown_module"

    module: str = ""  # the name of its class
    num_channels: int = 3
    probabilities: bool = False  # it ends in a softmax
    knows_pixels: bool = True  # the user has said how its inputs are normalised


class Wrapped(PreTrainedModel):
    config_class = WrappedConfig
    main_input_name = "pixel_values"

    def __init__(self, config: WrappedConfig, module: nn.Module) -> None:
        super().__init__(config)
        self.module = module

    def forward(self, pixel_values: Tensor) -> Any:
        scores = first_output(self.module(pixel_values))
        return ImageClassifierOutput(logits=(scores.float() + 1e-30).log() if self.config.probabilities else scores)


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
