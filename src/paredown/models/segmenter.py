"""Segmenter (Strudel et al., 2021): a ViT encoder, and a decoder in which class tokens meet the patches."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from transformers import DeiTModel, PreTrainedConfig, PreTrainedModel, ViTConfig, ViTModel
from transformers.modeling_outputs import SemanticSegmenterOutput
from transformers.models.vit.modeling_vit import ViTLayer


class SegmenterConfig(PreTrainedConfig):
    """`ignore_label` is the id in masks that is no class. The ids above it stand for the class one below."""

    model_type = "paredown_segmenter"
    sub_configs: ClassVar[dict[str, Any]] = {"encoder_config": ViTConfig, "decoder_config": ViTConfig}

    encoder_config: Any = None
    decoder_config: Any = None
    distilled: bool = False  # the encoder is a DeiT, with a second extra token
    ignore_label: int | None = None
    initializer_range: float = 0.02

    def __post_init__(self, **settings: Any) -> None:
        for name in self.sub_configs:
            if not isinstance(given := getattr(self, name), ViTConfig):
                setattr(self, name, ViTConfig(**given or {}))
        super().__post_init__(**settings)


class _OfViTLayers(PreTrainedModel):
    _supports_sdpa = _supports_attention_backend = True

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True


class MaskDecoder(_OfViTLayers):
    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config.decoder_config)
        own, hidden = config.decoder_config, config.decoder_config.hidden_size
        self.projection = nn.Linear(config.encoder_config.hidden_size, hidden)
        self.classes = nn.Parameter(torch.randn(1, config.num_labels, hidden) * config.initializer_range)
        self.layers = nn.ModuleList(ViTLayer(own) for _ in range(own.num_hidden_layers))
        self.layernorm = nn.LayerNorm(hidden, own.layer_norm_eps)
        self.patch_projection = nn.Linear(hidden, hidden, bias=False)
        self.class_projection = nn.Linear(hidden, hidden, bias=False)
        self.mask_norm = nn.LayerNorm(config.num_labels, own.layer_norm_eps)
        self.post_init()

    def forward(self, patches: Tensor) -> Tensor:
        """(images, patches, classes): the cosine between each patch and each class token, normalised over classes."""
        stream = torch.cat([self.projection(patches), self.classes.expand(patches.shape[0], -1, -1)], 1)
        for layer in self.layers:
            stream = layer(stream)
        patches, classes = self.layernorm(stream).tensor_split([patches.shape[1]], 1)
        patches, classes = self.patch_projection(patches), self.class_projection(classes)
        return self.mask_norm(normalize(patches, dim=-1) @ normalize(classes, dim=-1).mT)


class Segmenter(_OfViTLayers):
    config_class = SegmenterConfig
    main_input_name = "pixel_values"

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config)
        self.encoder = (DeiTModel if config.distilled else ViTModel)(config.encoder_config, add_pooling_layer=False)
        self.decoder = MaskDecoder(config)
        self.post_init()

    def forward(self, pixel_values: Tensor, size: tuple[int, int] | None = None) -> Any:
        """For windows of the encoder's image size. The logits are (images, classes, *size), by default the window's."""
        embeddings = self.encoder.embeddings.patch_embeddings
        rows = embeddings.image_size[0] // embeddings.patch_size[0]
        patches = self.encoder(pixel_values).last_hidden_state[:, -embeddings.num_patches :]
        masks = self.decoder(patches).mT.unflatten(2, (rows, -1))
        return SemanticSegmenterOutput(logits=interpolate(masks, size or pixel_values.shape[2:], mode="bilinear"))
