"""The architectures that transformers lacks. Importing this lets its Auto classes read their configs."""

import transformers

from paredown.models.convnets import CifarResNet, CifarResNetConfig, LeNet, LeNetConfig
from paredown.models.pair import BlipForImagePairs, BlipPairConfig
from paredown.models.segmenter import Segmenter, SegmenterConfig
from paredown.models.wrapped import Wrapped, WrappedConfig

__all__ = [
    "BlipForImagePairs",
    "BlipPairConfig",
    "CifarResNet",
    "CifarResNetConfig",
    "LeNet",
    "LeNetConfig",
    "Segmenter",
    "SegmenterConfig",
    "Wrapped",
    "WrappedConfig",
]

for _config in (SegmenterConfig, BlipPairConfig, LeNetConfig, CifarResNetConfig):
    transformers.AutoConfig.register(_config.model_type, _config, exist_ok=True)
