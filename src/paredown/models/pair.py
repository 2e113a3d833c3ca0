"""BLIP with a head that says whether a statement is true of two images, as in NLVR2."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BlipConfig, BlipPreTrainedModel, BlipTextModel, BlipVisionModel
from transformers.modeling_outputs import SequenceClassifierOutput


class BlipPairConfig(BlipConfig):
    model_type = "paredown_blip_pair"


class BlipForImagePairs(BlipPreTrainedModel):
    """The text attends to the tokens of both images at once. A learnt vector marks each as the left or the right."""

    config_class = BlipPairConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden = config.text_config.hidden_size
        self.vision_model = BlipVisionModel(config.vision_config)
        self.text_encoder = BlipTextModel(config.text_config, add_pooling_layer=False)
        self.sides = nn.Parameter(torch.randn(2, 1, config.vision_config.hidden_size) / 4)
        self.pair_head = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 2))
        self.post_init()

    def forward(
        self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor | None = None, pairs: Tensor | None = None
    ) -> Any:
        """`pixel_values` has each left image before its right one, and `pairs` the pair of each text, if not its own.

        The logits are for false and true.
        """
        both = self.vision_model(pixel_values).last_hidden_state.unflatten(0, (-1, 2))
        seen = (both + self.sides).flatten(1, 2)
        read = self.text_encoder(
            input_ids, attention_mask, encoder_hidden_states=seen if pairs is None else seen[pairs]
        )
        return SequenceClassifierOutput(logits=self.pair_head(read.last_hidden_state[:, 0]))
