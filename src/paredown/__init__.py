"""Make a pretrained model smaller.

import paredown

result = paredown.compress("HuggingFaceTB/SmolLM2-135M-Instruct", keep="75%", output="small")
"""

from paredown.api import compress, distill, evaluate, export, finetune, generate, inspect, load, prune, quantize, run
from paredown.errors import ParedownError
from paredown.version import __version__

__all__ = [
    "ParedownError",
    "__version__",
    "compress",
    "distill",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "inspect",
    "load",
    "prune",
    "quantize",
    "run",
]
