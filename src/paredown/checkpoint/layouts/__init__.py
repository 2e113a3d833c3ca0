"""Checkpoints that are published with code of their own, read into transformers' classes without running it."""

from paredown.checkpoint.layouts import chatglm, internlm2, janus
from paredown.checkpoint.layouts.base import Layout, Origin

__all__ = ["LAYOUTS", "Layout", "Origin"]

# By published model_type.
LAYOUTS: dict[str, Layout] = {"chatglm": chatglm.LAYOUT, "internlm2": internlm2.LAYOUT, "multi_modality": janus.LAYOUT}
