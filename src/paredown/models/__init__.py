"""The two architectures that transformers lacks. Importing this lets its Auto classes read their configs."""

import transformers

from paredown.models.pair import BlipForImagePairs, BlipPairConfig
from paredown.models.segmenter import Segmenter, SegmenterConfig

__all__ = ["BlipForImagePairs", "BlipPairConfig", "Segmenter", "SegmenterConfig"]

for _config in (SegmenterConfig, BlipPairConfig):
    transformers.AutoConfig.register(_config.model_type, _config, exist_ok=True)
