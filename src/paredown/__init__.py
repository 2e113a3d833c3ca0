"""Make a pretrained model smaller.

import paredown

result = paredown.compress("HuggingFaceTB/SmolLM2-135M-Instruct", keep="75%", output="small")
"""

from paredown.api import compress, distill, evaluate, generate, inspect, prune
from paredown.errors import ParedownError

__version__ = "0.1.0"
__all__ = ["ParedownError", "compress", "distill", "evaluate", "generate", "inspect", "prune"]
